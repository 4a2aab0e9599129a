//! Writes the next version of a table's metadata, without making it current.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use freshet_model::env::made_at;
use freshet_model::names::HOUR;
use freshet_model::schema::{FieldId, Schema};
use freshet_model::table::TableDef;
use freshet_storage::{Path, Staging};
use iceberg::spec::{
    MAIN_BRANCH, NullOrder, Operation, Snapshot, SortDirection, SortField, SortOrder, Summary, TableMetadata,
    TableMetadataBuilder, Transform,
};
use serde_json::json;

use crate::commit::{Change, Expire, Superseded};
use crate::data::{File, Period, id_in};
use crate::deletes::is_of_deletes;
use crate::expire::Expiry;
use crate::manifests::SnapshotWriter;
use crate::stamp::{self, Seal};
use crate::table::{Table, Totals};
use crate::{Lake, TableName, definition, schema, specs, table_folder};

/// Only other engines write delete files; their counts are carried on.
const DELETE_TOTALS: [&str; 3] = ["total-delete-files", "total-position-deletes", "total-equality-deletes"];

pub struct Proposal {
    pub table: Table,
    /// Files that nothing refers to once this version is current.
    pub garbage: Vec<Path>,
}

impl Lake {
    pub(crate) async fn propose(&self, change: &Change, staging: &Staging) -> Result<Proposal> {
        let (Change { def, base, .. }, now, attempt) = (change, self.env.now(), self.env.new_id());
        let folder = table_folder(def).join("metadata");
        let starts = change.added.iter().map(|file| id_in(file.file_path()).map(made_at));
        let removal = (!change.removed.is_empty()).then_some(Some(change.begun_at));
        ensure!(starts.chain(removal).all(|start| start >= change.stamp.horizon), Superseded);
        if let Some(base) = base.as_ref().filter(|base| base.has_foreign_commit()) {
            // This version seals that commit, which could not be told from Freshet's own afterwards.
            self.ledger.note_foreign_commit(def.id, base.foreign_hours(&self.storage).await?).await?;
        }
        let mut metadata = match base {
            None => self.first_metadata(def)?,
            Some(base) => TableMetadata::clone(&base.metadata),
        };
        // Iceberg refuses a snapshot from before the last change, as after a clock is set back.
        let updated_ms = (now / 1000).max(metadata.last_updated_ms());
        if base.as_ref().is_some_and(|base| base.stamp.schema_version != change.stamp.schema_version) {
            metadata = with_schema(metadata, &def.schema)?;
        }
        if change.added.iter().any(|file| matches!(file.period, Some(Period::Day(_)))) {
            metadata = specs::with_days(metadata)?;
        }
        let mut added = change.added.clone();
        // A column of the order may have been restitched meanwhile.
        if !added.is_empty()
            && !change.sorted_by.is_empty()
            && change.sorted_by.iter().all(|field| metadata.current_schema().field_by_id(*field).is_some())
        {
            metadata = with_order(metadata, &change.sorted_by)?;
            let order = metadata.default_sort_order_id() as i32;
            added = added
                .iter()
                .map(|file| file.edited(|file| file.sort_order_id(order)))
                .collect::<Result<_>>()?;
        }
        let columns = schema::fingerprint(metadata.current_schema());
        let expiry = match (base, change.expire) {
            (None, _) => Expiry::default(),
            (Some(base), Expire::Routine) => self.plan_expiry(base).await?,
            (Some(_), Expire::Everything) => Expiry {
                snapshots: metadata.snapshots().map(|snapshot| snapshot.snapshot_id()).collect(),
                files: Vec::new(),
            },
        };

        let mut snapshot = None;
        // A table that is being relocated has no snapshot, and may have no files.
        let needs_one = change.expire == Expire::Everything
            || (base.is_some() && metadata.current_snapshot().is_none())
            || self.catalog.writes_metadata();
        if !added.is_empty() || !change.removed.is_empty() || needs_one {
            let snapshot_id = self.env.random() as i64 & i64::MAX;
            let writer = SnapshotWriter {
                storage: &self.storage,
                staging,
                metadata: &metadata,
                folder: &folder,
                attempt,
                snapshot_id,
            };
            let mut manifests = match base {
                Some(base) => base.manifests(&self.storage).await?,
                None => Vec::new(),
            };
            let mut has_deletes = manifests.iter().any(is_of_deletes);
            if let Some(base) =
                base.as_ref().filter(|_| has_deletes && change.removed.len() + change.relied_on.len() > 0)
            {
                has_deletes = base.check_deletes(&self.storage, change).await?;
                manifests.retain(|manifest| has_deletes || !is_of_deletes(manifest));
            }
            let list = writer.write(manifests, change, &added).await?;
            let parent = metadata.current_snapshot().map(Arc::as_ref);
            let next = Snapshot::builder()
                .with_snapshot_id(snapshot_id)
                .with_parent_snapshot_id(metadata.current_snapshot_id())
                .with_sequence_number(metadata.next_sequence_number())
                .with_timestamp_ms(updated_ms)
                .with_manifest_list(list)
                .with_summary(summary(parent, &added, &change.removed, has_deletes))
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
        let mut properties = stamp::to_properties(&change.stamp, &seal);
        if def.version == change.stamp.schema_version {
            properties.insert(definition::PROPERTY.to_owned(), definition::to_json(def)?);
        }
        if let Some(paths) = &change.rescued_paths {
            properties.insert(definition::RESCUED_PROPERTY.to_owned(), serde_json::to_string(paths)?);
        }
        let mut builder = builder_at(metadata, previous, updated_ms)?.set_properties(properties)?;
        if let Some(snapshot) = snapshot {
            builder = builder.set_branch_snapshot(snapshot, MAIN_BRANCH)?;
        }
        let built = builder.remove_snapshots(&expiry.snapshots).remove_schemas(&unused_schemas)?.build()?;
        metadata = built.metadata;

        let path = folder.join(format!("{version:05}-{attempt}.metadata.json"));
        let mut garbage = expiry.files;
        if !self.catalog.writes_metadata() {
            staging.put(&path, serde_json::to_vec(&metadata)?.into()).await?;
            let logs = built.expired_metadata_logs.iter();
            garbage.extend(logs.filter_map(|log| self.storage.path_of(&log.metadata_file).ok()));
        }
        Ok(Proposal {
            table: Table::new(TableName::of(def), self.storage.location(&path), metadata)?,
            garbage,
        })
    }

    /// Made from JSON, because the library's builder would number the fields afresh.
    fn first_metadata(&self, def: &TableDef) -> Result<TableMetadata> {
        let time_id = def.schema.time_id().context("a table has an event time")?;
        let mut schemas = vec![schema::to_iceberg(&def.schema)?];
        let hourly = json!([{ "source-id": time_id, "field-id": 1000, "name": HOUR, "transform": "hour" }]);
        let mut specs = vec![json!({ "spec-id": 0, "fields": hourly })];
        // Such a catalog has numbered those of a blank table first.
        if self.catalog.writes_metadata() {
            schemas = vec![schemas.remove(0).into_builder().with_schema_id(1).build()?];
            specs = vec![json!({ "spec-id": 0, "fields": [] }), json!({ "spec-id": 1, "fields": hourly })];
        }
        Ok(serde_json::from_value(json!({
            "format-version": 2,
            "table-uuid": self.env.new_id(),
            "location": self.storage.location(&table_folder(def)),
            "last-sequence-number": 0,
            "last-updated-ms": self.env.now() / 1000,
            "last-column-id": def.schema.last_id,
            "current-schema-id": schemas[0].schema_id(),
            "schemas": schemas,
            "default-spec-id": specs.len() - 1,
            "partition-specs": specs,
            "last-partition-id": 1000,
            "sort-orders": [{ "order-id": 0, "fields": [] }],
            "default-sort-order-id": 0,
            "properties": {
                "write.parquet.compression-codec": "zstd",
                "write.metadata.previous-versions-max": "10",
                "write.metadata.delete-after-commit.enabled": "true",
                // Otherwise any publish during another engine's DELETE would make that fail.
                "write.delete.isolation-level": "snapshot",
                // Spark's vectorised Iceberg reader long refused delta-encoded columns.
                "read.parquet.vectorization.enabled": "false",
            },
        }))?)
    }
}

fn with_schema(metadata: TableMetadata, schema: &Schema) -> Result<TableMetadata> {
    let schema = schema::to_iceberg(schema)?;
    // A restitched column has a new id.
    let keeps_order = metadata
        .default_sort_order()
        .fields
        .iter()
        .all(|field| schema.field_by_id(field.source_id).is_some());
    let order = if keeps_order { metadata.default_sort_order_id() } else { 0 };
    Ok(builder(metadata)?.set_default_sort_order(order)?.add_current_schema(schema)?.build()?.metadata)
}

fn with_order(metadata: TableMetadata, sorted_by: &[FieldId]) -> Result<TableMetadata> {
    let field = |&source_id| SortField {
        source_id,
        transform: Transform::Identity,
        direction: SortDirection::Ascending,
        null_order: NullOrder::First,
    };
    let order = SortOrder { order_id: 1, fields: sorted_by.iter().map(field).collect() };
    if metadata.default_sort_order().fields == order.fields {
        return Ok(metadata);
    }
    Ok(builder(metadata)?
        .add_sort_order(order)?
        .set_default_sort_order(TableMetadataBuilder::LAST_ADDED.into())?
        .build()?
        .metadata)
}

/// The library's builder reads the system's clock unless it is given a snapshot, and fails if that clock
/// is behind the table's. So it is given one, which is taken away at once.
fn builder_at(
    metadata: TableMetadata,
    previous: Option<String>,
    millis: i64,
) -> Result<TableMetadataBuilder> {
    let stand_in = Snapshot::builder()
        .with_snapshot_id(i64::MIN)
        .with_sequence_number(metadata.last_sequence_number())
        .with_timestamp_ms(millis)
        .with_manifest_list("")
        .with_summary(summary(None, &[], &[], false));
    Ok(metadata.into_builder(previous).add_snapshot(stand_in.build())?.remove_snapshots(&[i64::MIN]))
}

/// For a step on the way to the next version.
pub(crate) fn builder(metadata: TableMetadata) -> Result<TableMetadataBuilder> {
    let millis = metadata.last_updated_ms();
    builder_at(metadata, None, millis)
}

pub(crate) fn version_of(pointer: &str) -> Option<u64> {
    // Some catalogs write `v7.metadata.json`.
    pointer.rsplit('/').next()?.split(['-', '.']).next()?.trim_start_matches('v').parse().ok()
}

fn summary(parent: Option<&Snapshot>, added: &[File], removed: &[File], has_deletes: bool) -> Summary {
    let sums = |files: &[File]| {
        [
            files.iter().map(|file| file.record_count()).sum(),
            files.len() as u64,
            files.iter().map(|file| file.file_size_in_bytes()).sum(),
        ]
    };
    let before = Totals::of(parent);
    let (plus, minus, before) = (sums(added), sums(removed), [before.rows, before.files, before.bytes]);
    let totals = std::array::from_fn(|index| (before[index] + plus[index]).saturating_sub(minus[index]));
    let counts = [
        (["added-records", "added-data-files", "added-files-size"], plus),
        (["deleted-records", "deleted-data-files", "removed-files-size"], minus),
        (Totals::KEYS, totals),
        (DELETE_TOTALS, DELETE_TOTALS.map(|key| Totals::count(parent.filter(|_| has_deletes), key))),
    ];
    let counts = counts.into_iter().flat_map(|(keys, values)| keys.into_iter().zip(values));
    let additional_properties: HashMap<_, _> =
        counts.map(|(key, count): (&str, u64)| (key.to_owned(), count.to_string())).collect();
    let operation = match (added, removed) {
        (_, []) => Operation::Append,
        ([], [_, ..]) => Operation::Delete,
        _ if plus[0] == minus[0] => Operation::Replace,
        _ => Operation::Overwrite,
    };
    Summary { operation, additional_properties }
}
