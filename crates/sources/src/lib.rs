//! Records in: where they start and end, and which positions of their source they use up.

mod content;
mod files;
mod frame;
mod inputs;
mod resume;
mod scan;

pub use files::{FileOptions, FileOutcome, read_files};
pub use inputs::{Input, list_inputs};
