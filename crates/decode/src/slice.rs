//! The stored form of some rows of one table.
//!
//! Arrow IPC spends more on describing a batch than on a handful of rows, and a segment holds
//! thousands of such handfuls. A slice is only the buffers, in schema order.

use std::ops::Range;

use anyhow::{Result, bail};
use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use freshet_model::hash::hash64;
use freshet_model::schema::{Kind, Schema};
use freshet_model::segment::{RowKey, SliceEntry};

use crate::column::{Column, Stored, Values};

const PLAIN: u8 = 0;
const LZ4: u8 = 1;
/// What a slot of a column takes in memory, near enough.
pub const CELL_BYTES: usize = 8;

/// A slice that is not yet part of a segment, so its entry has no table or offset.
pub struct Slice {
    pub entry: SliceEntry,
    pub bytes: Vec<u8>,
}

/// Rows of one table, as columns.
pub struct Rows {
    pub(crate) fields: Column,
    pub(crate) rescued: Column,
}

impl Rows {
    pub fn new(schema: &Schema, capacity: usize) -> Self {
        let fields = schema.fields.iter().map(|field| Column::new(&field.kind, capacity));
        Self { fields: Column::of(Values::Struct(fields.collect())), rescued: Column::new(&Kind::String, 0) }
    }

    pub fn count(&self) -> usize {
        self.fields.len
    }

    pub(crate) fn truncate(&mut self, count: usize) {
        self.fields.truncate(count);
        self.rescued.truncate(count);
    }

    /// Empties the rows into a slice. `cells` counts their slots, `text_bytes` the records they came from.
    pub(crate) fn take_slice(&mut self, keys: &[RowKey], cells: usize, text_bytes: usize) -> Slice {
        let keys: &[u8] = bytemuck::cast_slice(keys);
        let (count, memory_bytes) = (self.count(), cells * CELL_BYTES + text_bytes / 2);
        let mut bytes = Vec::with_capacity(keys.len() + text_bytes * 3 / 4 + 256);
        bytes.extend_from_slice(keys);
        bytes.push(PLAIN);
        self.fields.store(count, &mut bytes);
        self.rescued.store(count, &mut bytes);
        self.truncate(0);
        let stored_bytes = bytes.len() - keys.len();
        // Only the nulls of a sparse table repay compression in a slice's short life.
        if stored_bytes > 2 * text_bytes + 1024 {
            let packed = lz4_flex::compress_prepend_size(&bytes[keys.len() + 1..]);
            bytes = [keys, &[LZ4], &packed].concat();
        }
        let columns = &bytes[keys.len()..];
        let entry = SliceEntry {
            rows: count as u32,
            column_bytes: columns.len() as u32,
            memory_bytes: memory_bytes.max(stored_bytes) as u32,
            keys_checksum: hash64(keys),
            columns_checksum: hash64(columns),
            ..SliceEntry::default()
        };
        Slice { entry, bytes }
    }

    /// Adds the `chosen` rows from the column section of a slice.
    pub fn load(&mut self, columns: &[u8], chosen: &[Range<usize>]) -> Result<()> {
        let unpacked;
        let mut stored = Stored(match columns {
            [PLAIN, plain @ ..] => plain,
            [LZ4, packed @ ..] => {
                unpacked = lz4_flex::decompress_size_prepended(packed)?;
                &unpacked
            }
            _ => bail!("a slice has an unknown encoding"),
        });
        let at = self.count();
        self.fields.load(at, &mut stored, chosen)?;
        self.rescued.load(at, &mut stored, chosen)
    }

    /// `schema` is the Arrow form of the schema that the rows were made with.
    pub fn into_arrow(self, schema: &SchemaRef) -> Result<RecordBatch> {
        let count = self.count();
        let Values::Struct(fields) = self.fields.values else { unreachable!("a row is a struct") };
        let columns = fields.into_iter().chain([self.rescued]).zip(schema.fields());
        let arrays = columns.map(|(column, field)| column.into_arrow(count, field.data_type()));
        Ok(RecordBatch::try_new(schema.clone(), arrays.collect::<Result<_>>()?)?)
    }
}
