//! Cuts fresh rows into parts that fit in memory, and reads a part's rows.
//!
//! A part is a stretch of one large hour, or several small hours whole. Parts come in order of hour,
//! so each hour's rows end up in one file however they were scattered over the slices.

use std::collections::BTreeMap;
use std::ops::{Range, RangeInclusive};

use anyhow::Result;
use freshet_decode::{Mender, Rows};
use freshet_model::time::Hour;
use freshet_storage::Storage;
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::fresh::{CONFLICT, FreshRows};
use crate::slices::{self, Section, SliceRef, runs_up_to};

/// Slices are read this much at a time: a part may want only a few rows of each, and copying them
/// out should be too brief to need the compute threads.
const WINDOW_BYTES: usize = 2 << 20;
/// What one encoded column takes in memory besides its pages.
const CHUNK_BYTES: usize = 2048;

#[derive(Clone, Debug)]
pub struct Part {
    pub hours: RangeInclusive<Hour>,
    /// The slices that hold its rows lie within these.
    pub slices: Range<usize>,
}

/// The chosen rows of one slice.
#[derive(Serialize, Deserialize)]
pub struct Selection {
    pub slice: usize,
    pub rows: Vec<Range<usize>>,
}

impl FreshRows {
    pub fn parts(&self, part_bytes: usize) -> Vec<Part> {
        // For each hour, stretches of slices and the bytes that the hour has in each.
        let mut hours = BTreeMap::<Hour, Vec<(Range<usize>, usize)>>::new();
        for (index, slice) in self.slices.iter().enumerate() {
            // A null takes no room until its column is spread out, and then 8 bytes at most.
            let row_bytes = 8 + slice.entry.column_bytes.div_ceil(slice.entry.rows) as usize;
            for run in self.fates_of(index).chunk_by(|a, b| a == b).filter(|run| run[0] > CONFLICT) {
                let stretches = hours.entry(run[0]).or_default();
                match stretches.last_mut() {
                    Some((slices, bytes)) if slices.end > index || *bytes < part_bytes => {
                        (slices.end, *bytes) = (index + 1, *bytes + run.len() * row_bytes)
                    }
                    _ => stretches.push((index..index + 1, run.len() * row_bytes)),
                }
            }
        }
        let (hours, mut parts, overhead) =
            (hours.into_iter().collect_vec(), Vec::new(), self.def.schema.leaf_count() * CHUNK_BYTES);
        // Telling hours apart copies every row, which only small hours are worth.
        for together in runs_up_to(&hours, part_bytes / 2, |(_, stretches)| {
            overhead + stretches.iter().map(|(_, bytes)| bytes).sum::<usize>()
        }) {
            let hours = together[0].0..=together[together.len() - 1].0;
            let stretches =
                together.iter().flat_map(|(_, stretches)| stretches).map(|(slices, _)| slices.clone());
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
        let selections = part.slices.clone().map(|slice| {
            let (mut rows, mut at) = (Vec::new(), 0);
            for run in self.fates_of(slice).chunk_by(|a, b| part.hours.contains(a) == part.hours.contains(b))
            {
                rows.extend(part.hours.contains(&run[0]).then_some(at..at + run.len()));
                at += run.len();
            }
            Selection { slice, rows }
        });
        selections.filter(|selection| !selection.rows.is_empty()).collect()
    }

    /// The chosen rows in ledger order, and the hour of each.
    pub async fn read(&self, storage: &Storage, selections: &[Selection]) -> Result<(Rows, Vec<Hour>)> {
        let runs = selections.iter().flat_map(|selection| {
            selection.rows.iter().map(|rows| &self.fates_of(selection.slice)[rows.clone()])
        });
        let hours = runs.collect_vec().concat();
        Ok((self.load(storage, selections, Rows::new(&self.def.schema, hours.len())).await?, hours))
    }

    pub fn load_slice(
        &self,
        rows: &mut Rows,
        slice: &SliceRef,
        columns: &[u8],
        chosen: &[Range<usize>],
    ) -> Result<()> {
        match Mender::new(&self.def, slice.entry.schema_version) {
            Some(mender) => mender.load(rows, columns, chosen),
            None => rows.load(columns, chosen),
        }
    }

    /// Adds the chosen rows to `rows`.
    pub async fn load(&self, storage: &Storage, selections: &[Selection], mut rows: Rows) -> Result<Rows> {
        let bytes_of = |selection: &Selection| self.slices[selection.slice].entry.column_bytes as usize;
        let rows_of = |selection: &Selection| selection.rows.iter().map(Range::len).sum();
        let windows = runs_up_to(selections, WINDOW_BYTES, bytes_of).collect_vec();
        for (number, &window) in windows.iter().enumerate() {
            if number == 1 {
                let times = |size: &(dyn Fn(&Selection) -> usize + Sync)| {
                    let [all, first] =
                        [selections, windows[0]].map(|some| some.iter().map(size).sum::<usize>());
                    all as f64 / first.max(1) as f64
                };
                // The lesser, since the first rows may be unlike the others.
                rows.expect_times(times(&rows_of).min(times(&bytes_of)));
            }
            let wanted = window.iter().map(|selection| &self.slices[selection.slice]).collect_vec();
            for (selection, bytes) in
                window.iter().zip(slices::read(storage, &wanted, Section::Columns).await?)
            {
                let slice = &self.slices[selection.slice];
                self.load_slice(&mut rows, slice, slice.columns(&bytes)?, &selection.rows)?;
            }
        }
        Ok(rows)
    }
}
