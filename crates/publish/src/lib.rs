//! From slices in the ledger's segments to rows in Iceberg tables, each id once.

mod backlog;
mod clean_up;
mod conflicts;
mod fresh;
mod group;
mod ids;
mod parts;
mod place;
mod publisher;
mod restitch;
mod slices;
mod table;

use std::sync::Arc;

use freshet_lake::Lake;
use freshet_ledger::Ledger;
use freshet_model::limits::{Budget, Limits};
use tokio::sync::Semaphore;

pub use place::Mismatch;
pub use publisher::{Failure, Publisher};

/// What all publishing work needs.
#[derive(Clone)]
pub struct Site {
    pub ledger: Ledger,
    pub lake: Lake,
    pub budget: Budget,
    pub limits: Limits,
    /// Bounds the parts in memory, over all tables.
    encoders: Arc<Semaphore>,
}

impl Site {
    pub fn new(ledger: Ledger, lake: Lake, budget: Budget, limits: Limits) -> Self {
        Self { ledger, lake, budget, limits, encoders: Arc::new(Semaphore::new(budget.lanes + 1)) }
    }
}
