//! Complete hours.
//!
//! An hour of a table is complete once the table's watermark has passed it. It then gets a marker,
//! which is written again whenever the hour changes, with a higher revision if its rows have.

mod closer;
mod edits;
mod mark;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::RangeInclusive;

use anyhow::Result;
use freshet_lake::data::read_file;
use freshet_lake::{Period, Table, TableName, Totals, table_folder};
use freshet_model::table::TableDef;
use freshet_model::time::{Hour, format_hour};
use freshet_storage::Path;
use futures::TryStreamExt;
use serde::{Deserialize, Serialize};

pub use closer::Closer;

use crate::Site;
use crate::ids::hours_of;

/// No file system allows much more in one name.
const LONGEST_NAME: usize = 240;

/// The content of a `_SUCCESS` object.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Marker {
    pub table: String,
    pub hour: String,
    pub rows: u64,
    pub files: u64,
    pub bytes: u64,
    pub duplicates: u64,
    /// Rows that came after the hour was first complete.
    pub late_rows: u64,
    /// From 1.
    pub revision: u64,
    pub snapshot_id: Option<i64>,
    pub completed_at: String,
    /// The version of the schema in which its values were last restitched.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub restitched_in: Option<u32>,
    /// The sequence number of the last commit by which another engine changed its rows.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub changed_by_other: Option<i64>,
}

pub struct HourState {
    pub hour: Hour,
    /// While the hour is open, what is published of it so far, with revision 0.
    pub marker: Marker,
    /// Of the marker, once the hour is complete.
    pub location: Option<String>,
}

/// Outside the table's folder, where another engine's clean-up would take markers for orphans.
pub fn marker_folder(def: &TableDef) -> Path {
    let own_folder = table_folder(def);
    let name =
        if def.name.len() <= LONGEST_NAME { &def.name } else { own_folder.filename().unwrap_or_default() };
    Path::parse(format!("hours/{name}")).expect("a table's name is letters, digits and underscores")
}

pub fn marker_path(def: &TableDef, hour: Hour) -> Path {
    marker_folder(def).join(format_hour(hour)).join("_SUCCESS")
}

impl Site {
    /// What the table holds in these hours. A day's file counts for each hour with rows in it, and its
    /// bytes are shared out.
    pub async fn hour_totals(
        &self,
        table: &Table,
        hours: RangeInclusive<Hour>,
    ) -> Result<BTreeMap<Hour, Totals>> {
        let (storage, mut totals) = (&self.lake.storage, BTreeMap::<_, Totals>::new());
        for file in table.files_of(storage, hours.clone()).await? {
            let mut counts = HashMap::new();
            if let Some(Period::Hour(hour)) = file.period {
                counts.insert(hour, file.rows());
            } else {
                let schema = table.schema()?;
                let times = schema.only(|position, _| {
                    schema.time_path().first().is_some_and(|(time, _)| *time == position)
                });
                let mut batches = Box::pin(read_file(storage, &file, times.to_arrow()).await?);
                while let Some(batch) = batches.try_next().await? {
                    hours_of(&times, &batch)
                        .chunk_by(|a, b| a == b)
                        .for_each(|run| *counts.entry(run[0]).or_default() += run.len() as u64);
                }
            }
            for (hour, rows) in counts.into_iter().filter(|(hour, _)| hours.contains(hour)) {
                let (sum, share) = (totals.entry(hour).or_default(), rows as f64 / file.rows() as f64);
                *sum = Totals {
                    rows: sum.rows + rows,
                    files: sum.files + 1,
                    bytes: sum.bytes + (share * file.file_size_in_bytes() as f64) as u64,
                };
            }
        }
        Ok(totals)
    }

    /// The hour's marker and where it is, once the hour is complete.
    pub async fn complete_hour(&self, def: &TableDef, hour: Hour) -> Result<Option<(Marker, String)>> {
        let row = self.ledger.hours(def.id, hour..hour + 1).await?.pop().filter(|row| row.marked > 0);
        let marker =
            row.and_then(|row| row.marker).map(|marker| serde_json::from_str(&marker)).transpose()?;
        Ok(marker.map(|marker| (marker, self.lake.storage.location(&marker_path(def, hour)))))
    }

    /// Every hour of the table that is complete or has published rows, in order.
    pub async fn hour_states(&self, def: &TableDef) -> Result<Vec<HourState>> {
        let (mut states, mut open) = (BTreeMap::new(), BTreeMap::new());
        for row in self.ledger.hours(def.id, Hour::MIN..Hour::MAX).await? {
            match row.marker.filter(|_| row.marked > 0) {
                Some(marker) => {
                    let location = Some(self.lake.storage.location(&marker_path(def, row.hour)));
                    states.insert(
                        row.hour,
                        HourState { hour: row.hour, marker: serde_json::from_str(&marker)?, location },
                    );
                }
                None => drop(open.insert(row.hour, row.duplicates as u64)),
            }
        }
        let is_listed = !self.ledger.hour_cursors(&[def.id]).await?.is_empty();
        let known = open.keys().next().zip(open.keys().next_back()).map(|(first, last)| *first..=*last);
        if let Some(hours) = if is_listed { known } else { Some(Hour::MIN..=Hour::MAX) }
            && let Some(table) = self.lake.load(&TableName::of(def)).await?
        {
            for (hour, Totals { rows, files, bytes }) in self.hour_totals(&table, hours).await? {
                let (duplicates, snapshot_id) = (open.get(&hour).copied().unwrap_or(0), table.snapshot_id());
                let marker = Marker { rows, files, bytes, duplicates, snapshot_id, ..Marker::default() };
                states.entry(hour).or_insert(HourState { hour, marker, location: None });
            }
        }
        Ok(states.into_values().collect())
    }

    /// The name may have passed to a new table, whose own markers stay.
    pub(crate) async fn delete_markers(&self, def: &TableDef) -> Result<()> {
        let Some(successor) = self.ledger.event_table(&def.name).await? else {
            return self.lake.storage.delete_all(&marker_folder(def)).await;
        };
        let mut stale: HashSet<_> = self.lake.storage.list(&marker_folder(def)).await?.into_iter().collect();
        for row in self
            .ledger
            .hours(successor.def.id, Hour::MIN..Hour::MAX)
            .await?
            .iter()
            .filter(|row| row.marker.is_some())
        {
            stale.remove(&marker_path(&successor.def, row.hour));
        }
        self.lake.storage.delete(stale.into_iter().collect()).await
    }
}
