//! A table's unpublished rows, without duplicates.
//!
//! Of the rows with one id in one hour, the first in ledger order stays, unless the table has the id
//! already. A later copy with the same bytes is a duplicate; any other is a conflict.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result};
use freshet_lake::{Superseded, Table};
use freshet_ledger::Dropped;
use freshet_model::compute::compute;
use freshet_model::segment::{IdRun, NO_ID, RowKey};
use freshet_model::table::TableDef;
use freshet_model::time::Hour;
use itertools::Itertools;

use crate::Site;
use crate::ids::{IdEntry, Known};
use crate::slices::{self, Section, SliceRef, runs_up_to};

/// In place of an hour, for a row that is not kept.
pub const DUPLICATE: Hour = Hour::MIN;
pub const CONFLICT: Hour = Hour::MIN + 1;

pub struct FreshRows {
    pub def: Arc<TableDef>,
    pub slices: Vec<SliceRef>,
    /// Rows are numbered through all slices; this is each slice's first number, and then the total.
    pub starts: Vec<usize>,
    /// Each row's hour, or why it is not kept.
    pub fates: Vec<Hour>,
}

/// The ids that the kept rows add, sorted, by hour; and the runs that were there before.
pub struct NewIds {
    pub by_hour: Vec<(Hour, Vec<IdEntry>)>,
    pub earlier: Vec<IdRun>,
}

impl FreshRows {
    pub fn fates_of(&self, slice: usize) -> &[Hour] {
        &self.fates[self.starts[slice]..self.starts[slice + 1]]
    }

    pub fn dropped_from(&self, slice: usize) -> Dropped {
        let count = |wanted: Hour| self.fates_of(slice).iter().filter(|&&fate| fate == wanted).count() as u64;
        Dropped { duplicates: count(DUPLICATE), conflicts: count(CONFLICT) }
    }
}

impl Site {
    /// `slices` are the table's next after the place of `table`, in ledger order.
    pub(crate) async fn fresh_rows(
        &self,
        def: &Arc<TableDef>,
        table: Option<&Table>,
        slices: Vec<SliceRef>,
    ) -> Result<(FreshRows, NewIds)> {
        let starts = [0].into_iter().chain(slices.iter().scan(0, |total, slice| {
            *total += slice.entry.rows as usize;
            Some(*total)
        }));
        let starts = starts.collect_vec();
        let (mut fates, by_hour) = self.sorted_keys(&slices, starts[slices.len()]).await?;

        let mut earlier = Vec::new();
        if let (Some(table), Some(first), Some(last)) =
            (table, by_hour.keys().next(), by_hour.keys().next_back())
        {
            earlier =
                self.ledger.id_runs(def.id, table.stamp.place, *first..=*last).await?.context(Superseded)?;
            earlier.retain(|run| by_hour.contains_key(&run.hour));
        }
        let runs_by_hour = earlier.iter().copied().into_group_map_by(|run| run.hour);
        let mut new_ids = Vec::new();
        for (hour, mut keys) in by_hour {
            let mut known = Vec::new();
            if let (Some(table), Some(runs)) = (table, runs_by_hour.get(&hour)) {
                let shared = Arc::new(keys);
                known = self.find_ids(def, table, runs, &shared).await?;
                keys = Arc::unwrap_or_clone(shared);
            }
            new_ids.push((hour, judge(&keys, &known, &mut fates)));
        }
        new_ids.retain(|(_, ids)| !ids.is_empty());
        Ok((FreshRows { def: def.clone(), slices, starts, fates }, NewIds { by_hour: new_ids, earlier }))
    }

    /// Every row's hour; and by hour the keys that have an id, sorted, with `record` as the row's number.
    async fn sorted_keys(
        &self,
        slices: &[SliceRef],
        rows: usize,
    ) -> Result<(Vec<Hour>, BTreeMap<Hour, Vec<RowKey>>)> {
        let mut keys = (Vec::with_capacity(rows), BTreeMap::<Hour, Vec<RowKey>>::new());
        let windows = runs_up_to(slices, self.budget.part_bytes / 4, |slice| {
            slice.entry.rows as usize * size_of::<RowKey>()
        })
        .collect_vec();
        for (number, window) in windows.iter().enumerate() {
            let sections =
                slices::read(&self.lake.storage, &window.iter().collect_vec(), Section::Keys).await?;
            let (window, is_last) = (window.to_vec(), number + 1 == windows.len());
            let gather = move || {
                let (hours, by_hour) = &mut keys;
                for (slice, bytes) in window.iter().zip(&sections) {
                    for (hour, run) in &slice.keys(bytes)?.chunk_by(|key| key.hour) {
                        let with_id = by_hour.entry(hour).or_default();
                        for key in run {
                            with_id.extend(
                                (key.id != NO_ID).then_some(RowKey { record: hours.len() as u32, ..key }),
                            );
                            hours.push(hour);
                        }
                    }
                }
                if is_last {
                    by_hour.retain(|_, keys| !keys.is_empty());
                    by_hour
                        .values_mut()
                        .for_each(|keys| keys.sort_unstable_by_key(|key| (key.id, key.record)));
                }
                anyhow::Ok(keys)
            };
            keys = compute(gather).await?;
        }
        Ok(keys)
    }
}

/// Marks the rows that do not stay, and returns the ids of those that do.
fn judge(keys: &[RowKey], known: &[Known], fates: &mut [Hour]) -> Vec<IdEntry> {
    let (mut new_ids, mut known, mut position) = (Vec::with_capacity(keys.len()), known.iter().peekable(), 0);
    for copies in keys.chunk_by(|a, b| a.id == b.id) {
        let (content, later) = match known.next_if(|known| known.key == position) {
            Some(known) => (known.content, copies),
            None => {
                new_ids.push(IdEntry { id: copies[0].id, content: copies[0].content });
                (copies[0].content, &copies[1..])
            }
        };
        for copy in later {
            fates[copy.record as usize] = if copy.content == content { DUPLICATE } else { CONFLICT };
        }
        position += copies.len();
    }
    new_ids
}
