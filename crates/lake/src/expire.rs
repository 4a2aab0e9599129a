//! Which snapshots a commit expires, and which files that frees.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use freshet_model::time::{HOUR, Micros};
use freshet_storage::Storage;
use iceberg::spec::{MAIN_BRANCH, ManifestStatus, Operation, SnapshotRef, SnapshotReference};
use serde::Deserialize;

use crate::manifests::{read_entries, read_list};
use crate::table::Table;

const SNAPSHOTS_KEPT: usize = 20;
/// Snapshots go in handfuls, because each expiry reads manifest lists.
const SLACK: usize = 4;
const MAX_AGE: Micros = 7 * 24 * HOUR;
/// Replaced data files stay this long for queries that are still reading them.
const REPLACED_FILES_KEPT: Micros = HOUR;

#[derive(Default)]
pub struct Expiry {
    pub snapshots: Vec<i64>,
    /// To delete once the commit has landed.
    pub files: Vec<String>,
}

pub async fn plan_expiry(storage: &Storage, table: &Table, now: Micros) -> Result<Expiry> {
    let lineage: Vec<&SnapshotRef> = table.lineage().collect();
    let age = |snapshot: &SnapshotRef| now - snapshot.timestamp_ms() * 1000;
    let by_count = if lineage.len() >= SNAPSHOTS_KEPT + SLACK { SNAPSHOTS_KEPT - 1 } else { lineage.len() };
    let by_age = lineage.iter().take_while(|snapshot| age(snapshot) < MAX_AGE).count() + 1;
    let replaced_lately = |snapshot: &&SnapshotRef| {
        snapshot.summary().operation != Operation::Append && age(snapshot) < REPLACED_FILES_KEPT
    };
    let for_readers = lineage.iter().rposition(replaced_lately).map_or(0, |index| index + 2);
    let old = lineage.get(by_count.min(by_age).max(for_readers)..).unwrap_or_default();
    if old.is_empty() {
        return Ok(Expiry::default());
    }

    // Tags, branches and whatever else lies off the main line are other engines' to expire.
    let named = named_snapshots(table)?;
    let expired: Vec<_> = old.iter().filter(|snapshot| !named.contains(&snapshot.snapshot_id())).collect();
    let snapshots: Vec<i64> = expired.iter().map(|snapshot| snapshot.snapshot_id()).collect();
    let recent: HashSet<i64> =
        lineage[..lineage.len() - old.len()].iter().map(|snapshot| snapshot.snapshot_id()).collect();
    let others: Vec<_> = table
        .metadata
        .snapshots()
        .filter(|other| !recent.contains(&other.snapshot_id()) && !snapshots.contains(&other.snapshot_id()))
        .collect();
    // A manifest that the oldest recent snapshot lacks is in none after it either.
    let mut in_use = HashSet::new();
    for snapshot in others.iter().chain([&lineage[recent.len() - 1]]) {
        in_use.extend(read_list(storage, snapshot).await?.into_iter().map(|manifest| manifest.manifest_path));
    }

    let mut files = HashSet::new();
    for snapshot in expired {
        files.insert(snapshot.manifest_list().to_owned());
        for manifest in read_list(storage, snapshot).await? {
            // What this snapshot removed was last live in an older one, which is gone too.
            if others.is_empty()
                && manifest.added_snapshot_id == snapshot.snapshot_id()
                && manifest.has_deleted_files()
            {
                let entries = read_entries(storage, &manifest).await?.into_iter();
                files.extend(
                    entries
                        .filter(|entry| entry.status == ManifestStatus::Deleted)
                        .map(|entry| entry.file_path().to_owned()),
                );
            }
            files.extend(Some(manifest.manifest_path).filter(|path| !in_use.contains(path)));
        }
    }
    Ok(Expiry { snapshots, files: files.into_iter().collect() })
}

/// The library lists references only in its JSON.
fn named_snapshots(table: &Table) -> Result<HashSet<i64>> {
    #[derive(Deserialize)]
    struct References {
        #[serde(default)]
        refs: HashMap<String, SnapshotReference>,
    }
    let References { refs } = serde_json::from_slice(&serde_json::to_vec(&table.metadata)?)?;
    Ok(refs
        .into_iter()
        .filter(|(name, _)| name != MAIN_BRANCH)
        .map(|(_, reference)| reference.snapshot_id)
        .collect())
}
