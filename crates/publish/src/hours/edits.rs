//! Rewrites are noted in the ledger for as long as they may land, so that their hours are counted again
//! whatever becomes of the job.

use anyhow::Result;
use freshet_lake::{Change, Period, Rebase, Superseded, Table};
use freshet_model::table::TableId;
use freshet_model::time::{Micros, SECOND};
use itertools::Itertools;

use crate::Site;

/// An edit is noted just before its commit, so one this old is of a job that was killed or is paused.
const ABANDONED_AFTER: Micros = 600 * SECOND;

impl Site {
    /// Commits a change that replaces files, and makes the markers of their hours due.
    pub async fn commit_edit(&self, change: Change) -> Result<Table> {
        let (id, table) = (self.lake.env.new_id(), change.def.id);
        let hours = change.removed.iter().filter_map(|file| file.period).unique().flat_map(Period::hours);
        if let Err(error) = self.ledger.begin_edit(id, table, hours.collect_vec()).await {
            change.staging.discard().await;
            return Err(error);
        }
        let committed = self.lake.commit(change).await;
        // After any other error it may still land.
        if committed.as_ref().err().is_none_or(|error| error.is::<Superseded>()) {
            self.ledger.end_edit(id, table).await?;
        }
        committed
    }

    /// As [`Self::revise`], and also the hours of edits that have not ended. Returns when to do so again.
    pub async fn revise_with_edits(&self, table: TableId) -> Result<Option<Micros>> {
        let edits = self.ledger.edits(table).await?;
        let (abandoned, recent) =
            edits.split_at(edits.partition_point(|(at, _)| at + ABANDONED_AFTER <= self.ledger.now()));
        let horizon = abandoned.last().map(|(at, _)| at + 1);
        // A job that wakes must not commit what the ledger has forgotten.
        if horizon.is_some()
            && let Some((def, current)) = self.current(table).await?
            && current.stamp.horizon < horizon
        {
            let mut change = self.lake.change(&def, Some(current), Rebase::Any);
            change.stamp.horizon = horizon;
            self.lake.commit(change).await?;
        }
        if !edits.is_empty() {
            self.ledger.recall_edits(table, horizon.unwrap_or(0)).await?;
        }
        self.revise(table).await?;
        Ok(recent.first().map(|(at, _)| at + ABANDONED_AFTER))
    }
}
