//! Writes the next version of a table's metadata, without making it current.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result};
use freshet_model::names::HOUR;
use freshet_model::table::TableDef;
use freshet_storage::Staging;
use iceberg::spec::{DataFile, MAIN_BRANCH, Operation, Snapshot, Summary, TableMetadata};
use serde_json::json;

use crate::commit::Change;
use crate::expire::{Expiry, plan_expiry};
use crate::manifests::SnapshotWriter;
use crate::stamp::{self, Seal};
use crate::table::{Table, Totals};
use crate::{Lake, TableName, schema, table_folder};

/// Only other engines write delete files; their counts are carried on.
const DELETE_TOTALS: [&str; 3] = ["total-delete-files", "total-position-deletes", "total-equality-deletes"];

pub struct Proposal {
    pub table: Table,
    /// Files that nothing refers to once this version is current.
    pub garbage: Vec<String>,
}

impl Lake {
    pub(crate) async fn propose(&self, change: &Change, staging: &Staging) -> Result<Proposal> {
        let (Change { def, base, .. }, now, attempt) = (change, self.env.now(), self.env.new_id());
        let folder = table_folder(def).join("metadata");
        let mut metadata = match base {
            None => self.first_metadata(def)?,
            Some(base) if base.stamp.schema_version == change.stamp.schema_version => {
                TableMetadata::clone(&base.metadata)
            }
            Some(base) => {
                TableMetadata::clone(&base.metadata)
                    .into_builder(None)
                    .add_current_schema(schema::to_iceberg(&def.schema)?)?
                    .build()?
                    .metadata
            }
        };
        let columns = schema::fingerprint(metadata.current_schema());

        let (mut snapshot, mut expiry) = (None, Expiry::default());
        if !change.added.is_empty() || !change.removed.is_empty() {
            let snapshot_id = self.env.random() as i64 & i64::MAX;
            let writer = SnapshotWriter {
                storage: &self.storage,
                staging,
                metadata: &metadata,
                folder: &folder,
                attempt,
                snapshot_id,
            };
            let mut manifests = Vec::new();
            if let Some(base) = base {
                manifests = base.manifests(&self.storage).await?;
                expiry = plan_expiry(&self.storage, base, now).await?;
            }
            let (list, removed) = writer.write(manifests, &change.added, &change.removed).await?;
            let parent = metadata.current_snapshot().map(Arc::as_ref);
            let next = Snapshot::builder()
                .with_snapshot_id(snapshot_id)
                .with_parent_snapshot_id(metadata.current_snapshot_id())
                .with_sequence_number(metadata.next_sequence_number())
                // Iceberg refuses a snapshot from before the last change, as after a clock is set back.
                .with_timestamp_ms((now / 1000).max(metadata.last_updated_ms()))
                .with_manifest_list(list)
                .with_summary(summary(parent, &change.added, &removed))
                .with_schema_id(metadata.current_schema_id());
            snapshot = Some(next.build());
        }

        let head = snapshot
            .as_ref()
            .or(metadata.current_snapshot().map(Arc::as_ref))
            .context("a table starts with some rows")?;
        let seal = Seal { snapshot: head.snapshot_id(), sequence_number: head.sequence_number(), columns };
        let is_used = |id: i32| {
            let mut kept =
                metadata.snapshots().filter(|snapshot| !expiry.snapshots.contains(&snapshot.snapshot_id()));
            id == metadata.current_schema_id() || kept.any(|snapshot| snapshot.schema_id() == Some(id))
        };
        let unused_schemas: Vec<i32> =
            metadata.schemas_iter().map(|schema| schema.schema_id()).filter(|id| !is_used(*id)).collect();
        let previous = base.as_ref().map(|base| base.pointer.clone());
        let version = previous.as_deref().and_then(version_of).map_or(0, |version| version + 1);
        let mut builder =
            metadata.into_builder(previous).set_properties(stamp::to_properties(&change.stamp, &seal))?;
        if let Some(snapshot) = snapshot {
            builder = builder.set_branch_snapshot(snapshot, MAIN_BRANCH)?;
        }
        let built = builder.remove_snapshots(&expiry.snapshots).remove_schemas(&unused_schemas)?.build()?;
        metadata = built.metadata;

        let path = folder.join(format!("{version:05}-{attempt}.metadata.json"));
        staging.put(&path, serde_json::to_vec(&metadata)?.into()).await?;
        let garbage = expiry
            .files
            .into_iter()
            .chain(built.expired_metadata_logs.into_iter().map(|log| log.metadata_file));
        Ok(Proposal {
            table: Table::new(TableName::of(def), self.storage.location(&path), metadata)?,
            garbage: garbage.collect(),
        })
    }

    /// Made from JSON, because the library's builder would number the fields afresh.
    fn first_metadata(&self, def: &TableDef) -> Result<TableMetadata> {
        let time_id = def.schema.time_path().last().context("a table has an event time")?.1.id;
        Ok(serde_json::from_value(json!({
            "format-version": 2,
            "table-uuid": self.env.new_id(),
            "location": self.storage.location(&table_folder(def)),
            "last-sequence-number": 0,
            "last-updated-ms": self.env.now() / 1000,
            "last-column-id": def.schema.last_id,
            "schemas": [schema::to_iceberg(&def.schema)?],
            "current-schema-id": 0,
            "partition-specs": [{ "spec-id": 0, "fields": [{ "source-id": time_id, "field-id": 1000, "name": HOUR, "transform": "hour" }] }],
            "default-spec-id": 0,
            "last-partition-id": 1000,
            "sort-orders": [{ "order-id": 0, "fields": [] }],
            "default-sort-order-id": 0,
            "properties": {
                "write.parquet.compression-codec": "zstd",
                "write.metadata.previous-versions-max": "10",
                "write.metadata.delete-after-commit.enabled": "true",
                // Spark's vectorised Iceberg reader long refused delta-encoded columns.
                "read.parquet.vectorization.enabled": "false",
            },
        }))?)
    }
}

fn version_of(pointer: &str) -> Option<u64> {
    pointer.rsplit('/').next()?.split('-').next()?.parse().ok()
}

fn summary(parent: Option<&Snapshot>, added: &[DataFile], removed: &[DataFile]) -> Summary {
    let sums = |files: &[DataFile]| {
        [
            files.iter().map(DataFile::record_count).sum(),
            files.len() as u64,
            files.iter().map(DataFile::file_size_in_bytes).sum(),
        ]
    };
    let before = Totals::of(parent);
    let (plus, minus, before) = (sums(added), sums(removed), [before.rows, before.files, before.bytes]);
    let totals = std::array::from_fn(|index| (before[index] + plus[index]).saturating_sub(minus[index]));
    let counts = [
        (["added-records", "added-data-files", "added-files-size"], plus),
        (["deleted-records", "deleted-data-files", "removed-files-size"], minus),
        (Totals::KEYS, totals),
        (DELETE_TOTALS, DELETE_TOTALS.map(|key| Totals::count(parent, key))),
    ];
    let counts = counts.into_iter().flat_map(|(keys, values)| keys.into_iter().zip(values));
    let additional_properties: HashMap<_, _> =
        counts.map(|(key, count): (&str, u64)| (key.to_owned(), count.to_string())).collect();
    let operation = match (removed.is_empty(), plus[0] == minus[0]) {
        (true, _) => Operation::Append,
        (false, true) => Operation::Replace,
        (false, false) => Operation::Overwrite,
    };
    Summary { operation, additional_properties }
}
