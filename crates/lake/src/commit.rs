//! The one routine that changes tables: appends, replacements and schema changes alike.
//!
//! A change names the version that it builds on, and the catalog swaps the pointer only if that
//! version is still current. After a lost race the change is built again on the winner's version,
//! if [`Rebase`] allows that; so rows are never added twice. After an unclear answer the
//! table is loaded to see what happened, and no file is deleted, since the swap may yet land.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Result, anyhow};
use freshet_model::schema::FieldId;
use freshet_model::table::TableDef;
use freshet_model::time::Micros;
use freshet_storage::{Path, Staging};
use futures::{StreamExt, stream};

use crate::catalog::{Lock, Swap};
use crate::metadata::Proposal;
use crate::{File, Lake, Stamp, Table, TableName};

const ATTEMPTS: usize = 8;
/// After so many lost races, a replacement keeps other writers waiting while it is built once more.
const POLITE_ATTEMPTS: usize = 2;

/// Another writer changed the table first. The work must start over from the table as it now is.
#[derive(Debug, thiserror::Error)]
#[error("another writer changed the table first")]
pub struct Superseded;

/// Which later versions of the table a change may be built on instead of its base.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rebase {
    /// Those with the same rows published.
    SameRows,
    /// Those with the very same files too.
    SameFiles,
    /// Any that still has the files which the change removes or relies on.
    Any,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Expire {
    Routine,
    /// Every snapshot but a new one, which keeps no trace of deleted files. The files become orphans.
    Everything,
}

pub struct Change {
    /// Its schema becomes the table's if the stamp has a new schema version.
    pub def: Arc<TableDef>,
    pub base: Option<Table>,
    pub added: Vec<File>,
    pub removed: Vec<File>,
    /// Files that stay, and without which the change would be wrong.
    pub relied_on: Vec<File>,
    /// The order of the added files, which becomes the table's.
    pub sorted_by: Vec<FieldId>,
    pub stamp: Stamp,
    /// In place of the table's.
    pub rescued_paths: Option<BTreeMap<String, u64>>,
    pub rebase: Rebase,
    pub expire: Expire,
    /// Holds the added files; they are deleted if the change certainly failed.
    pub staging: Staging,
    /// It removes no file once the table's horizon has passed this.
    pub begun_at: Micros,
}

struct Pending {
    change: Change,
    /// Proposals whose swap gave no answer.
    unanswered: Vec<Proposal>,
    outcome: Option<Result<Table>>,
}

impl Lake {
    /// A change that does nothing yet.
    pub fn change(&self, def: &Arc<TableDef>, base: Option<Table>, rebase: Rebase) -> Change {
        let ((added, removed, relied_on, sorted_by), stamp) =
            (Default::default(), base.as_ref().map(|base| base.stamp).unwrap_or_default());
        Change {
            def: def.clone(),
            base,
            added,
            removed,
            relied_on,
            sorted_by,
            stamp,
            rescued_paths: None,
            rebase,
            expire: Expire::Routine,
            staging: self.storage.staging(),
            begun_at: self.env.now(),
        }
    }

    pub async fn commit(&self, change: Change) -> Result<Table> {
        self.commit_all(vec![change]).await.remove(0)
    }

    /// Each table succeeds or fails by itself; they share the cost of becoming durable.
    pub async fn commit_all(&self, changes: Vec<Change>) -> Vec<Result<Table>> {
        let mut all: Vec<_> = changes
            .into_iter()
            .map(|change| Pending { change, unanswered: Vec::new(), outcome: None })
            .collect();
        let mut last_error = None;
        for attempt in 0..ATTEMPTS {
            let open: Vec<_> = all.iter_mut().filter(|pending| pending.outcome.is_none()).collect();
            if open.is_empty() {
                break;
            }
            let insists =
                attempt >= POLITE_ATTEMPTS && open.iter().all(|pending| pending.change.rebase == Rebase::Any);
            last_error = if insists { self.insist(open).await } else { self.attempt(open, None).await }.err();
        }
        let mut outcomes = Vec::new();
        for Pending { change, unanswered, outcome } in all {
            let outcome = outcome.unwrap_or_else(|| {
                Err(last_error.as_ref().map_or_else(|| Superseded.into(), |error| anyhow!("{error:#}")))
            });
            if outcome.is_err() && unanswered.is_empty() {
                change.staging.discard().await;
            }
            outcomes.push(outcome);
        }
        outcomes
    }

    /// Holds the catalog's lock from loading the table until the swap, so that no append can come between.
    async fn insist(&self, mut open: Vec<&mut Pending>) -> Result<()> {
        let names = open.iter().map(|pending| TableName::of(&pending.change.def)).collect();
        let (lake, lock) =
            (Self { storage: self.storage.hurried(), ..self.clone() }, self.catalog.lock(names).await?);
        for pending in &mut open {
            pending.outcome = lake.look(pending).await.transpose();
        }
        open.retain(|pending| pending.outcome.is_none());
        lake.attempt(open, Some(lock)).await
    }

    async fn attempt(&self, open: Vec<&mut Pending>, lock: Option<Lock>) -> Result<()> {
        let proposals = open.into_iter().map(|pending| async move {
            let staging = self.storage.staging();
            match self.propose(&pending.change, &staging).await {
                Ok(proposal) => return Some((pending, proposal, staging)),
                Err(error) => pending.outcome = Some(Err(error)),
            }
            staging.discard().await;
            None
        });
        let proposals: Vec<_> = stream::iter(proposals.collect::<Vec<_>>())
            .buffered(if self.storage.is_local() { 4 } else { 16 })
            .collect()
            .await;
        let proposals: Vec<_> = proposals.into_iter().flatten().collect();
        let stagings: Vec<_> =
            proposals.iter().flat_map(|(pending, _, staging)| [&pending.change.staging, staging]).collect();
        if let Err(error) = self.storage.make_durable(stagings).await {
            // A second try could report success for writes that the first one lost.
            for (pending, _, staging) in proposals {
                staging.discard().await;
                pending.outcome = Some(Err(anyhow!("{error:#}")));
            }
            return Err(error);
        }

        let swaps = proposals.iter().map(|(Pending { change, .. }, Proposal { table, .. }, _)| Swap {
            old: change.base.as_ref().map(Table::pointer),
            base: change.base.as_ref(),
            new: table,
        });
        let (swapped, mut last_error) = (self.catalog.swap_all(&swaps.collect::<Vec<_>>(), lock).await, None);
        let mut landed = Vec::new();
        for ((pending, proposal, staging), swapped) in proposals.into_iter().zip(swapped) {
            match swapped {
                Ok(Some(table)) => {
                    pending.outcome = Some(Ok(table));
                    landed.extend(proposal.garbage);
                    continue;
                }
                // A proxy may have repeated the request, whose first answer would have been yes.
                Ok(None) if self.catalog.writes_metadata() => pending.unanswered.push(proposal),
                Ok(None) => staging.discard().await,
                Err(error) => {
                    last_error = Some(error);
                    pending.unanswered.push(proposal);
                }
            }
            pending.outcome = self.look(pending).await.transpose();
        }
        self.settle(landed).await;
        last_error.map_or(Ok(()), Err)
    }

    async fn settle(&self, garbage: Vec<Path>) {
        // The commit stands; what cannot be deleted is a harmless orphan.
        drop(self.storage.delete(garbage).await);
    }

    /// Returns the table if the change has landed after all, and otherwise rebases the change.
    async fn look(&self, pending: &mut Pending) -> Result<Option<Table>> {
        let change = &mut pending.change;
        let current = self.load(&TableName::of(&change.def)).await?;
        let has_landed = |Proposal { table, .. }: &Proposal| {
            current.as_ref().is_some_and(|current| {
                if self.catalog.writes_metadata() {
                    return current.metadata.snapshot_by_id(table.seal.snapshot).is_some();
                }
                let earlier = current.metadata.metadata_log().iter().map(|log| &log.metadata_file);
                earlier.chain([&current.pointer]).any(|pointer| *pointer == table.pointer)
            })
        };
        if let Some(index) = pending.unanswered.iter().position(has_landed) {
            let Proposal { table, garbage } = pending.unanswered.swap_remove(index);
            self.settle(garbage).await;
            return Ok(if self.catalog.writes_metadata() { current } else { Some(table) });
        }
        let is_alike = match (&change.base, &current) {
            (Some(base), Some(current)) => {
                let is_allowed = match change.rebase {
                    Rebase::SameRows => base.stamp.has_same_rows(&current.stamp),
                    Rebase::SameFiles => {
                        base.stamp.has_same_rows(&current.stamp)
                            && base.snapshot_id() == current.snapshot_id()
                    }
                    Rebase::Any => {
                        (base.stamp.ledger, base.stamp.table) == (current.stamp.ledger, current.stamp.table)
                    }
                };
                is_allowed && current.lost_snapshot().is_none() && current.schema().is_ok()
            }
            (base, current) => base.is_none() && current.is_none(),
        };
        anyhow::ensure!(is_alike, Superseded);
        if let Some((base, current)) = change.base.as_ref().zip(current.as_ref()) {
            change.stamp = change.stamp.rebased(&base.stamp, &current.stamp);
        }
        change.base = current;
        Ok(None)
    }
}
