//! What the jobs that look after tables must remember.

use std::collections::HashMap;

use anyhow::Result;
use freshet_model::policy::Policies;
use freshet_model::segment::Place;
use freshet_model::table::TableId;
use freshet_model::time::{Day, Hour, Micros};
use uuid::Uuid;

use crate::database::with_values;
use crate::{Ledger, hours};

#[derive(Clone, Copy, Debug)]
pub struct DayPass {
    pub place: Place,
    pub begun_at: Micros,
    pub is_finished: bool,
}

impl Ledger {
    pub async fn policies(&self) -> Result<Policies> {
        let json: Option<String> =
            sqlx::query_scalar("select policies from ledger").fetch_one(self.db.reader()).await?;
        Ok(json.map(|json| serde_json::from_str(&json)).transpose()?.unwrap_or_default())
    }

    /// Stores these settings over the earlier ones.
    pub async fn store_policies(&self, own: &Policies) -> Result<()> {
        let stored = self.policies().await?;
        if serde_json::to_string(&stored)? == serde_json::to_string(&own.over(stored))? {
            return Ok(());
        }
        let mut tx = self.db.begin().await?;
        // Read again, now that no other process can place a hold.
        let json = serde_json::to_string(&own.over(self.policies().await?))?;
        sqlx::query("update ledger set policies = $1").bind(json).execute(&mut tx).await?;
        self.db.commit(tx).await
    }

    pub async fn begin_edit(
        &self,
        id: Uuid,
        table: TableId,
        hours: impl IntoIterator<Item = Hour>,
    ) -> Result<()> {
        let rows =
            hours.into_iter().map(|hour| format!("('{id}', {table}, {hour}, {})", self.now())).collect();
        let mut tx = self.db.begin().await?;
        with_values(&mut tx, "insert into edits VALUES", rows).await?;
        self.db.commit(tx).await
    }

    /// Makes the markers of the edited hours due, and forgets the edit. It must be unable to land from now on.
    pub async fn end_edit(&self, id: Uuid, table: TableId) -> Result<()> {
        let own = format!("id = '{id}'");
        self.recall(table, &own, &own).await
    }

    /// Makes due the markers of all edits that are noted, and forgets those from before the table's `horizon`.
    pub async fn recall_edits(&self, table: TableId, horizon: Micros) -> Result<()> {
        self.recall(table, "true", &format!("at < {horizon}")).await
    }

    async fn recall(&self, table: TableId, due: &str, forgotten: &str) -> Result<()> {
        let mut tx = self.db.begin().await?;
        tx.run(&format!(
            "update hours set edits = abs(edits) + 1 where table_id = {table}
             and hour in (select hour from edits where table_id = {table} and {due})"
        ))
        .await?;
        tx.run(&format!("delete from edits where table_id = {table} and {forgotten}")).await?;
        self.db.commit(tx).await
    }

    /// The hours of the edits that have not ended, after the time when each was noted, in order.
    pub async fn edits(&self, table: TableId) -> Result<Vec<(Micros, Hour)>> {
        let query = sqlx::query_as("select at, hour from edits where table_id = $1 order by at");
        Ok(query.bind(table).fetch_all(self.db.reader()).await?)
    }

    pub async fn day_passes(&self, table: TableId) -> Result<HashMap<Day, DayPass>> {
        let query = sqlx::query_as("select day, place, begun_at, is_finished from days where table_id = $1");
        let rows: Vec<(Day, Place, Micros, i64)> = query.bind(table).fetch_all(self.db.reader()).await?;
        Ok(rows
            .into_iter()
            .map(|(day, place, begun_at, is_finished)| {
                (day, DayPass { place, begun_at, is_finished: is_finished == 1 })
            })
            .collect())
    }

    /// Returns when the pass began: now, unless it takes up one that was cut short.
    pub async fn begin_day_pass(&self, table: TableId, day: Day) -> Result<Micros> {
        let sql = "insert into days values ($1, $2, 0, $3, 0) on conflict (table_id, day) do update
                   set begun_at = case days.is_finished when 0 then days.begun_at else $3 end, is_finished = 0 returning begun_at";
        let mut tx = self.db.begin().await?;
        let begun_at =
            sqlx::query_scalar(sql).bind(table).bind(day).bind(self.now()).fetch_one(&mut tx).await?;
        self.db.commit(tx).await.map(|()| begun_at)
    }

    pub async fn finish_day_pass(&self, table: TableId, day: Day, place: Place) -> Result<()> {
        let sql = "insert into days values ($1, $2, $3, $4, 1) on conflict (table_id, day) do update
                   set place = greatest(days.place, $3), is_finished = 1";
        self.write(sqlx::query(sql).bind(table).bind(day).bind(place).bind(self.now())).await
    }

    /// Forgets a table's hours before `hour`, whose rows have expired.
    pub async fn forget_hours(&self, table: TableId, hour: Hour) -> Result<()> {
        let mut tx = self.db.begin().await?;
        hours::outdate_days(&mut tx, &format!("table_id = {table} and hour < {hour}")).await?;
        for sql in [
            "delete from hours where table_id = $1 and hour < $2",
            "delete from days where table_id = $1 and 24 * (day + 1) <= $2",
        ] {
            sqlx::query(sql).bind(table).bind(hour).execute(&mut tx).await?;
        }
        self.db.commit(tx).await
    }
}
