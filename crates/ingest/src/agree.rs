//! Agrees new tables and columns in the ledger before any segment uses them.

use std::sync::Arc;

use anyhow::Result;
use freshet_decode::{Decoded, Registry, Rules};
use freshet_ledger::Ledger;
use freshet_model::compute::compute;
use freshet_model::limits::Limits;
use freshet_model::names::table_name;
use freshet_model::table::TableDef;
use parking_lot::Mutex;

/// This process's view of the agreed schemas.
pub struct Schemas {
    ledger: Ledger,
    limits: Limits,
    registry: Mutex<Arc<Registry>>,
    /// Held from reading the ledger until writing it, so that this process does not race itself.
    turn: tokio::sync::Mutex<()>,
}

pub struct Agreed {
    pub decoded: Decoded,
    /// Holds the very schemas that the slices were made with.
    pub registry: Arc<Registry>,
    pub changed: Vec<Arc<TableDef>>,
}

impl Schemas {
    pub async fn load(ledger: Ledger, limits: Limits) -> Result<Self> {
        let schemas =
            Self { ledger, limits, registry: Mutex::default(), turn: tokio::sync::Mutex::default() };
        schemas.refresh().await?;
        Ok(schemas)
    }

    pub(crate) fn current(&self) -> Arc<Registry> {
        self.registry.lock().clone()
    }

    async fn refresh(&self) -> Result<Arc<Registry>> {
        let mut registry = self.current();
        for row in self.ledger.tables_since(registry.epoch).await? {
            let registry = Arc::make_mut(&mut registry);
            registry.epoch = row.epoch;
            if row.is_dropped {
                registry.remove(&row.def);
            } else {
                registry.insert(row.def, row.bytes <= self.limits.restitch_size.as_u64());
            }
        }
        *self.registry.lock() = registry.clone();
        Ok(registry)
    }

    pub(crate) async fn agree(&self, mut decoded: Decoded, rules: &Arc<Rules>) -> Result<Agreed> {
        let _turn = self.turn.lock().await;
        loop {
            let mut registry = self.refresh().await?;
            if !decoded.is_current(rules, &registry) {
                let (rules, registry) = (rules.clone(), registry.clone());
                decoded = compute(move || decoded.catch_up(&rules, &registry).map(|()| decoded)).await?;
            }
            let changed = propose(&mut decoded, &mut registry);
            if !changed.is_empty() {
                let Some(epoch) = self.ledger.agree(registry.epoch, &changed).await? else { continue };
                Arc::make_mut(&mut registry).epoch = epoch;
                *self.registry.lock() = registry.clone();
            }
            return Ok(Agreed { decoded, registry, changed });
        }
    }
}

/// Puts the definitions that the batch needs into a copy of the registry, and returns them.
fn propose(decoded: &mut Decoded, registry: &mut Arc<Registry>) -> Vec<Arc<TableDef>> {
    let mut changed = Vec::new();
    for (event_type, rows) in decoded.tables() {
        let Some(schema) = rows.grown_schema.clone() else { continue };
        let (id, name, version) = match &rows.base {
            Some(base) => (base.def.id, base.def.name.clone(), base.def.version + 1),
            None => (registry.last_table_id + 1, table_name(event_type, |name| registry.has_name(name)), 1),
        };
        let def = Arc::new(TableDef {
            id,
            name,
            event_type: event_type.to_owned(),
            keys: rows.keys.clone(),
            version,
            schema,
        });
        Arc::make_mut(registry).insert(def.clone(), rows.base.as_ref().is_none_or(|base| base.may_restitch));
        changed.push(def);
    }
    changed
}
