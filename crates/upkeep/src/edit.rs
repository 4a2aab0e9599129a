//! Replaces some of a table's files, and has the markers of their hours revised.

use std::sync::Arc;

use anyhow::Result;
use freshet_lake::rewrite::{Arrangement, Input, Rewrite};
use freshet_lake::{Change, File, Period, Rebase, Table};
use freshet_model::table::TableDef;
use futures::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;

use crate::Upkeep;

impl Upkeep {
    /// A change that has each group of files rewritten as files of its period.
    pub(crate) async fn rewritten(
        &self,
        def: &Arc<TableDef>,
        table: &Table,
        groups: Vec<(Period, Vec<Input>)>,
    ) -> Result<Change> {
        let (lake, schema) = (&self.site.lake, table.schema()?);
        let (arrangement, mut change) = (
            Arrangement::new(def, &schema, &self.site.policy(def).await?),
            lake.change(def, Some(table.clone()), Rebase::Any),
        );
        change.removed =
            groups.iter().flat_map(|(_, inputs)| inputs).map(|input| input.file.clone()).collect();
        let job = |(period, inputs)| Rewrite {
            def: def.clone(),
            schema: schema.clone(),
            arrangement: arrangement.clone(),
            period,
            inputs,
            conversion: None,
        };
        let rewrites = groups
            .into_iter()
            .map(|group| lake.rewrite(job(group), &self.workspace, &change.staging))
            .collect_vec();
        match stream::iter(rewrites).buffer_unordered(self.workspace.lanes + 1).try_concat().await {
            Ok(added) => Ok(Change { added, sorted_by: arrangement.sort_by, ..change }),
            Err(error) => {
                change.staging.discard().await;
                Err(error)
            }
        }
    }

    pub(crate) async fn commit(&self, change: Change) -> Result<Table> {
        let (site, table) = (&self.site, change.def.id);
        // Late rows are marked first, so that the rewrite does not hide them.
        if let Err(error) = site.revise(table).await {
            change.staging.discard().await;
            return Err(error);
        }
        let committed = site.commit_edit(change).await?;
        site.revise(table).await.map(|()| committed)
    }
}

/// How many files, rows and bytes.
pub fn totals<'a>(files: impl IntoIterator<Item = &'a File>) -> crate::Step {
    files.into_iter().fold(crate::Step::default(), |sum, file| crate::Step {
        files: sum.files + 1,
        rows: sum.rows + file.rows(),
        bytes: sum.bytes + file.file_size_in_bytes(),
        ..sum
    })
}
