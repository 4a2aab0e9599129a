//! Iceberg metadata holds absolute paths, so a moved or copied table would still name the original's
//! files. Relocating rewrites the metadata; the data files stay as they are.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use freshet_model::table::TableDef;
use iceberg::spec::{DataFile, DataFileBuilder};

use crate::{Change, Lake, Table, TableName, table_folder};

impl Lake {
    /// Makes the table's metadata name the current root. Its earlier snapshots are given up.
    pub async fn relocate(&self, def: &Arc<TableDef>) -> Result<()> {
        let (name, folder) = (TableName::of(def), table_folder(def));
        let pointer = self.catalog.pointers(std::slice::from_ref(&name)).await?.remove(&name);
        let Some(pointer) = pointer.filter(|pointer| !pointer.starts_with(&self.storage.location(&folder)))
        else {
            return Ok(());
        };
        let (former_root, _) = pointer
            .rsplit_once(&format!("/{folder}/"))
            .with_context(|| format!("{pointer} is not in the table's folder"))?;
        let former = self.storage.known_as(former_root);
        let table = Table::read(&former, name, pointer).await?;
        table.schema()?;
        ensure!(table.lost_snapshot().is_none(), "table {} was rolled back by another engine", table.name);
        let move_file =
            |file: &DataFile| with_path(file, self.storage.location(&former.path_of(file.file_path())?));
        let added = table.files(&former).await?.iter().map(move_file).collect::<Result<_>>()?;

        let snapshots: Vec<_> = table.metadata.snapshots().map(|snapshot| snapshot.snapshot_id()).collect();
        let emptied = (*table.metadata)
            .clone()
            .into_builder(None)
            .remove_ref(iceberg::spec::MAIN_BRANCH)
            .remove_snapshots(&snapshots);
        let metadata = Arc::new(emptied.set_location(self.storage.location(&folder)).build()?.metadata);
        let old_files = self.storage.list(&folder.join("metadata")).await?;
        let (stamp, staging) = (table.stamp, self.storage.staging());
        self.commit(Change {
            def: def.clone(),
            base: Some(Table { metadata, ..table }),
            added,
            removed: Default::default(),
            stamp,
            staging,
        })
        .await?;
        self.storage.delete(old_files).await
    }
}

fn with_path(file: &DataFile, location: String) -> Result<DataFile> {
    Ok(DataFileBuilder::default()
        .file_path(location)
        .content(file.content_type())
        .file_format(file.file_format())
        .partition(file.partition().clone())
        .record_count(file.record_count())
        .file_size_in_bytes(file.file_size_in_bytes())
        .column_sizes(file.column_sizes().clone())
        .value_counts(file.value_counts().clone())
        .null_value_counts(file.null_value_counts().clone())
        .nan_value_counts(file.nan_value_counts().clone())
        .lower_bounds(file.lower_bounds().clone())
        .upper_bounds(file.upper_bounds().clone())
        .split_offsets(file.split_offsets().map(<[i64]>::to_vec))
        .build()?)
}
