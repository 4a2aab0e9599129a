//! The stored form of some rows of one table.
//!
//! Arrow IPC spends more on describing a batch than on a handful of rows, and a segment holds
//! thousands of such handfuls. A slice is only the buffers, in schema order.

use std::ops::Range;

use anyhow::Result;
use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use freshet_model::hash::hash64;
use freshet_model::leaves::EachLeaf;
use freshet_model::schema::{Kind, Schema};
use freshet_model::segment::{RowKey, SliceEntry};
use freshet_model::time::Micros;

use crate::column::{Column, Stored, Values};
use crate::rescue::RescuedCounts;

/// Room set aside for rows yet to come, over all columns; many of a wide table's stay empty.
const RESERVED_CELLS: usize = 1 << 18;

/// A slice that is not yet part of a segment, so its entry has no table or offset.
pub struct Slice {
    pub entry: SliceEntry,
    pub bytes: Vec<u8>,
}

/// Rows of one table, as columns.
pub struct Rows {
    pub(crate) fields: Column,
    pub(crate) rescued: Column,
    /// The positions of the only columns that are loaded, in order.
    projection: Option<Vec<usize>>,
}

fn is_among(projection: &Option<Vec<usize>>, position: usize) -> bool {
    projection.as_ref().is_none_or(|positions| positions.binary_search(&position).is_ok())
}

impl Rows {
    pub fn new(schema: &Schema, expected_rows: usize) -> Self {
        let capacity = expected_rows.min(RESERVED_CELLS / schema.leaf_count().max(1));
        let fields = schema.fields.iter().map(|field| Column::new(&field.kind, capacity));
        Self {
            fields: Column::of(Values::Struct(fields.collect())),
            rescued: Column::new(&Kind::String, 0),
            projection: None,
        }
    }

    /// Rows that load only the columns at these ascending positions.
    pub fn projected(schema: &Schema, positions: Vec<usize>) -> Self {
        Self { projection: Some(positions), ..Self::new(schema, 0) }
    }

    pub fn count(&self) -> usize {
        self.fields.len
    }

    pub fn rescued_counts(&self) -> RescuedCounts {
        let Values::Bytes { offsets, bytes } = &self.rescued.values else {
            unreachable!("`_rescued` is text")
        };
        let mut counts = RescuedCounts::default();
        offsets.windows(2).for_each(|ends| counts.count(&bytes[ends[0] as usize..ends[1] as usize]));
        counts
    }

    pub(crate) fn set_time(&mut self, positions: &[usize], slot: usize, time: Micros) {
        let mut column = &mut self.fields;
        for &position in positions {
            // A struct above the time is present even if the event left it out.
            if !column.ends_with_value_at(slot) {
                column.truncate(slot);
                column.pad(slot);
                column.len += 1;
            }
            column = &mut column.children()[position];
        }
        column.set_long(slot, time);
    }

    pub(crate) fn truncate(&mut self, count: usize) {
        self.fields.truncate(count);
        self.rescued.truncate(count);
    }

    /// Spares the columns growing step by step, if the rows are to become about `times` as many.
    pub fn expect_times(&mut self, times: f64) {
        self.fields.reserve_times(times * 1.125);
    }

    /// Empties the rows into a slice.
    pub(crate) fn take_slice(&mut self, keys: &[RowKey]) -> Slice {
        let (keys, columns) = (bytemuck::cast_slice::<_, u8>(keys), [&self.fields, &self.rescued]);
        let mut length = keys.len();
        columns.iter().for_each(|column| column.store(&mut |part| length += part.len()));
        let mut bytes = Vec::with_capacity(length);
        bytes.extend_from_slice(keys);
        columns.iter().for_each(|column| column.store(&mut |part| bytes.extend_from_slice(part)));
        let columns = &bytes[keys.len()..];
        let entry = SliceEntry {
            rows: self.count() as u32,
            column_bytes: columns.len() as u32,
            keys_checksum: hash64(keys),
            columns_checksum: hash64(columns),
            ..SliceEntry::default()
        };
        self.truncate(0);
        Slice { entry, bytes }
    }

    /// Adds the `chosen` rows from the column section of a slice.
    pub fn load(&mut self, columns: &[u8], chosen: &[Range<usize>]) -> Result<()> {
        let (at, mut stored) = (self.count(), Stored(columns));
        let is_wanted = |position| is_among(&self.projection, position);
        self.fields.load_members(at, &mut stored, chosen, &is_wanted)?;
        self.rescued.load(at, &mut stored, chosen)
    }

    fn into_columns(self) -> impl Iterator<Item = Column> {
        let Values::Struct(fields) = self.fields.values else { unreachable!("a row is a struct") };
        let columns = fields.into_iter().chain([self.rescued]).enumerate();
        columns.filter(move |(position, _)| is_among(&self.projection, *position)).map(|(_, column)| column)
    }

    /// `schema` is the Arrow form of the columns that the rows were made with.
    pub fn into_arrow(self, schema: &SchemaRef) -> Result<RecordBatch> {
        let count = self.count();
        let arrays =
            self.into_columns().zip(schema.fields()).map(|(column, field)| column.into_array(count, field));
        Ok(RecordBatch::try_new(schema.clone(), arrays.collect::<Result<_>>()?)?)
    }

    pub fn into_leaves(self, schema: &SchemaRef, each: EachLeaf<'_>) -> Result<()> {
        let count = self.count();
        self.into_columns()
            .zip(schema.fields())
            .try_for_each(|(column, field)| column.into_leaves(count, field, each))
    }
}
