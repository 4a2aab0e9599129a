//! From batches of records to checkpoints in the ledger.

mod agree;
mod pipeline;
mod receipt;

pub use agree::Schemas;
pub use pipeline::Pipeline;
pub use receipt::{Receipt, Rejected, TableReceipt};
