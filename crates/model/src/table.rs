//! A table as the ledger knows it.

use serde::{Deserialize, Serialize};

use crate::envelope::KeyFields;
use crate::schema::Schema;

/// Never reused, not even after the table is dropped.
pub type TableId = i64;

pub const EVENTS_NAMESPACE: &str = "events";
pub const SYSTEM_NAMESPACE: &str = "system";
pub const DEAD_LETTERS_ID: TableId = 0;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TableDef {
    pub id: TableId,
    pub name: String,
    pub event_type: String,
    pub keys: KeyFields,
    /// Rises by one with each agreed change of schema.
    pub version: u32,
    pub schema: Schema,
}

impl TableDef {
    pub fn namespace(&self) -> &'static str {
        if self.id == DEAD_LETTERS_ID { SYSTEM_NAMESPACE } else { EVENTS_NAMESPACE }
    }
}
