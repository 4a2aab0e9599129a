//! Finds tables by name, one at a time.

use std::fmt;
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use datafusion::catalog::{SchemaProvider, TableProvider};
use datafusion::error::Result;
use datafusion::logical_expr::TableType;
use freshet_lake::{Lake, TableName};
use freshet_ledger::Ledger;
use freshet_model::dead_letter;
use freshet_model::table::TableDef;

use crate::scan::IcebergTable;
use crate::{external, system};

#[derive(Clone)]
pub struct Tables {
    pub ledger: Ledger,
    pub lake: Lake,
    /// DataFusion lists names without waiting, so they are read beforehand when a query needs them.
    names: Arc<Mutex<Vec<String>>>,
}

impl fmt::Debug for Tables {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.lake.storage.root())
    }
}

impl Tables {
    pub fn new(ledger: Ledger, lake: Lake) -> Self {
        Self { ledger, lake, names: Arc::default() }
    }

    pub async fn refresh_names(&self) -> anyhow::Result<()> {
        let mut names: Vec<_> =
            self.ledger.event_tables().await?.iter().map(|row| row.def.name.clone()).collect();
        names.sort();
        *self.names.lock().expect("nothing panics with the lock") = names;
        Ok(())
    }

    async fn open(&self, def: &TableDef) -> anyhow::Result<Arc<dyn TableProvider>> {
        let table = self.lake.load(&TableName::of(def)).await?;
        let schema = table.as_ref().map_or_else(|| Ok(def.schema.clone()), freshet_lake::Table::schema)?;
        Ok(Arc::new(IcebergTable::new(self.lake.storage.clone(), table, schema)))
    }
}

#[derive(Debug)]
pub struct EventTables(pub Tables);

#[async_trait]
impl SchemaProvider for EventTables {
    fn table_names(&self) -> Vec<String> {
        self.0.names.lock().expect("nothing panics with the lock").clone()
    }

    async fn table(&self, name: &str) -> Result<Option<Arc<dyn TableProvider>>> {
        // Names are lower case, so a quoted "PushEvent" can only mean that one.
        let Some(row) = self.0.ledger.event_table(&name.to_lowercase()).await.map_err(external)? else {
            return Ok(None);
        };
        self.0.open(&row.def).await.map(Some).map_err(external)
    }

    async fn table_type(&self, _name: &str) -> Result<Option<TableType>> {
        Ok(Some(TableType::Base))
    }

    fn table_exist(&self, name: &str) -> bool {
        self.table_names().iter().any(|known| known == name)
    }
}

#[derive(Debug)]
pub struct SystemTables(pub Tables);

#[async_trait]
impl SchemaProvider for SystemTables {
    fn table_names(&self) -> Vec<String> {
        vec![dead_letter::TABLE_NAME.into(), "tables".into()]
    }

    async fn table(&self, name: &str) -> Result<Option<Arc<dyn TableProvider>>> {
        let table = match name {
            dead_letter::TABLE_NAME => self.0.open(&dead_letter::table()).await,
            "tables" => system::tables(&self.0).await,
            _ => return Ok(None),
        };
        table.map(Some).map_err(external)
    }

    async fn table_type(&self, _name: &str) -> Result<Option<TableType>> {
        Ok(Some(TableType::Base))
    }

    fn table_exist(&self, name: &str) -> bool {
        self.table_names().iter().any(|known| known == name)
    }
}
