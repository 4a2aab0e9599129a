//! The jobs that look after tables.
//!
//! Each works out what to do from the table as it is, and makes its change in one Iceberg commit that
//! fails if the files it rests on have gone. So a job may be killed, repeated or run twice at once.

mod check;
mod check_ledger;
mod compact;
mod daemon;
mod declare;
mod dedup;
mod edit;
mod erase;
mod foreign;
mod hours_table;
mod letters;
mod plan;
mod recover;
mod retain;
mod stored_ahead;
mod sweep;
mod tombstones;

use std::sync::Arc;

use anyhow::Result;
use freshet_lake::rewrite::Workspace;
use freshet_lake::{Superseded, Table};
use freshet_model::limits::Timing;
use freshet_model::table::{TableDef, TableId};
use freshet_model::time::{Hour, Micros, first_open_hour};
use freshet_publish::{Pins, Publisher, Site};
use futures::{StreamExt, stream};
use serde::Serialize;

pub use check::{Depth, Finding, Remedy};
pub use daemon::{Daemon, Schedule};
pub use declare::{Proposal, Verdict, Wishes};
pub use erase::{Erased, Target};
pub use hours_table::hours_table;
pub use letters::Letter;

/// A job that has lost a race looks at the table again.
const ATTEMPTS: usize = 5;

#[derive(Clone)]
pub struct Upkeep {
    pub site: Site,
    pub workspace: Workspace,
    pub lateness: Micros,
    /// How long a file that nothing refers to is left alone.
    pub orphan_age: Micros,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// Waits until work is likely to last.
    Background,
    /// Does all that is worth doing now.
    Now,
    /// Says what [`Self::Now`] would do.
    DryRun,
}

/// One thing that was done, or would be.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Step {
    pub table: String,
    pub action: &'static str,
    pub partition: String,
    pub files: u64,
    pub rows: u64,
    pub bytes: u64,
    pub why: String,
}

/// One look at one table.
pub struct Visit {
    pub table: TableId,
    pub mode: Mode,
    pub steps: Vec<Step>,
    /// When something more will be due, if nothing is published meanwhile.
    pub next: Option<Micros>,
}

impl Visit {
    pub fn new(table: TableId, mode: Mode) -> Self {
        Self { table, mode, steps: Vec::new(), next: None }
    }

    fn again_at(&mut self, time: Micros) {
        self.next = Some(self.next.map_or(time, |next| next.min(time)));
    }
}

impl Upkeep {
    /// Retention, the daily pass, compaction and the expiry of snapshots. After an error, `visit` still
    /// has what was done.
    pub async fn tend(&self, visit: &mut Visit) -> Result<()> {
        let (pins, mut attempts) = (Pins::for_writers(), 1..ATTEMPTS);
        let outcome = loop {
            match self.try_tend(visit, &pins).await {
                Err(error) if error.is::<Superseded>() && attempts.next().is_some() => {}
                outcome => break outcome,
            }
        };
        pins.close().await;
        outcome?;
        self.expire_snapshots(visit).await
    }

    /// What `freshet compact` does: tends the tables and cleans up after killed jobs.
    /// One table's error does not stop the others.
    pub async fn tend_all(
        &self,
        defs: Vec<Arc<TableDef>>,
        mode: Mode,
        is_everything: bool,
        timing: Timing,
    ) -> (Vec<Step>, Vec<String>) {
        let (mut steps, mut errors) = (Vec::new(), Vec::new());
        let visits = defs.into_iter().map(|def| async move {
            let mut visit = Visit::new(def.id, mode);
            let outcome = async {
                self.tend(&mut visit).await?;
                self.sweep(&mut visit).await
            }
            .await;
            (visit.steps, outcome.err().map(|error| format!("cannot compact table {}: {error:#}", def.name)))
        });
        for (own, error) in stream::iter(visits.collect::<Vec<_>>())
            .buffered(2 * self.workspace.lanes)
            .collect::<Vec<_>>()
            .await
        {
            steps.extend(own);
            errors.extend(error);
        }
        if mode != Mode::DryRun {
            let finish = async {
                // The daily pass's dead letters are for other engines to see too.
                if steps.iter().any(|step| step.action == "dedup") {
                    Publisher::start(self.site.clone(), timing).finish().await?;
                }
                if is_everything && errors.is_empty() {
                    self.publish_hours().await?;
                    self.sweep_ids().await?;
                    self.site.ledger.prune().await?;
                }
                anyhow::Ok(())
            };
            errors.extend(finish.await.err().map(|error| format!("cannot clean up: {error:#}")));
        }
        (steps, errors)
    }

    async fn try_tend(&self, visit: &mut Visit, pins: &Pins) -> Result<()> {
        if visit.mode != Mode::DryRun {
            self.finish_restitch(visit.table, visit.mode == Mode::Now).await?;
        }
        // A marker that cannot be written must not hold up retention.
        let followed = self.follow_other_engines(visit, pins).await;
        let kept_from = self.retain(visit).await?;
        followed?;
        if visit.mode != Mode::DryRun
            && let Some(due) = self.site.revise_with_edits(visit.table).await?
        {
            visit.again_at(due);
        }
        self.dedup_days(visit, kept_from, pins).await?;
        self.compact(visit, kept_from, pins).await
    }

    /// The first hour of the table that may still gain rows which are not late.
    async fn first_open(&self, table: &Table, mode: Mode) -> Result<Hour> {
        let watermark = self.site.ledger.watermark().await?.saturating_sub(self.lateness);
        // A server soon publishes what came before the watermark, and had better wait for that.
        Ok(first_open_hour(
            table
                .stamp
                .watermark
                .filter(|_| mode == Mode::Background)
                .map_or(watermark, |own| own.min(watermark)),
        ))
    }
}
