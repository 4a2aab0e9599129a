//! Makes an hour's ids again from the published rows.

use std::sync::Arc;

use anyhow::Result;
use freshet_decode::{id_of, rebuild_event};
use freshet_lake::Table;
use freshet_lake::data::{hour_of_file, read_file};
use freshet_ledger::Published;
use freshet_model::compute::compute;
use freshet_model::segment::{IdRun, NO_ID, RowKey};
use freshet_model::table::TableDef;
use freshet_model::time::Hour;
use futures::TryStreamExt;

use super::UNKNOWN_CONTENT;
use super::format::{Damaged, RunReader};
use crate::Site;

impl Site {
    /// Replaces the hour's damaged runs. The original bytes are not known any more, so from now on a
    /// resend of an id that only those runs held is a conflict, and still no second row.
    pub(super) async fn rebuild_hour(&self, def: &Arc<TableDef>, table: &Table, hour: Hour) -> Result<()> {
        let (storage, place) = (&self.lake.storage, table.stamp.place);
        let mut damaged = Vec::new();
        // A run that another process has merged meanwhile is no longer listed, and needs no mending.
        for run in self.ledger.id_runs(def.id, place, hour..=hour).await?.unwrap_or_default() {
            match verify(RunReader { storage, run }).await {
                Err(error) if error.is::<Damaged>() => damaged.push(run),
                result => result?,
            }
        }
        if damaged.is_empty() {
            return Ok(());
        }

        let (staging, mut runs, mut entries) = (storage.staging(), Vec::<IdRun>::new(), Vec::new());
        let mut write = async |mut entries: Vec<RowKey>| {
            entries.sort_unstable_by_key(|entry| entry.id);
            entries.dedup();
            runs.extend(self.write_runs(&staging, def.id, place, entries).await?);
            anyhow::Ok(())
        };
        for file in table.files(storage).await? {
            if hour_of_file(&file) != Some(hour) {
                continue;
            }
            let mut batches = Box::pin(read_file(storage, &file, def.schema.to_arrow()).await?);
            while let Some(batch) = batches.try_next().await? {
                let def = def.clone();
                // The id may be in its column or in `_rescued`; the whole event has it either way.
                let ids = move || {
                    (0..batch.num_rows())
                        .map(|row| {
                            id_of(rebuild_event(&def.schema, &batch, row).as_bytes(), &def.keys.id_field)
                        })
                        .collect::<Vec<_>>()
                };
                entries.extend(compute(ids).await.into_iter().filter(|id| *id != NO_ID).map(|id| RowKey {
                    id,
                    content: UNKNOWN_CONTENT,
                    hour,
                    record: 0,
                }));
                if entries.len() >= self.budget.publish_rows {
                    write(std::mem::take(&mut entries)).await?;
                }
            }
        }
        write(entries).await?;
        storage.make_durable([&staging]).await?;
        // A publisher at an earlier place would pass over the new runs, and must be made to start again.
        self.ledger
            .mark_published(&[Published {
                table: def.id,
                place,
                bytes: table.totals().bytes,
                announce: false,
            }])
            .await?;
        self.swap_runs(&damaged, &runs).await
    }
}

async fn verify(reader: RunReader<'_>) -> Result<()> {
    reader.first_prefixes().await?;
    for start in (0..reader.block_count()).step_by(64) {
        reader.entries(start..reader.block_count().min(start + 64)).await?;
    }
    Ok(())
}
