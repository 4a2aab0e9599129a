//! Turns columns of longs into doubles in every file, and swaps files and schema in one commit.

use std::collections::HashSet;
use std::sync::Arc;

use anyhow::{Context, Result};
use arrow::array::RecordBatch;
use arrow::compute::concat_batches;
use freshet_lake::data::{DataWriter, Layout, RowGroup, hour_of_file, read_file};
use freshet_lake::{Change, DataFile, Stamp, Table};
use freshet_model::compute::{Task, compute};
use freshet_model::schema::{Field, FieldId};
use freshet_model::table::TableDef;
use freshet_storage::Staging;
use futures::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;

use crate::Site;

/// Small files of one hour are joined as they are rewritten, up to about this size.
const JOINED_BYTES: usize = 128 << 20;

/// The ids of published columns that have a new id, and so a new type, in the agreed schema.
fn retyped(published: &[Field], agreed: &[Field]) -> Vec<FieldId> {
    let pairs = published.iter().zip(agreed);
    pairs
        .flat_map(|(old, new)| {
            if old.id == new.id { retyped(old.kind.children(), new.kind.children()) } else { vec![old.id] }
        })
        .collect()
}

impl Site {
    /// Returns the table with no column whose type differs from that in `def`.
    pub(crate) async fn restitch(&self, def: &Arc<TableDef>, table: Table) -> Result<Table> {
        let old_ids = retyped(&table.schema()?.fields, &def.schema.fields);
        if old_ids.is_empty() {
            return Ok(table);
        }
        let mut files = table.files(&self.lake.storage).await?;
        // Another engine may not have listed the columns of its files.
        files.retain(|file| {
            file.column_sizes().is_empty() || old_ids.iter().any(|id| file.column_sizes().contains_key(id))
        });
        files.sort_by_key(hour_of_file);
        let removed: HashSet<_> = files.iter().map(|file| file.file_path().to_owned()).collect();

        let (layout, staging) = (Layout::new(&def.schema)?, self.lake.storage.staging());
        let hours = files.chunk_by(|a, b| hour_of_file(a) == hour_of_file(b));
        let jobs = hours
            .flat_map(|files| {
                crate::slices::runs_up_to(files, JOINED_BYTES, |file| file.file_size_in_bytes() as usize)
            })
            .map(<[_]>::to_vec)
            .collect_vec();
        let rewrites = stream::iter(jobs).map(|files| {
            Task::spawn(self.clone().rewrite(def.clone(), layout.clone(), staging.clone(), files))
        });
        let added = match rewrites.buffered(self.budget.lanes).try_concat().await {
            Ok(added) => added,
            Err(error) => {
                staging.discard().await;
                return Err(error);
            }
        };
        let stamp = Stamp { schema_version: def.version, ..table.stamp };
        self.lake.commit(Change { def: def.clone(), base: Some(table), added, removed, stamp, staging }).await
    }

    async fn rewrite(
        self,
        def: Arc<TableDef>,
        layout: Arc<Layout>,
        staging: Staging,
        files: Vec<DataFile>,
    ) -> Result<Vec<DataFile>> {
        let hour = hour_of_file(&files[0])
            .with_context(|| format!("{} is not partitioned by hour", files[0].file_path()))?;
        let _turn = self.encoders.acquire().await?;
        let mut writer = DataWriter::new(&self.lake, &def, layout.clone(), staging);
        let (mut held, mut held_bytes) = (Vec::new(), 0);
        let encode = |batches: Vec<RecordBatch>| {
            let layout = layout.clone();
            compute(move || RowGroup::of_batch(&layout, hour, &concat_batches(&layout.arrow, &batches)?))
        };
        for file in &files {
            let mut batches = Box::pin(read_file(&self.lake.storage, file, layout.arrow.clone()).await?);
            while let Some(batch) = batches.try_next().await? {
                if held_bytes >= self.budget.part_bytes {
                    writer.append(encode(std::mem::take(&mut held)).await?).await?;
                    held_bytes = 0;
                }
                held_bytes += batch.get_array_memory_size();
                held.push(batch);
            }
        }
        writer.append(encode(held).await?).await?;
        writer.finish().await
    }
}
