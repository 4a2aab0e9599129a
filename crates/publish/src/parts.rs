//! Cuts fresh rows into parts that fit in memory, and reads each part into Arrow.
//!
//! A part is a stretch of one large hour, or several small hours whole. Parts come in order of hour,
//! so each hour's rows end up in one file however they were scattered over the slices.

use std::collections::BTreeMap;
use std::ops::{Range, RangeInclusive};
use std::sync::Arc;

use anyhow::Result;
use arrow::array::{RecordBatch, UInt32Array};
use arrow::compute::take_record_batch;
use arrow::datatypes::SchemaRef;
use bytes::Bytes;
use freshet_decode::Rows;
use freshet_model::time::Hour;
use freshet_storage::Storage;
use itertools::Itertools;

use crate::fresh::{CONFLICT, FreshRows};
use crate::slices::{self, Section, SliceRef, runs_up_to};

/// Rows of one hour pass through Arrow this much at a time, while they are in the processor's cache.
const WINDOW_BYTES: usize = 4 << 20;
/// The nulls of a sparse table weigh far less once encoded than they do in Arrow.
const SPARSE_DISCOUNT: usize = 16;

#[derive(Clone, Debug)]
pub struct Part {
    pub hours: RangeInclusive<Hour>,
    /// The slices that hold its rows lie within these.
    pub slices: Range<usize>,
}

#[derive(Default)]
struct HourWeight {
    memory: usize,
    /// Stretches of slices, each with its weight once encoded.
    stretches: Vec<(Range<usize>, usize)>,
}

/// The chosen rows of one slice.
pub struct Selection {
    pub slice: usize,
    pub rows: Vec<Range<usize>>,
    memory: usize,
}

impl FreshRows {
    fn memory_of(&self, slice: &SliceRef, width: usize, rows: usize) -> usize {
        // The schema may have widened since the slice was made.
        rows * (slice.entry.memory_bytes as usize / slice.entry.rows as usize).max(8 * width)
    }

    pub fn parts(&self, part_bytes: usize) -> Vec<Part> {
        let (mut hours, width) = (BTreeMap::<Hour, HourWeight>::new(), self.def.schema.leaf_count());
        for (index, slice) in self.slices.iter().enumerate() {
            for run in self.fates_of(index).chunk_by(|a, b| a == b).filter(|run| run[0] > CONFLICT) {
                let (hour, memory) =
                    (hours.entry(run[0]).or_default(), self.memory_of(slice, width, run.len()));
                let encoded = (run.len() * slice.entry.column_bytes as usize / slice.entry.rows as usize)
                    .max(memory / SPARSE_DISCOUNT);
                hour.memory += memory;
                match hour.stretches.last_mut() {
                    Some((slices, weight)) if slices.end > index || *weight < part_bytes => {
                        (slices.end, *weight) = (index + 1, *weight + encoded)
                    }
                    _ => hour.stretches.push((index..index + 1, encoded)),
                }
            }
        }
        let (hours, mut parts) = (hours.into_iter().collect_vec(), Vec::new());
        // Several hours are held twice over while they are told apart.
        for together in runs_up_to(&hours, part_bytes / 2, |(_, weight)| weight.memory + width * 1024) {
            let (hours, stretches) = (
                together[0].0..=together[together.len() - 1].0,
                together.iter().flat_map(|(_, weight)| &weight.stretches),
            );
            let stretches = stretches.map(|(slices, _)| slices.clone());
            if together.len() == 1 {
                parts.extend(stretches.map(|slices| Part { hours: hours.clone(), slices }));
            } else {
                parts.extend(
                    stretches
                        .reduce(|a, b| a.start.min(b.start)..a.end.max(b.end))
                        .map(|slices| Part { hours, slices }),
                );
            }
        }
        parts
    }

    /// The part's rows, slice by slice.
    pub fn select(&self, part: &Part) -> Vec<Selection> {
        let width = self.def.schema.leaf_count();
        let selections = part.slices.clone().map(|slice| {
            let (mut rows, mut at) = (Vec::new(), 0);
            for run in self.fates_of(slice).chunk_by(|a, b| part.hours.contains(a) == part.hours.contains(b))
            {
                rows.extend(part.hours.contains(&run[0]).then_some(at..at + run.len()));
                at += run.len();
            }
            let memory = self.memory_of(&self.slices[slice], width, rows.iter().map(Range::len).sum());
            Selection { slice, rows, memory }
        });
        selections.filter(|selection| !selection.rows.is_empty()).collect()
    }
}

/// Reads a part a window at a time. Reading waits on storage; decoding does not.
pub struct PartReader {
    fresh: Arc<FreshRows>,
    schema: SchemaRef,
    is_one_hour: bool,
    unread: Vec<Selection>,
    window: Vec<(Selection, Bytes)>,
    rows: Option<Rows>,
    /// The hour of each row in `rows`, if they differ.
    hours: Vec<Hour>,
    memory: usize,
}

impl PartReader {
    pub fn new(fresh: Arc<FreshRows>, schema: SchemaRef, part: &Part) -> Self {
        let (unread, is_one_hour) = (fresh.select(part), part.hours.start() == part.hours.end());
        Self {
            fresh,
            schema,
            is_one_hour,
            unread,
            window: Vec::new(),
            rows: None,
            hours: Vec::new(),
            memory: 0,
        }
    }

    pub fn is_done(&self) -> bool {
        self.unread.is_empty() && self.window.is_empty()
    }

    pub async fn read(&mut self, storage: &Storage) -> Result<()> {
        let weight = |selection: &Selection| {
            selection.memory.max(self.fresh.slices[selection.slice].entry.column_bytes as usize)
        };
        let count = runs_up_to(&self.unread, WINDOW_BYTES, weight).next().map_or(0, <[_]>::len);
        let wanted =
            self.unread[..count].iter().map(|selection| &self.fresh.slices[selection.slice]).collect_vec();
        let sections = slices::read(storage, &wanted, Section::Columns).await?;
        self.window = self.unread.drain(..count).zip(sections).collect();
        Ok(())
    }

    /// Decodes the window that was read, and returns the rows that are ready, in order of hour.
    pub fn decode(&mut self) -> Result<Vec<(Hour, RecordBatch)>> {
        let count = self.window.iter().flat_map(|(selection, _)| &selection.rows).map(Range::len).sum();
        let mut rows = self.rows.take().unwrap_or_else(|| Rows::new(&self.fresh.def.schema, count));
        for (selection, bytes) in self.window.drain(..) {
            rows.load(self.fresh.slices[selection.slice].columns(&bytes)?, &selection.rows)?;
            let fates = self.fresh.fates_of(selection.slice);
            let chosen = if self.is_one_hour { &selection.rows[..1] } else { &selection.rows[..] };
            chosen.iter().for_each(|range| self.hours.extend_from_slice(&fates[range.clone()]));
            self.memory += selection.memory;
        }
        if !self.unread.is_empty() && (!self.is_one_hour || self.memory < WINDOW_BYTES / 4) {
            self.rows = Some(rows);
            return Ok(Vec::new());
        }
        let (batch, hours) = (rows.into_arrow(&self.schema)?, std::mem::take(&mut self.hours));
        self.memory = 0;
        if self.is_one_hour {
            return Ok(vec![(hours[0], batch)]);
        }
        let order = (0..hours.len() as u32).sorted_by_key(|&row| hours[row as usize]).collect_vec();
        let by_hour = order.chunk_by(|&a, &b| hours[a as usize] == hours[b as usize]);
        by_hour
            .map(|rows| {
                Ok((hours[rows[0] as usize], take_record_batch(&batch, &UInt32Array::from(rows.to_vec()))?))
            })
            .collect()
    }
}
