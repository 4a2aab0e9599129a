//! The tables that the ledger has agreed on, as decoding looks them up.

use std::sync::{Arc, OnceLock};

use foldhash::HashMap;
use freshet_model::table::{DEAD_LETTERS_ID, TableDef, TableId};

use crate::plan::Plan;

pub struct KnownTable {
    pub def: Arc<TableDef>,
    /// The table is small enough to be rewritten for a change of type.
    pub may_restitch: bool,
    plan: OnceLock<Arc<Plan>>,
}

impl KnownTable {
    pub(crate) fn plan(&self) -> Arc<Plan> {
        self.plan.get_or_init(|| Arc::new(Plan::new(&self.def.schema, &self.def.keys))).clone()
    }
}

#[derive(Clone, Default)]
pub struct Registry {
    /// The ledger's count of schema changes when this was last brought up to date.
    pub epoch: i64,
    pub last_table_id: TableId,
    by_type: HashMap<Arc<str>, Arc<KnownTable>>,
    by_name: HashMap<Arc<str>, TableId>,
}

impl Registry {
    pub fn get(&self, event_type: &str) -> Option<&Arc<KnownTable>> {
        self.by_type.get(event_type)
    }

    pub fn has_name(&self, name: &str) -> bool {
        self.by_name.contains_key(name)
    }

    pub fn table_count(&self) -> usize {
        self.by_type.len()
    }

    pub fn insert(&mut self, def: Arc<TableDef>, may_restitch: bool) {
        if def.id == DEAD_LETTERS_ID {
            return;
        }
        self.last_table_id = self.last_table_id.max(def.id);
        self.by_name.insert(def.name.as_str().into(), def.id);
        self.by_type.insert(
            def.event_type.as_str().into(),
            Arc::new(KnownTable { def, may_restitch, plan: OnceLock::new() }),
        );
    }

    pub fn remove(&mut self, def: &TableDef) {
        self.last_table_id = self.last_table_id.max(def.id);
        if self.by_name.get(def.name.as_str()) == Some(&def.id) {
            self.by_name.remove(def.name.as_str());
            self.by_type.remove(def.event_type.as_str());
        }
    }
}
