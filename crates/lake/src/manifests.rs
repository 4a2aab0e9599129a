//! Manifests and manifest lists.

use std::collections::HashSet;
use std::sync::Arc;

use anyhow::{Context, Result};
use freshet_model::compute::compute;
use freshet_model::tiers::worth_merging;
use freshet_storage::{Path, Staging, Storage};
use iceberg::io::FileIO;
use iceberg::spec::{
    DataFile, FormatVersion, Manifest, ManifestContentType, ManifestEntry, ManifestFile, ManifestList,
    ManifestListWriter, ManifestWriterBuilder, Snapshot, TableMetadata,
};
use uuid::Uuid;

use crate::commit::Superseded;
use crate::schema;

const MERGE_FAN_IN: usize = 8;
/// A larger manifest is left alone, so that a commit never rewrites much and a query can skip most.
const FULL_BYTES: i64 = 1 << 20;
const ENTRIES_PER_MANIFEST: usize = 2048;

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
    /// Returns the location of the manifest list, and the files that were removed.
    pub async fn write(
        &self,
        mut manifests: Vec<ManifestFile>,
        added: &[DataFile],
        removed: &HashSet<String>,
    ) -> Result<(String, Vec<DataFile>)> {
        manifests.retain(|manifest| manifest.has_added_files() || manifest.has_existing_files());
        let is_ours = |manifest: &ManifestFile| {
            manifest.content == ManifestContentType::Data && manifest.partition_spec_id == 0
        };
        let (small, mut kept): (Vec<_>, Vec<_>) = manifests
            .into_iter()
            .partition(|manifest| is_ours(manifest) && manifest.manifest_length < FULL_BYTES);
        let file_count = |manifest: &ManifestFile| {
            u64::from(manifest.added_files_count.unwrap_or(0) + manifest.existing_files_count.unwrap_or(0))
        };
        let to_merge = worth_merging(&small.iter().map(file_count).collect::<Vec<_>>(), MERGE_FAN_IN);
        let mut carried = Vec::new();
        for (index, manifest) in small.into_iter().enumerate() {
            if to_merge.contains(&index) {
                carried.extend(read_entries(self.storage, &manifest).await?)
            } else {
                kept.push(manifest)
            }
        }
        let is_removed = |entry: &ManifestEntry| entry.is_alive() && removed.contains(entry.file_path());
        if !removed.is_empty() {
            for manifest in std::mem::take(&mut kept) {
                let entries = if is_ours(&manifest) {
                    read_entries(self.storage, &manifest).await?
                } else {
                    Vec::new()
                };
                if entries.iter().any(is_removed) { carried.extend(entries) } else { kept.push(manifest) }
            }
        }
        let gone: Vec<_> =
            carried.iter().filter(|entry| is_removed(entry)).map(|entry| entry.data_file.clone()).collect();
        anyhow::ensure!(gone.len() == removed.len(), Superseded);

        let carried = carried.into_iter().filter(ManifestEntry::is_alive).map(Entry::Carried);
        let mut entries =
            carried.chain(added.iter().cloned().map(Entry::Added)).collect::<Vec<_>>().into_iter();
        let mut written = Vec::new();
        while entries.len() > 0 {
            written.push(
                self.write_manifest(
                    written.len(),
                    entries.by_ref().take(ENTRIES_PER_MANIFEST).collect(),
                    removed,
                )
                .await?,
            );
        }
        Ok((self.write_list(written.into_iter().chain(kept).collect()).await?, gone))
    }

    async fn write_manifest(
        &self,
        number: usize,
        entries: Vec<Entry>,
        removed: &HashSet<String>,
    ) -> Result<ManifestFile> {
        let (memory, path) =
            (FileIO::new_with_memory(), self.folder.clone().join(format!("{}-m{number}.avro", self.attempt)));
        let spec =
            self.metadata.partition_spec_by_id(0).context("the table has lost its first partition spec")?;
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
        let manifest = writer.write_manifest_file().await?;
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
