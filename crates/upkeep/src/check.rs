//! Finds damage, and mends what can be derived from what is whole. A lost file is only ever named.

use std::sync::Arc;

use anyhow::Result;
use freshet_lake::data::{count_rows, read_file, verify_checksum};
use freshet_lake::{File, Period, Superseded, Table, TableName, index, is_lost};
use freshet_model::table::TableDef;
use freshet_model::time::{Hour, format_hour};
use freshet_publish::{Marker, Mismatch, Pins, marker_path};
use freshet_storage::is_not_found;
use futures::TryStreamExt;
use itertools::Itertools;
use serde::Serialize;

use crate::{ATTEMPTS, Upkeep};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Depth {
    /// Every object is there, with its size.
    Sizes,
    /// And footers, indexes and id runs are sound.
    Structure,
    /// And every row can be read, and is as it was written.
    Rows,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Remedy {
    Repaired,
    Repairable,
    /// It needs a backup or a decision.
    Manual,
}

#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    pub subject: String,
    pub problem: String,
    pub remedy: Remedy,
}

pub(crate) struct Inspection {
    pub subject: String,
    pub repairs: bool,
    pub findings: Vec<Finding>,
}

impl Inspection {
    pub fn new(subject: &str, repairs: bool) -> Self {
        Self { subject: subject.to_owned(), repairs, findings: Vec::new() }
    }

    pub fn note(&mut self, problem: String, remedy: Remedy) {
        self.findings.push(Finding { subject: self.subject.clone(), problem, remedy });
    }

    /// Notes a problem, and runs its repair if that is wanted.
    pub async fn mend(&mut self, problem: String, repair: impl Future<Output = Result<()>>) {
        if !self.repairs {
            return self.note(problem, Remedy::Repairable);
        }
        match repair.await {
            Ok(()) => self.note(problem, Remedy::Repaired),
            Err(error) => self.note(format!("{problem}, and cannot be repaired: {error:#}"), Remedy::Manual),
        }
    }
}

impl Upkeep {
    /// What cannot be read is a finding, and not an error.
    pub async fn check_table(&self, def: &Arc<TableDef>, depth: Depth, repairs: bool) -> Vec<Finding> {
        let (pins, mut found, mut attempts) =
            (Pins::for_writers(), Inspection::new(&format!("table {}", def.name), repairs), 1..ATTEMPTS);
        let _pin = if depth > Depth::Sizes { Some(pins.take(&self.site.lake).await) } else { None };
        loop {
            match self.try_check_table(def, depth, &mut found).await {
                Err(error) if error.is::<Superseded>() && attempts.next().is_some() => {
                    found.findings.retain(|finding| finding.remedy == Remedy::Repaired)
                }
                Err(error) => break found.note(format!("{error:#}"), Remedy::Manual),
                Ok(()) => break,
            }
        }
        pins.close().await;
        found.findings
    }

    async fn try_check_table(&self, def: &Arc<TableDef>, depth: Depth, found: &mut Inspection) -> Result<()> {
        let site = &self.site;
        self.check_tombstones(def.id, found).await?;
        if let Err(error) = site.current(def.id).await {
            // A read that only failed this time says nothing against the entry.
            if !error.is::<Mismatch>() && !is_lost(&error) {
                return Err(error);
            }
            let name = TableName::of(def);
            let old = site.lake.pointer(&name).await?;
            let Some(version) = self.better_version(def, old.as_deref()).await? else {
                return Err(error);
            };
            let problem = if old.is_some() {
                "its catalog entry is out of date, or names metadata that cannot be read"
            } else {
                "its catalog entry is lost"
            };
            found
                .mend(problem.into(), async { site.lake.point_to(&version, old.as_deref()).await.map(drop) })
                .await;
            if !found.repairs {
                return Ok(());
            }
        }
        let Some((def, table)) = site.current(def.id).await? else { return Ok(()) };
        table.schema()?;
        site.lake.check_manifests(&table).await?;
        let mut is_whole = true;
        for file in table.files(&site.lake.storage).await? {
            let _turn = self.workspace.turn().await;
            match self.check_file(&table, &file, depth).await {
                // It was replaced, and deleted, while the others were checked.
                Err(_) if !self.is_live(&def, &file).await? => {}
                Err(error) => {
                    is_whole = false;
                    let (rows, period) = (
                        file.record_count(),
                        file.period.map(|period| format!(" of {period}")).unwrap_or_default(),
                    );
                    found.note(format!("a data file with {rows} rows{period} is lost or damaged, and must be restored from a backup: {error:#}"), Remedy::Manual);
                }
                Ok(())
                    if !index::is_whole(&site.lake.storage, def.id, &file, depth > Depth::Sizes).await? =>
                {
                    let schema = table.schema()?;
                    found
                        .mend(
                            format!("the index of {} is lost or damaged", file.file_path()),
                            index::rebuild(&site.lake.storage, def.id, &schema, &file),
                        )
                        .await
                }
                Ok(()) => {}
            }
        }
        // The table may well have published since.
        let Some((def, table)) = site.current(def.id).await? else { return Ok(()) };
        let runs =
            site.ledger.id_runs(def.id, table.stamp.place, Hour::MIN..=Hour::MAX).await?.ok_or(Superseded)?;
        for hour in site
            .damaged_runs(&table, &runs, depth > Depth::Sizes)
            .await?
            .into_iter()
            .map(|run| run.hour)
            .sorted()
            .dedup()
        {
            found
                .mend(
                    format!("the ids of hour {} are lost or damaged", format_hour(hour)),
                    site.mend_hour(&def, &table, hour),
                )
                .await;
        }
        if is_whole { self.check_markers(&def, &table, depth, found).await } else { Ok(()) }
    }

    async fn is_live(&self, def: &TableDef, file: &File) -> Result<bool> {
        let Some((_, table)) = self.site.current(def.id).await? else { return Ok(false) };
        let hours = file.period.map_or(Hour::MIN..=Hour::MAX, Period::hours);
        let files = table.files_of(&self.site.lake.storage, hours).await?;
        Ok(file.period.is_none() || files.iter().any(|other| other.file_path() == file.file_path()))
    }

    /// The newest stored version that is whole and has all that the ledger says was published.
    async fn better_version(&self, def: &TableDef, current: Option<&str>) -> Result<Option<Table>> {
        let (ledger, lake) = (&self.site.ledger, &self.site.lake);
        let published = ledger.table(def.id).await?.published;
        // A pointer to another folder is another table's.
        if current.is_some_and(|pointer| !lake.is_pointer_of(def, pointer)) {
            return Ok(None);
        }
        for version in lake.stored_versions(def).await? {
            if Some(version.pointer()) == current {
                return Ok(None);
            }
            let stamp = version.stamp;
            if stamp.ledger == ledger.id()
                && stamp.place >= published
                && lake.check_manifests(&version).await.is_ok()
            {
                return Ok(Some(version));
            }
        }
        Ok(None)
    }

    async fn check_file(&self, table: &Table, file: &File, depth: Depth) -> Result<()> {
        let (storage, name) = (&self.site.lake.storage, file.file_path());
        let size = storage.size(&storage.path_of(name)?).await?;
        anyhow::ensure!(
            size == file.file_size_in_bytes(),
            "{name} has {size} bytes, not {}",
            file.file_size_in_bytes()
        );
        let rows = match depth {
            Depth::Sizes => return Ok(()),
            Depth::Structure => count_rows(storage, file).await?,
            Depth::Rows => {
                verify_checksum(storage, file).await?;
                read_file(storage, file, table.schema()?.to_arrow())
                    .await?
                    .try_fold(file.record_count() - file.rows(), |rows, batch| async move {
                        Ok(rows + batch.num_rows() as u64)
                    })
                    .await?
            }
        };
        anyhow::ensure!(rows == file.record_count(), "{name} has {rows} rows");
        Ok(())
    }

    async fn check_markers(
        &self,
        def: &TableDef,
        table: &Table,
        depth: Depth,
        found: &mut Inspection,
    ) -> Result<()> {
        let (site, ledger) = (&self.site, &self.site.ledger);
        let rows = ledger.hours(def.id, Hour::MIN..Hour::MAX).await?;
        // The others are being written, or will be when the job that was cut short is taken up.
        let settled = rows
            .into_iter()
            .filter(|row| row.marked > 0 && row.changed <= row.marked && row.edits <= 0)
            .collect_vec();
        let mut wrong = Vec::new();
        if let Some((first, last)) = settled.first().zip(settled.last()) {
            // Counting the hours of a folded day reads its file.
            let totals = if depth > Depth::Sizes {
                Some(site.hour_totals(table, first.hour..=last.hour).await?)
            } else {
                None
            };
            for (row, json) in settled.iter().filter_map(|row| Some((row, row.marker.as_ref()?))) {
                let stored = match site.lake.storage.get(&marker_path(def, row.hour)).await {
                    Err(error) if is_not_found(&error) => Default::default(),
                    stored => stored?,
                };
                let rows = serde_json::from_str::<Marker>(json)?.rows;
                let counted =
                    totals.as_ref().map(|totals| totals.get(&row.hour).map_or(0, |totals| totals.rows));
                if stored.trim_ascii() != json.as_bytes() || counted.is_some_and(|counted| counted != rows) {
                    wrong.push((row.hour, json.clone(), stored.is_empty()));
                }
            }
        }
        if !wrong.is_empty() {
            anyhow::ensure!(
                site.lake.pointer(&table.name).await?.as_deref() == Some(table.pointer()),
                Superseded
            );
        }
        let is_edited = !ledger.edits(def.id).await?.is_empty();
        for (hour, json, _) in wrong.into_iter().filter(|(.., is_lost)| *is_lost || !is_edited) {
            if ledger
                .hours(def.id, hour..hour + 1)
                .await?
                .pop()
                .is_some_and(|row| row.marker.as_ref() == Some(&json))
            {
                let repair =
                    async { ledger.adopt_marker(def.id, hour, &json).await.and(site.revise(def.id).await) };
                found
                    .mend(format!("the marker of hour {} is lost or wrong", format_hour(hour)), repair)
                    .await;
            }
        }
        if found.repairs {
            site.revise_with_edits(def.id).await?;
        }
        Ok(())
    }

    /// The tables that are not dropped, by id.
    pub async fn tables(&self) -> Result<Vec<Arc<TableDef>>> {
        let rows = self.site.ledger.tables_since(-1).await?.into_iter().filter(|row| !row.is_dropped);
        Ok(rows.map(|row| row.def).sorted_by_key(|def| def.id).collect())
    }
}
