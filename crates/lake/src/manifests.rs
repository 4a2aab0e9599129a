//! Manifests and manifest lists.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use freshet_model::compute::{compute, compute_now};
use freshet_model::tiers::worth_merging;
use freshet_storage::{Path, Staging, Storage};
use futures::executor::block_on;
use futures::{StreamExt, stream};
use iceberg::io::FileIO;
use iceberg::spec::{
    DataFile, FormatVersion, Manifest, ManifestContentType, ManifestEntry, ManifestFile, ManifestList,
    ManifestListWriter, ManifestWriterBuilder, Snapshot, TableMetadata,
};
use itertools::Itertools;
use uuid::Uuid;

use crate::commit::{Change, Expire, Superseded};
use crate::data::File;
use crate::{schema, specs};

const MERGE_FAN_IN: usize = 8;
/// A larger manifest is left alone, so that a commit never rewrites much and a query can skip most.
const FULL_BYTES: i64 = 1 << 20;
const ENTRIES_PER_MANIFEST: usize = 2048;
const MANIFESTS_AT_ONCE: usize = 4;

pub async fn read_list(storage: &Storage, snapshot: &Snapshot) -> Result<Vec<ManifestFile>> {
    let avro = storage.get(&storage.path_of(snapshot.manifest_list())?).await?;
    let list = ManifestList::parse_with_version(&avro, FormatVersion::V2)
        .with_context(|| format!("{} is damaged", snapshot.manifest_list()))?;
    Ok(list.consume_entries().into_iter().collect())
}

pub async fn read_entries(storage: &Storage, manifest: &ManifestFile) -> Result<Vec<ManifestEntry>> {
    let avro = storage.get(&storage.path_of(&manifest.manifest_path)?).await?;
    let parsed = compute(move || Manifest::parse_avro(&avro))
        .await
        .with_context(|| format!("{} is damaged", manifest.manifest_path))?;
    let inherit = |mut entry: ManifestEntry| {
        entry.snapshot_id.get_or_insert(manifest.added_snapshot_id);
        entry.sequence_number.get_or_insert(manifest.sequence_number);
        entry.file_sequence_number.get_or_insert(manifest.sequence_number);
        entry
    };
    Ok(parsed.into_parts().0.into_iter().map(Arc::unwrap_or_clone).map(inherit).collect())
}

/// Writes the manifests of one new snapshot.
pub struct SnapshotWriter<'a> {
    pub storage: &'a Storage,
    pub staging: &'a Staging,
    /// Already has the snapshot's schema.
    pub metadata: &'a TableMetadata,
    pub folder: &'a Path,
    /// Part of every file's name.
    pub attempt: Uuid,
    pub snapshot_id: i64,
}

enum Entry {
    Added(DataFile),
    Carried(ManifestEntry),
}

impl SnapshotWriter<'_> {
    /// Returns the location of the manifest list.
    pub async fn write(
        &self,
        mut manifests: Vec<ManifestFile>,
        change: &Change,
        added: &[File],
    ) -> Result<String> {
        manifests.retain(|manifest| manifest.has_added_files() || manifest.has_existing_files());
        let is_ours = |manifest: &ManifestFile| {
            manifest.content == ManifestContentType::Data
                && specs::is_ours(self.metadata, manifest.partition_spec_id)
        };
        let (ours, mut kept): (Vec<_>, Vec<_>) = manifests.into_iter().partition(is_ours);
        let removed: HashSet<_> = change.removed.iter().map(|file| file.file_path()).collect();
        let mut wanted: HashSet<_> =
            change.relied_on.iter().map(|file| file.file_path()).chain(removed.iter().copied()).collect();
        let periods = change
            .removed
            .iter()
            .chain(&change.relied_on)
            .filter_map(|file| file.period)
            .unique()
            .collect_vec();
        let may_hold_wanted = |manifest: &ManifestFile| {
            let span = specs::hours_of(self.metadata, manifest);
            periods.iter().any(|period| {
                span.is_none_or(|(first, last)| (first..=last).contains(period.hours().start()))
            })
        };

        let mut entries = BTreeMap::<i32, Vec<Entry>>::new();
        for (spec, manifests) in ours.into_iter().into_group_map_by(|manifest| manifest.partition_spec_id) {
            let to_merge = worth_merging_among(&manifests);
            for (index, manifest) in manifests.into_iter().enumerate() {
                // The entry of a deleted file still has that file's bounds.
                let is_due = to_merge.contains(&index)
                    || (change.expire == Expire::Everything && manifest.has_deleted_files());
                let mut own = if is_due || may_hold_wanted(&manifest) {
                    read_entries(self.storage, &manifest).await?
                } else {
                    Vec::new()
                };
                own.retain(ManifestEntry::is_alive);
                own.iter().for_each(|entry| _ = wanted.remove(entry.file_path()));
                if is_due || own.iter().any(|entry| removed.contains(entry.file_path())) {
                    entries.entry(spec).or_default().extend(own.into_iter().map(Entry::Carried));
                } else {
                    kept.push(manifest);
                }
            }
        }
        ensure!(wanted.is_empty(), Superseded);
        for file in added {
            let spec = file.period.and_then(|period| specs::spec_of(self.metadata, period));
            let spec =
                spec.with_context(|| format!("{} is not partitioned by hour or day", file.file_path()))?;
            entries.entry(spec).or_default().push(Entry::Added(DataFile::clone(file)));
        }
        let mut writes = Vec::new();
        for (spec, entries) in entries {
            let mut entries = entries.into_iter();
            while entries.len() > 0 {
                let entries = entries.by_ref().take(ENTRIES_PER_MANIFEST).collect();
                writes.push(self.write_manifest(writes.len(), spec, entries, &removed));
            }
        }
        // All end before an error is returned, so that none lands after the staging is discarded.
        let written: Vec<_> = stream::iter(writes).buffered(MANIFESTS_AT_ONCE).collect().await;
        self.write_list(written.into_iter().chain(kept.into_iter().map(Ok)).try_collect()?).await
    }

    async fn write_manifest(
        &self,
        number: usize,
        spec: i32,
        entries: Vec<Entry>,
        removed: &HashSet<&str>,
    ) -> Result<ManifestFile> {
        let (memory, path) =
            (FileIO::new_with_memory(), self.folder.clone().join(format!("{}-m{number}.avro", self.attempt)));
        let spec = self.metadata.partition_spec_by_id(spec).context("the table has lost a partition spec")?;
        let schema = schema::for_manifest(self.metadata.current_schema())?;
        let mut writer = ManifestWriterBuilder::new(
            memory.new_output("avro")?,
            Some(self.snapshot_id),
            schema,
            (**spec).clone(),
        )
        .build_v2_data();
        for entry in entries {
            match entry {
                Entry::Added(file) => writer.add_file(file, self.metadata.next_sequence_number())?,
                Entry::Carried(ManifestEntry {
                    snapshot_id,
                    sequence_number,
                    file_sequence_number,
                    data_file,
                    ..
                }) => {
                    let sequence_number = sequence_number.unwrap_or_default();
                    if removed.contains(data_file.file_path()) {
                        writer.add_delete_file(data_file, sequence_number, file_sequence_number)?;
                    } else {
                        writer.add_existing_file(
                            data_file,
                            snapshot_id.unwrap_or_default(),
                            sequence_number,
                            file_sequence_number,
                        )?;
                    }
                }
            }
        }
        // It writes to memory, and takes a third of a millisecond for each entry.
        let manifest = compute_now(move || block_on(writer.write_manifest_file())).await?;
        self.staging.put(&path, memory.new_input("avro")?.read().await?.into()).await?;
        Ok(ManifestFile { manifest_path: self.storage.location(&path), ..manifest })
    }

    async fn write_list(&self, manifests: Vec<ManifestFile>) -> Result<String> {
        let (memory, path) = (
            FileIO::new_with_memory(),
            self.folder.clone().join(format!("snap-{}-{}.avro", self.snapshot_id, self.attempt)),
        );
        let (parent, sequence_number) =
            (self.metadata.current_snapshot_id(), self.metadata.next_sequence_number());
        let mut writer = ManifestListWriter::v2(
            memory.new_output("avro")?.writer().await?,
            self.snapshot_id,
            parent,
            sequence_number,
        );
        writer.add_manifests(manifests.into_iter())?;
        writer.close().await?;
        self.staging.put(&path, memory.new_input("avro")?.read().await?.into()).await?;
        Ok(self.storage.location(&path))
    }
}

fn worth_merging_among(manifests: &[ManifestFile]) -> Vec<usize> {
    let small = manifests.iter().positions(|manifest| manifest.manifest_length < FULL_BYTES).collect_vec();
    let file_count = |index: &usize| {
        u64::from(
            manifests[*index].added_files_count.unwrap_or(0)
                + manifests[*index].existing_files_count.unwrap_or(0),
        )
    };
    worth_merging(&small.iter().map(file_count).collect_vec(), MERGE_FAN_IN)
        .into_iter()
        .map(|position| small[position])
        .collect()
}
