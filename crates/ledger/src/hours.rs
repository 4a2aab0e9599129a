//! Each table's hours: which have changed since they were marked, and what their markers say.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use anyhow::Result;
use freshet_model::segment::Place;
use freshet_model::table::TableId;
use freshet_model::time::{Day, Hour, Micros};
use itertools::Itertools;
use sqlx::any::AnyRow;
use sqlx::{FromRow, Row};

use crate::database::{list, with_values};
use crate::{Ledger, Transaction};

#[derive(Clone, Debug)]
pub struct HourRow {
    pub table_id: TableId,
    pub hour: Hour,
    pub duplicates: i64,
    /// The place of the last publish that touched it.
    pub changed: Place,
    /// The place that its marker on storage stands for, or 0 while it has none.
    pub marked: Place,
    /// How often it was rewritten, negated once its marker shows that. So no value comes back, and a
    /// marker that is confirmed twice cannot pass for one of a later rewrite.
    pub edits: i64,
    pub marker: Option<String>,
    /// The sequence number of the last commit by which another engine changed its rows, or 0.
    pub changed_by_other: i64,
}

impl FromRow<'_, AnyRow> for HourRow {
    fn from_row(row: &AnyRow) -> sqlx::Result<Self> {
        Ok(Self {
            table_id: row.try_get("table_id")?,
            hour: row.try_get("hour")?,
            duplicates: row.try_get("duplicates")?,
            changed: row.try_get("changed")?,
            marked: row.try_get("marked")?,
            edits: row.try_get("edits")?,
            marker: row.try_get("marker")?,
            changed_by_other: row.try_get("changed_by_other")?,
        })
    }
}

/// Hours of a table that may lack a row, and the first empty hour that is left for later.
pub struct NewHours {
    pub table: TableId,
    pub hours: Vec<Hour>,
    pub next_hour: Hour,
}

/// A day whose markers have changed since the hours were last written as a table.
#[derive(Clone, Copy, Debug)]
pub struct StaleDay {
    pub day: Day,
    changes: i64,
}

/// Notes a change to the markers of the days of the hours that meet `condition`.
pub(crate) async fn outdate_days(tx: &mut Transaction, condition: &str) -> Result<()> {
    let sql = format!(
        "insert into stale_days select distinct (hour - (hour % 24 + 24) % 24) / 24, 1 from hours where marked > 0 and {condition}
         on conflict (day) do update set changes = stale_days.changes + 1"
    );
    Ok(tx.run(&sql).await?)
}

/// Notes for each table and hour that a publish up to some place has touched it, with its duplicates.
pub(crate) async fn touch(db: &mut Transaction, hours: Vec<(TableId, Hour, u64, Place)>) -> Result<()> {
    let sql = "insert into hours (table_id, hour, duplicates, changed) VALUES on conflict (table_id, hour) do update
               set duplicates = hours.duplicates + excluded.duplicates, changed = greatest(hours.changed, excluded.changed)";
    with_values(db, sql, hours.iter().map(|row| format!("{row:?}")).collect()).await
}

impl Ledger {
    pub async fn first_served(&self) -> Result<Option<Micros>> {
        Ok(sqlx::query_scalar("select first_served from ledger").fetch_one(self.db.reader()).await?)
    }

    pub async fn hours(&self, table: TableId, hours: Range<Hour>) -> Result<Vec<HourRow>> {
        let query = sqlx::query_as(
            "select * from hours where table_id = $1 and hour >= $2 and hour < $3 order by hour",
        );
        Ok(query.bind(table).bind(hours.start).bind(hours.end).fetch_all(self.db.reader()).await?)
    }

    /// The first hours whose marker is out of date at `place`, or missing although they are before `first_open`.
    pub async fn hours_to_mark(
        &self,
        table: TableId,
        place: Place,
        first_open: Hour,
        limit: usize,
    ) -> Result<Vec<HourRow>> {
        let sql = "select * from hours /* indexed by hours_to_mark */ where table_id = $1 and (changed > marked or edits > 0)
                   and (marked < $2 or edits > 0)
                   and (hour < $3 or marker is not null) order by hour limit $4";
        let query = sqlx::query_as(sql).bind(table).bind(place).bind(first_open).bind(limit as i64);
        Ok(query.fetch_all(self.db.reader()).await?)
    }

    /// Tables with a complete hour that has changed since it was marked.
    pub async fn tables_to_revise(&self) -> Result<Vec<TableId>> {
        let sql = "select distinct table_id from hours where (changed > marked or edits > 0) and marker is not null";
        Ok(sqlx::query_scalar(sql).fetch_all(self.db.reader()).await?)
    }

    /// A table is absent until its hours have been listed once.
    pub async fn hour_cursors(&self, tables: &[TableId]) -> Result<HashMap<TableId, Hour>> {
        let sql =
            format!("select table_id, next_hour from hour_cursors where table_id in ({})", list(tables));
        Ok(sqlx::query_as(&sql).persistent(false).fetch_all(self.db.reader()).await?.into_iter().collect())
    }

    pub async fn add_hours(&self, all: &[NewHours]) -> Result<()> {
        let mut tx = self.db.begin().await?;
        touch(
            &mut tx,
            all.iter().flat_map(|new| new.hours.iter().map(|&hour| (new.table, hour, 0, 1))).collect(),
        )
        .await?;
        let sql = "insert into hour_cursors VALUES on conflict (table_id) do update set next_hour = greatest(hour_cursors.next_hour, excluded.next_hour)";
        with_values(
            &mut tx,
            sql,
            all.iter().map(|new| format!("({}, {})", new.table, new.next_hour)).collect(),
        )
        .await?;
        self.db.commit(tx).await
    }

    /// Takes over what a marker on storage says, and makes it due to be checked against the table.
    pub async fn adopt_marker(&self, table: TableId, hour: Hour, marker: &str) -> Result<()> {
        let sql =
            "insert into hours values ($1, $2, 0, 1, 1, 1, $3, 0) on conflict (table_id, hour) do update
                   set marker = $3, edits = abs(hours.edits) + 1, marked = greatest(hours.marked, hours.changed)";
        self.write(sqlx::query(sql).bind(table).bind(hour).bind(marker)).await
    }

    /// Settles what markers will say before they are written, so that a revision never stands for two
    /// sets of rows. Says for each whether the row was still as read.
    pub async fn propose_markers(&self, markers: &[(&HourRow, &str)]) -> Result<Vec<bool>> {
        let (mut tx, mut taken) = (self.db.begin().await?, Vec::new());
        let sql = "update hours set marker = $4 where table_id = $1 and hour = $2 and marker is not distinct from $3";
        for (row, marker) in markers {
            let update = sqlx::query(sql).bind(row.table_id).bind(row.hour).bind(&row.marker).bind(marker);
            taken.push(update.execute(&mut tx).await?.rows_affected() == 1);
        }
        self.db.commit(tx).await.map(|()| taken)
    }

    /// Records that markers are on storage. One that another process has replaced meanwhile may have
    /// overwritten the newer, which is then due again.
    pub async fn confirm_markers(&self, markers: &[(&HourRow, &str, Place)]) -> Result<()> {
        let mut tx = self.db.begin().await?;
        let sql = "update hours set marked = case marker when $3 then $4 else marked end,
                   edits = case marker when $3 then (case edits when $5 then -abs(edits) else edits end) else abs(edits) + 1 end
                   where table_id = $1 and hour = $2";
        for (row, marker, place) in markers {
            sqlx::query(sql)
                .bind(row.table_id)
                .bind(row.hour)
                .bind(marker)
                .bind(place)
                .bind(row.edits)
                .execute(&mut tx)
                .await?;
        }
        let tables = list(markers.iter().map(|(row, ..)| row.table_id).dedup());
        let hours = list(markers.iter().map(|(row, ..)| row.hour).unique());
        outdate_days(&mut tx, &format!("table_id in ({tables}) and hour in ({hours})")).await?;
        tx.run(&format!("delete from problems where table_id in ({tables})")).await?;
        self.db.commit(tx).await
    }

    /// Makes due the markers of the hours that another engine has touched, which may have been any. With
    /// each comes the sequence number of the last commit that changed its rows, or 0.
    pub async fn note_foreign_commit(
        &self,
        table: TableId,
        hours: Option<BTreeMap<Hour, i64>>,
    ) -> Result<()> {
        let mut tx = self.db.begin().await?;
        match hours {
            None => {
                tx.run(&format!("update hours set edits = abs(edits) + 1 where table_id = {table}")).await?
            }
            Some(hours) => {
                let sql = "insert into hours (table_id, hour, duplicates, changed, changed_by_other) VALUES on conflict (table_id, hour) do update
                           set edits = abs(hours.edits) + 1, changed_by_other = greatest(hours.changed_by_other, excluded.changed_by_other)";
                let rows = hours.iter().map(|(hour, number)| format!("({table}, {hour}, 0, 1, {number})"));
                with_values(&mut tx, sql, rows.collect()).await?;
            }
        }
        self.db.commit(tx).await
    }

    /// The latest first.
    pub async fn stale_days(&self, limit: usize) -> Result<Vec<StaleDay>> {
        let query = sqlx::query_as("select day, changes from stale_days order by day desc limit $1");
        let rows = query.bind(limit as i64).fetch_all(self.db.reader()).await?;
        Ok(rows.into_iter().map(|(day, changes)| StaleDay { day, changes }).collect())
    }

    pub async fn outdate_all_days(&self) -> Result<()> {
        let mut tx = self.db.begin().await?;
        outdate_days(&mut tx, "true").await?;
        self.db.commit(tx).await
    }

    /// A day that has changed again stays stale.
    pub async fn settle_days(&self, days: &[StaleDay]) -> Result<()> {
        let mut tx = self.db.begin().await?;
        let rows = days.iter().map(|StaleDay { day, changes }| format!("({day}, {changes})")).collect();
        with_values(&mut tx, "delete from stale_days where (day, changes) in (VALUES)", rows).await?;
        self.db.commit(tx).await
    }

    /// The marker of each complete hour of a day, by table name and hour.
    pub async fn markers_of(&self, day: Day) -> Result<Vec<(TableId, Hour, String)>> {
        let sql = "select id, hour, marker from tables cross join hours
                   where table_id = id and dropped = 0 and hour between 24 * $1 and 24 * $1 + 23 and marked > 0
                   and marker is not null order by name, hour";
        Ok(sqlx::query_as(sql).bind(day).fetch_all(self.db.reader()).await?)
    }
}
