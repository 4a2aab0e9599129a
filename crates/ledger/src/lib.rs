//! The one place where anything is decided.
//!
//! For each source shard the ledger holds the ranges of positions already stored, and refuses an
//! overlap. That rule alone stores each record once, however many workers try.

mod checkpoints;
mod database;
mod id_runs;
mod segments;
mod tables;

use std::path::Path;

use anyhow::{Result, ensure};
use freshet_model::dead_letter;
use freshet_model::env::{SharedEnv, Step};
use uuid::Uuid;

pub use checkpoints::{Checkpoint, Refused};
pub use database::{Database, ROWS_PER_STATEMENT};
pub use id_runs::{Dropped, Verdicts};
pub use segments::SegmentRow;
pub use tables::{Published, TableRow};

const FORMAT_VERSION: i64 = 1;

#[derive(Clone)]
pub struct Ledger {
    db: Database,
    id: Uuid,
}

impl Ledger {
    /// Opens the ledger, and makes it for the data at `root` if there is none.
    pub async fn open(file: &Path, root: &str, env: SharedEnv) -> Result<Self> {
        let db = Database::open(file, Step::LedgerCommit, env.clone()).await?;
        if !db.has_table("ledger").await? {
            let mut tx = db.begin().await?;
            sqlx::Executor::execute(&mut *tx, include_str!("schema.sql")).await?;
            sqlx::query("insert into ledger values (1, $1, $2, $3, 0, 0, 0) on conflict do nothing")
                .bind(FORMAT_VERSION)
                .bind(env.new_id().to_string())
                .bind(root)
                .execute(&mut *tx)
                .await?;
            tables::upsert(&mut tx, &[dead_letter::table().into()], 0).await?;
            db.commit(tx).await?;
        }
        let (format, id): (i64, String) =
            sqlx::query_as("select format, id from ledger").fetch_one(db.reader()).await?;
        ensure!(
            format == FORMAT_VERSION,
            "{} has format {format}, which a later version of Freshet wrote",
            file.display()
        );
        Ok(Self { db, id: id.parse()? })
    }

    pub fn id(&self) -> Uuid {
        self.id
    }

    pub fn database(&self) -> &Database {
        &self.db
    }

    /// The URL that the tables' metadata was written under.
    pub async fn root(&self) -> Result<String> {
        Ok(sqlx::query_scalar("select root from ledger").fetch_one(self.db.reader()).await?)
    }

    pub async fn set_root(&self, root: &str) -> Result<()> {
        let mut tx = self.db.begin().await?;
        sqlx::query("update ledger set root = $1").bind(root).execute(&mut *tx).await?;
        self.db.commit(tx).await
    }
}
