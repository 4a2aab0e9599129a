//! Parquet data files. Row groups are encoded apart, on any thread, and then joined into files.

mod encodings;
mod reader;
mod row_group;
mod statistics;
mod writer;

pub use reader::read_file;
pub use row_group::{Layout, RowGroup};
pub use statistics::hour_of_file;
pub use writer::DataWriter;
