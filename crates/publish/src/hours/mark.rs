//! Writes the markers, and the watermark property, of several tables together.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use anyhow::Result;
use freshet_lake::{Change, Rebase, Stamp, Superseded, Table, Totals};
use freshet_ledger::{HourRow, NewHours, TableRow};
use freshet_model::table::TableId;
use freshet_model::time::{
    Hour, Micros, SECOND, UNKNOWN, first_open_hour, format_hour, format_time, hour_of,
};
use freshet_storage::Version;
use futures::{StreamExt, stream};
use itertools::{Itertools, izip};

use super::{Marker, marker_path};
use crate::{Failure, Site};

pub const TABLES_AT_ONCE: usize = 64;
const HOURS_AT_ONCE: usize = 256;

pub struct Target {
    pub row: TableRow,
    /// The table holds all that came before it. Without one, markers are only revised.
    pub watermark: Option<Micros>,
}

impl Target {
    pub fn first_open(&self) -> Hour {
        first_open_hour(self.watermark.unwrap_or(UNKNOWN))
    }
}

/// The tables that are not done: with an error, or only with more to do.
pub type Unfinished = HashMap<TableId, Option<anyhow::Error>>;

struct Work<'a> {
    target: &'a Target,
    table: Table,
}

impl Site {
    pub(crate) async fn mark_hours(&self, targets: &[Target]) -> Result<Unfinished> {
        let cursors =
            self.ledger.hour_cursors(&targets.iter().map(|target| target.row.def.id).collect_vec()).await?;
        let mut due = Vec::new();
        for target @ Target { row, watermark } in targets {
            let has_new_hours = watermark.is_some()
                && cursors.get(&row.def.id).is_none_or(|next| *next < target.first_open());
            if has_new_hours
                || !self
                    .ledger
                    .hours_to_mark(row.def.id, row.published, target.first_open(), 1)
                    .await?
                    .is_empty()
            {
                due.push(target);
            }
        }
        let (mut unfinished, mut works) = (Unfinished::new(), Vec::new());
        if due.is_empty() {
            return Ok(unfinished);
        }
        for (target, table) in
            due.iter().zip(self.load_checked(&due.iter().map(|target| &target.row).collect_vec()).await?)
        {
            match table {
                Ok(table) => works.extend(table.map(|table| Work { target, table })),
                Err(error) => drop(unfinished.insert(target.row.def.id, Some(error))),
            }
        }
        self.raise_watermarks(&works, &mut unfinished).await;
        works.retain(|work| !unfinished.contains_key(&work.table.stamp.table));
        self.add_hours(&works, &cursors, &mut unfinished).await?;
        self.write_markers(&works, &mut unfinished).await?;
        Ok(unfinished)
    }

    /// A publish carries the watermark along; a silent table needs a commit for it, once an hour.
    async fn raise_watermarks(&self, works: &[Work<'_>], unfinished: &mut Unfinished) {
        let is_behind = |work: &&Work<'_>| {
            first_open_hour(work.table.stamp.watermark.unwrap_or(UNKNOWN)) < work.target.first_open()
        };
        let behind = works.iter().filter(is_behind).collect_vec();
        let changes = behind.iter().map(|Work { target, table }| Change {
            stamp: Stamp { watermark: target.watermark, ..table.stamp },
            ..self.lake.change(&target.row.def, Some(table.clone()), Rebase::SameRows)
        });
        for (work, committed) in behind.iter().zip(self.lake.commit_all(changes.collect()).await) {
            if let Err(error) = committed {
                unfinished
                    .insert(work.table.stamp.table, Some(error).filter(|error| !error.is::<Superseded>()));
            }
        }
    }

    /// Makes the ledger know the hours that have passed empty and, the first time, those with rows.
    async fn add_hours(
        &self,
        works: &[Work<'_>],
        cursors: &HashMap<TableId, Hour>,
        unfinished: &mut Unfinished,
    ) -> Result<()> {
        let Some(first_served) = self.ledger.first_served().await? else { return Ok(()) };
        let mut all = Vec::new();
        for Work { target, table } in works.iter().filter(|work| work.target.watermark.is_some()) {
            let (id, first_open) = (table.stamp.table, target.first_open());
            let (mut hours, start) = match cursors.get(&id) {
                Some(&next) => (Vec::new(), next),
                None => match self.hour_totals(table, Hour::MIN..=Hour::MAX).await {
                    Ok(totals) => (
                        totals.into_keys().collect(),
                        first_open.min(hour_of(table.created_at())).max(hour_of(first_served)),
                    ),
                    Err(error) => {
                        unfinished.insert(id, Some(error));
                        continue;
                    }
                },
            };
            let next_hour = first_open.clamp(start, start + HOURS_AT_ONCE as Hour);
            if next_hour < first_open {
                unfinished.insert(id, None);
            }
            hours.extend(start..next_hour);
            all.push(NewHours { table: id, hours: hours.into_iter().unique().collect(), next_hour });
        }
        if all.is_empty() { Ok(()) } else { self.ledger.add_hours(&all).await }
    }

    async fn write_markers(&self, works: &[Work<'_>], unfinished: &mut Unfinished) -> Result<()> {
        let drafts =
            works.iter().map(|work| async move { (work, self.draft_markers(work).await) }).collect_vec();
        let mut markers = Vec::new();
        for (work, drafted) in stream::iter(drafts).buffered(4).collect::<Vec<_>>().await {
            match drafted {
                Ok(drafted) => {
                    if drafted.len() == HOURS_AT_ONCE {
                        unfinished.entry(work.table.stamp.table).or_default();
                    }
                    markers.extend(drafted.into_iter().map(|(row, json)| (work, row, json)));
                }
                Err(error) => {
                    drop(unfinished.insert(
                        work.table.stamp.table,
                        Some(error).filter(|error| !error.is::<Superseded>()),
                    ))
                }
            }
        }
        if markers.is_empty() {
            return Ok(());
        }
        // Before the ledger takes them, so that whoever is taken later has seen a version that is no older.
        let looks = markers.iter().map(|(work, row, _)| async move {
            if row.marker.is_none() {
                return Ok(Version::default());
            }
            self.lake.storage.version(&marker_path(&work.target.row.def, row.hour)).await
        });
        let versions: Vec<_> = stream::iter(looks.collect_vec()).buffered(16).collect().await;
        let taken = self
            .ledger
            .propose_markers(&markers.iter().map(|(_, row, json)| (row, json.as_str())).collect_vec())
            .await?;
        let (mut stagings, mut written, mut failed) = (Vec::new(), Vec::new(), Vec::new());
        for ((work, row, json), is_taken, seen) in izip!(&markers, taken, versions) {
            if !is_taken || failed.contains(&row.table_id) {
                unfinished.entry(row.table_id).or_default();
                continue;
            }
            let staging = self.lake.storage.staging();
            let path = marker_path(&work.target.row.def, row.hour);
            match async { staging.replace(&path, format!("{json}\n").into(), &seen?).await }.await {
                Ok(false) => _ = unfinished.entry(row.table_id).or_default(),
                Ok(true) => {
                    written.push((row, json.as_str(), work.table.stamp.place));
                    stagings.push(staging);
                }
                Err(error) => {
                    failed.push(row.table_id);
                    unfinished.insert(row.table_id, Some(error));
                }
            }
        }
        self.lake.storage.make_durable(&stagings).await?;
        self.ledger.confirm_markers(&written).await
    }

    async fn draft_markers(&self, Work { target, table }: &Work<'_>) -> Result<Vec<(HourRow, String)>> {
        let rows = self
            .ledger
            .hours_to_mark(table.stamp.table, table.stamp.place, target.first_open(), HOURS_AT_ONCE)
            .await?;
        let Some((first, last)) = rows.first().zip(rows.last()) else { return Ok(Vec::new()) };
        // Loaded again, so that it is no older than what those rows and their markers say.
        let Some((def, table)) = self.current(table.stamp.table).await? else { return Ok(Vec::new()) };
        let totals = self.hour_totals(&table, first.hour..=last.hour).await?;
        let churned = self.churned_hours(def.id, first.hour..last.hour + 1).await?;
        let latest = def.schema.restitched_in;
        let restitched_in = (1..=table.stamp.schema_version).contains(&latest).then_some(latest);
        let draft = |row: HourRow| {
            let Totals { rows, files, bytes } = totals.get(&row.hour).copied().unwrap_or_default();
            let changed_by_other = Some(row.changed_by_other).filter(|number| *number > 0);
            let earlier = match &row.marker {
                Some(json) => serde_json::from_str(json)?,
                None => Marker {
                    rows,
                    revision: 1,
                    restitched_in,
                    changed_by_other,
                    completed_at: format_time(self.ledger.now() / SECOND * SECOND),
                    ..Marker::default()
                },
            };
            // As many rows may have been removed as have come late.
            let may_have_swapped = churned.contains(&row.hour) && !table.has_all_rows_of(earlier.snapshot_id);
            if rows > earlier.rows || (rows > 0 && row.marked == 0) {
                self.activity.lock().entry(row.table_id).or_default().has_marked = true;
            }
            let marker = Marker {
                table: table.name.name.clone(),
                hour: format_hour(row.hour),
                rows,
                files,
                bytes,
                duplicates: row.duplicates as u64,
                late_rows: earlier.late_rows + rows.saturating_sub(earlier.rows),
                revision: earlier.revision
                    + u64::from(
                        rows != earlier.rows
                            || (rows > 0
                                && (may_have_swapped
                                    || restitched_in > earlier.restitched_in
                                    || changed_by_other > earlier.changed_by_other)),
                    ),
                restitched_in: restitched_in.max(earlier.restitched_in),
                changed_by_other: changed_by_other.max(earlier.changed_by_other),
                snapshot_id: table.snapshot_id(),
                completed_at: earlier.completed_at,
            };
            Ok((row, serde_json::to_string(&marker)?))
        };
        rows.into_iter().map(draft).collect()
    }

    /// Those that may have been both rewritten and published to since they were marked. The ledger hears of
    /// each before the table has it, so this covers a table that was loaded earlier.
    async fn churned_hours(&self, table: TableId, hours: Range<Hour>) -> Result<HashSet<Hour>> {
        let being_edited: HashSet<_> =
            self.ledger.edits(table).await?.into_iter().map(|(_, hour)| hour).collect();
        let has_churned = |row: &HourRow| {
            (row.edits > 0 || being_edited.contains(&row.hour)) && (1..row.changed).contains(&row.marked)
        };
        Ok(self
            .ledger
            .hours(table, hours)
            .await?
            .into_iter()
            .filter(has_churned)
            .map(|row| row.hour)
            .collect())
    }

    /// Brings up to date the markers of complete hours that have changed, and makes no new ones.
    pub(crate) async fn revise_hours(&self) -> Result<Vec<Failure>> {
        self.revise_hours_of(&self.ledger.tables_to_revise().await?).await
    }

    pub async fn revise(&self, table: TableId) -> Result<()> {
        self.revise_hours_of(&[table]).await?.pop().map_or(Ok(()), |failure| Err(failure.error))
    }

    async fn revise_hours_of(&self, tables: &[TableId]) -> Result<Vec<Failure>> {
        let mut failures = Vec::new();
        for tables in tables.chunks(TABLES_AT_ONCE) {
            let mut targets = Vec::new();
            for &table in tables {
                targets.push(Target { row: self.ledger.table(table).await?, watermark: None });
            }
            targets.retain(|target| !target.row.is_dropped);
            while !targets.is_empty() {
                let mut unfinished = self.mark_hours(&targets).await?;
                targets.retain(|Target { row, .. }| match unfinished.remove(&row.def.id) {
                    Some(Some(error)) => {
                        failures.push(Failure { table: row.def.clone(), error });
                        false
                    }
                    left => left.is_some(),
                });
            }
        }
        Ok(failures)
    }
}
