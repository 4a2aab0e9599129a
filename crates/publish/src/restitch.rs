//! Gives columns their new types in every file, and swaps files and schema in one commit.
//!
//! Files can be rewritten ahead, while the table goes on publishing under its former schema. What was
//! added or replaced meanwhile is then all that is left to do.

use std::collections::HashSet;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use arrow::array::{AsArray, RecordBatch};
use freshet_decode::{Mender, RescuedCounts};
use freshet_lake::rewrite::{Arrangement, Conversion, Input, Rewrite, Workspace, decoded_bytes};
use freshet_lake::{File, Rebase, Superseded, Table};
use freshet_model::schema::{Field, FieldId};
use freshet_model::table::{TableDef, TableId};
use freshet_model::time::Micros;
use freshet_storage::Staging;
use futures::{StreamExt, stream};
use itertools::Itertools;
use parking_lot::Mutex;

use crate::Site;
use crate::slices::runs_up_to;

const ATTEMPTS: usize = 10;

/// The ids of published columns that have a new id, and so a new type, in the agreed schema.
fn retyped(published: &[Field], agreed: &[Field]) -> Vec<FieldId> {
    let pairs = published.iter().zip(agreed);
    pairs
        .flat_map(|(old, new)| {
            if old.id == new.id { retyped(old.kind.children(), new.kind.children()) } else { vec![old.id] }
        })
        .collect()
}

fn needs_rewriting(def: &TableDef, table: &Table) -> Result<bool> {
    Ok(table.stamp.schema_version < def.schema.restitched_in
        || !retyped(&table.schema()?.fields, &def.schema.fields).is_empty())
}

/// Rewritten files that are in no table yet.
#[derive(Default)]
pub struct Stitches(Vec<Stitch>);

struct Stitch {
    def: Arc<TableDef>,
    begun_at: Micros,
    inputs: Vec<File>,
    outputs: Vec<File>,
    rescued: RescuedCounts,
    staging: Staging,
}

impl Stitches {
    pub async fn discard(self) {
        for stitch in self.0 {
            stitch.staging.discard().await;
        }
    }
}

impl Site {
    /// A restitch must do again whichever of the table's files are replaced.
    pub async fn awaits_restitch(&self, table: &Table) -> Result<bool> {
        needs_rewriting(&self.ledger.table(table.stamp.table).await?.def, table)
    }

    /// Returns the table with no column whose type differs from that in `def`.
    pub(crate) async fn restitch(&self, def: &Arc<TableDef>, table: Table) -> Result<Table> {
        if !needs_rewriting(def, &table)? {
            return Ok(table);
        }
        let mut stitches = Stitches::default();
        let swapped = self.swap(def, table, &mut stitches, &self.workspace).await;
        stitches.discard().await;
        swapped
    }

    /// Gives the Iceberg table, if there is one, the agreed schema now.
    pub async fn settle_schema(
        &self,
        table: TableId,
        mut stitches: Stitches,
        workspace: &Workspace,
    ) -> Result<()> {
        let _pin = self.writer_pins.take(&self.lake).await;
        let mut attempts = 1..ATTEMPTS;
        let settled = loop {
            let attempt = async {
                match self
                    .current(table)
                    .await?
                    .filter(|(def, table)| table.stamp.schema_version < def.version)
                {
                    Some((def, table)) => self.swap(&def, table, &mut stitches, workspace).await.map(drop),
                    None => Ok(()),
                }
            };
            match attempt.await {
                Err(error) if error.is::<Superseded>() && attempts.next().is_some() => {}
                outcome => break outcome,
            }
        };
        stitches.discard().await;
        settled?;
        self.revise_with_edits(table).await.map(drop)
    }

    /// Leaves in `stitches` only what is certainly in no table.
    async fn swap(
        &self,
        def: &Arc<TableDef>,
        table: Table,
        stitches: &mut Stitches,
        workspace: &Workspace,
    ) -> Result<Table> {
        self.stitch(def, &table, stitches, workspace).await?;
        let is_recounted = table.stamp.schema_version < def.schema.restitched_in;
        let (mut change, mut rescued) =
            (self.lake.change(def, Some(table), Rebase::SameFiles), RescuedCounts::default());
        for stitch in &stitches.0 {
            change.added.extend_from_slice(&stitch.outputs);
            change.removed.extend_from_slice(&stitch.inputs);
            rescued.add(&stitch.rescued);
        }
        if is_recounted {
            (change.stamp.rescued_values, change.rescued_paths) = (rescued.total, Some(rescued.by_path));
        }
        change.sorted_by = Arrangement::new(def, &def.schema, &self.policy(def).await?).sort_by;
        change.stamp.schema_version = def.version;
        let kept = std::mem::take(stitches);
        let committed = self.commit_edit(change).await;
        if committed.as_ref().is_err_and(|error| error.is::<Superseded>()) {
            *stitches = kept;
        }
        committed
    }

    /// Rewrites for `def`, which need not be agreed yet, the files that `stitches` lacks. Returns their bytes.
    pub async fn stitch(
        &self,
        def: &Arc<TableDef>,
        table: &Table,
        stitches: &mut Stitches,
        workspace: &Workspace,
    ) -> Result<u64> {
        let (old_ids, mender) = (
            retyped(&table.schema()?.fields, &def.schema.fields),
            Mender::new(def, table.stamp.schema_version).map(Arc::new),
        );
        let mut files = if old_ids.is_empty() && mender.is_none() {
            Vec::new()
        } else {
            table.files(&self.lake.storage).await?
        };
        // Another engine may not have listed the columns of its files.
        files.retain(|file| {
            mender.is_some()
                || file.column_sizes().is_empty()
                || old_ids.iter().any(|id| file.column_sizes().contains_key(id))
        });
        let live: HashSet<_> = files.iter().map(|file| (file.file_path(), file.rows())).collect();
        let is_stale = |stitch: &mut Stitch| {
            !stitch.inputs.iter().all(|file| live.contains(&(file.file_path(), file.rows())))
                || !retyped(&stitch.def.schema.fields, &def.schema.fields).is_empty()
                || Some(stitch.begun_at) < table.stamp.horizon
        };
        Stitches(stitches.0.extract_if(.., is_stale).collect()).discard().await;
        let done: HashSet<_> = stitches
            .0
            .iter()
            .flat_map(|stitch| &stitch.inputs)
            .map(|file| file.file_path().to_owned())
            .collect();
        files.retain(|file| !done.contains(file.file_path()));
        files.sort_by_key(|file| file.period);

        let arrangement = Arrangement::new(def, &def.schema, &self.policy(def).await?);
        let periods = files.chunk_by(|a, b| a.period == b.period);
        let groups = periods.flat_map(|files| {
            runs_up_to(files, workspace.most_bytes() as usize, |file| {
                decoded_bytes(file, &def.schema) as usize
            })
        });
        let rewrites = groups
            .map(|files| self.stitch_files(def, table, files, &arrangement, mender.clone(), workspace))
            .collect_vec();
        let mut rewrites = stream::iter(rewrites).buffer_unordered(workspace.lanes);
        while let Some(stitch) = rewrites.next().await {
            stitches.0.push(stitch?);
        }
        Ok(files.iter().map(|file| file.file_size_in_bytes()).sum())
    }

    async fn stitch_files(
        &self,
        def: &Arc<TableDef>,
        table: &Table,
        files: &[File],
        arrangement: &Arrangement,
        mender: Option<Arc<Mender>>,
        workspace: &Workspace,
    ) -> Result<Stitch> {
        // Another process may have done it all meanwhile.
        let current = self.lake.load(&table.name).await?.context(Superseded)?;
        ensure!(needs_rewriting(def, &current)?, Superseded);
        let (begun_at, staging, rescued) = (
            self.lake.env.now(),
            self.lake.storage.staging(),
            Arc::new(Mutex::new(RescuedCounts::default())),
        );
        let counts = rescued.clone();
        let conversion = mender.map(|mender| Conversion {
            from: mender.from.clone(),
            convert: Arc::new(move |batch: &RecordBatch| {
                let (mended, mut own) = (mender.mend(batch)?, RescuedCounts::default());
                mended
                    .column(mended.num_columns() - 1)
                    .as_string::<i32>()
                    .iter()
                    .flatten()
                    .for_each(|json| own.count(json.as_bytes()));
                counts.lock().add(&own);
                Ok(mended)
            }),
        });
        let job = Rewrite {
            def: def.clone(),
            schema: def.schema.clone(),
            arrangement: arrangement.clone(),
            period: files[0]
                .period
                .with_context(|| format!("{} is not partitioned by hour or day", files[0].file_path()))?,
            inputs: files.iter().map(|file| Input { file: file.clone(), keep: None }).collect(),
            conversion,
        };
        let written = async {
            let outputs = self.lake.rewrite(job, workspace, &staging).await?;
            self.lake.storage.make_durable([&staging]).await.map(|()| outputs)
        };
        match written.await {
            Ok(outputs) => Ok(Stitch {
                def: def.clone(),
                begun_at,
                inputs: files.to_vec(),
                outputs,
                rescued: rescued.lock().clone(),
                staging,
            }),
            Err(error) => {
                staging.discard().await;
                Err(error)
            }
        }
    }
}
