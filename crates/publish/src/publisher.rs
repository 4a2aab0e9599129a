//! Tails the ledger and publishes tables as they fall due, each group of tables on its own.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use freshet_lake::Superseded;
use freshet_model::compute::Task;
use freshet_model::segment::IdRun;
use freshet_model::table::{TableDef, TableId};
use freshet_storage::is_not_found;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::sync::watch;

use crate::Site;
use crate::backlog::Backlog;
use crate::group::Progress;
use crate::place::Mismatch;

/// How often the ledger is read when this process has committed nothing.
const POLL: Duration = Duration::from_secs(1);
/// A lost race means that someone else got further, so it is worth many more tries.
const RACES_ALLOWED: u32 = 50;
/// A missing file has usually been published and deleted by another process just now.
const MISSES_ALLOWED: u32 = 3;

/// A table that could not be published. Its rows stay in their segments.
pub struct Failure {
    pub table: Arc<TableDef>,
    pub error: anyhow::Error,
}

pub struct Publisher {
    /// Sending wakes the loop; true tells it to publish everything and end.
    finish: watch::Sender<bool>,
    is_behind: watch::Receiver<bool>,
    task: Task<Result<Vec<Failure>>>,
}

impl Publisher {
    pub fn start(site: Site) -> Self {
        let ((finish, orders), (behind, is_behind)) = (watch::channel(false), watch::channel(false));
        let state = Loop {
            backlog: Backlog::new(site.budget),
            site,
            setbacks: HashMap::new(),
            failures: Vec::new(),
            dropped_midway: Vec::new(),
            merges: BTreeMap::new(),
        };
        Self { finish, is_behind, task: Task::spawn(state.run(orders, behind)) }
    }

    /// Says that a segment was committed, and waits while publishing is far behind.
    pub async fn keep_pace(&mut self) {
        self.finish.send_replace(false);
        drop(self.is_behind.wait_for(|is_behind| !is_behind).await);
    }

    /// Publishes all that is committed by now.
    pub async fn finish(self) -> Result<Vec<Failure>> {
        self.finish.send_replace(true);
        self.task.await
    }
}

struct Loop {
    site: Site,
    backlog: Backlog,
    /// Failures in a row.
    setbacks: HashMap<TableId, u32>,
    failures: Vec<Failure>,
    /// Their failed publishes may have left files after the purge.
    dropped_midway: Vec<Arc<TableDef>>,
    /// Id runs to merge, as each table's latest publish found them.
    merges: BTreeMap<TableId, Vec<Vec<IdRun>>>,
}

impl Loop {
    async fn run(
        mut self,
        mut orders: watch::Receiver<bool>,
        behind: watch::Sender<bool>,
    ) -> Result<Vec<Failure>> {
        self.site.purge_dropped().await?;
        let (mut running, mut cleaning) = (FuturesUnordered::new(), FuturesUnordered::new());
        let (mut merging, mut is_finishing) = (FuturesUnordered::new(), false);
        loop {
            if !is_finishing && *orders.borrow_and_update() {
                (is_finishing, self.backlog.flush_to) = (true, self.site.ledger.last_place().await?);
            }
            self.backlog.tail(&self.site.ledger).await?;
            behind.send_replace(self.backlog.is_behind());
            while running.len() <= self.site.budget.lanes {
                let jobs = self.backlog.next_group(self.site.lake.env.now());
                if jobs.is_empty() {
                    break;
                }
                let (site, tables): (_, Vec<_>) =
                    (self.site.clone(), jobs.iter().map(|job| job.row.def.clone()).collect());
                running.push(Task::spawn(async move { (tables, site.publish_group(jobs).await) }));
            }
            let unheld = self.backlog.take_unheld();
            if !unheld.is_empty() && !self.failures.iter().any(|failure| failure.error.is::<Mismatch>()) {
                cleaning.push(Task::spawn(self.site.clone().release(unheld)));
            }
            if merging.is_empty() && !self.merges.is_empty() {
                merging.push(Task::spawn(
                    self.site
                        .clone()
                        .merge_all(std::mem::take(&mut self.merges).into_values().flatten().collect()),
                ));
            }
            if is_finishing
                && running.is_empty()
                && merging.is_empty()
                && self.backlog.tailed >= self.backlog.flush_to
            {
                break;
            }
            tokio::select! {
                            Some((tables, outcomes)) = running.next() => {
                                self.backlog.tail(&self.site.ledger).await?;
                                tables.into_iter().zip(outcomes).for_each(|(table, outcome)| self.settle(table, outcome, is_finishing));
                            }
                            Some(cleaned) = cleaning.next() => cleaned?,
            Some(()) = merging.next() => {}
                            Ok(()) = orders.changed(), if !is_finishing => {}
                            () = tokio::time::sleep(POLL) => {}
                        }
        }
        while let Some(cleaned) = cleaning.next().await {
            cleaned?;
        }
        for table in &self.dropped_midway {
            self.site.lake.purge(table).await?;
        }
        self.site.purge_dropped().await?;
        if self.failures.is_empty() {
            self.site.sweep_segments().await?;
        }
        Ok(self.failures)
    }

    fn settle(&mut self, table: Arc<TableDef>, outcome: Result<Progress>, is_finishing: bool) {
        match outcome {
            Ok(Progress { published, letters, merges }) => {
                self.merges.extend((!merges.is_empty()).then_some((table.id, merges)));
                self.setbacks.remove(&table.id);
                self.backlog.published(&published);
                if is_finishing {
                    self.backlog.flush_to = self.backlog.flush_to.max(letters.unwrap_or(0));
                }
            }
            Err(error) => {
                let setbacks = self.setbacks.entry(table.id).and_modify(|count| *count += 1).or_insert(1);
                let allowed = if error.is::<Superseded>() {
                    RACES_ALLOWED
                } else {
                    u32::from(is_not_found(&error)) * MISSES_ALLOWED
                };
                if self.backlog.is_dropped(table.id) {
                    self.dropped_midway.push(table);
                } else if *setbacks <= allowed {
                    self.backlog.retry(table.id);
                } else {
                    self.backlog.stop(table.id);
                    self.failures.push(Failure { table, error });
                }
            }
        }
    }
}
