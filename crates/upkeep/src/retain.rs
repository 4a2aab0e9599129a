//! Retention, and the expiry of snapshots, which is what frees the room.

use anyhow::Result;
use freshet_lake::{Change, Rebase, Superseded};
use freshet_model::time::{Hour, Micros, SECOND, first_open_hour, format_hour, micros, start_of};
use freshet_publish::marker_path;

use crate::edit::totals;
use crate::{Mode, Step, Upkeep, Visit};

const RETRY: Micros = 10 * SECOND;

impl Upkeep {
    /// Drops the hours that have expired, unless their day's file has not. Returns the first that has not expired.
    pub(crate) async fn retain(&self, visit: &mut Visit) -> Result<Hour> {
        let (ledger, lake) = (&self.site.ledger, &self.site.lake);
        let policy = self.site.policy(&ledger.table(visit.table).await?.def).await?;
        let Some(retention) = policy.retention.filter(|_| !policy.is_held()) else { return Ok(Hour::MIN) };
        let Some((def, table)) = self.site.current(visit.table).await? else { return Ok(Hour::MIN) };
        let (kept_from, place) =
            (first_open_hour(ledger.now().saturating_sub(micros(retention))), table.stamp.place);
        let files = table
            .files(&lake.storage)
            .await?
            .into_iter()
            .filter_map(|file| Some((file.period?.hours(), file)));
        let (expired, kept): (Vec<_>, Vec<_>) = files.partition(|(hours, _)| *hours.end() < kept_from);
        if let Some(end) = kept.iter().map(|(hours, _)| *hours.end()).min() {
            visit.again_at(start_of(end + 1).saturating_add(micros(retention)));
        }
        let first = kept.iter().map(|(hours, _)| *hours.start()).fold(kept_from, Hour::min);
        // An hour goes whole, with its marker and its ids.
        let removed: Vec<_> =
            expired.into_iter().filter(|(hours, _)| *hours.end() < first).map(|(_, file)| file).collect();
        let why = format!("they are older than the retention of {}", humantime::format_duration(retention));
        let step = Step {
            table: def.name.clone(),
            action: "expire",
            partition: format!("before {}", format_hour(kept_from)),
            why,
            ..totals(&removed)
        };
        if visit.mode != Mode::DryRun {
            if !removed.is_empty() {
                lake.commit(Change { removed, ..lake.change(&def, Some(table), Rebase::Any) }).await?;
            }
            let runs = ledger.id_runs(def.id, place, Hour::MIN..=first - 1).await?.ok_or(Superseded)?;
            if !runs.is_empty() {
                self.site.swap_runs(&runs, &[]).await?;
            }
            let hours = ledger.hours(def.id, Hour::MIN..first).await?;
            if !hours.is_empty() {
                lake.storage.delete(hours.iter().map(|row| marker_path(&def, row.hour)).collect()).await?;
                ledger.forget_hours(def.id, first).await?;
            }
        }
        visit.steps.extend((step.files > 0).then_some(step));
        Ok(kept_from)
    }

    pub(crate) async fn expire_snapshots(&self, visit: &mut Visit) -> Result<()> {
        let (lake, now) = (&self.site.lake, self.site.ledger.now());
        let Some((def, mut table)) =
            self.site.current(visit.table).await?.filter(|_| visit.mode != Mode::DryRun)
        else {
            return Ok(());
        };
        if lake.expire(&def, table.clone()).await? > 0 {
            table = self.site.current(visit.table).await?.map_or(table, |(_, table)| table);
        }
        // One that is overdue is kept by a running query or a tag.
        lake.next_expiry(&table)
            .into_iter()
            .for_each(|due| visit.again_at(if due > now { due } else { now + (now - due).max(RETRY) }));
        Ok(())
    }
}
