//! Each job with a fault at each of its durable steps, and then run again.

use std::sync::Arc;

use freshet_upkeep::Depth;

use super::*;
use crate::crashes::{Fault, TestEnv, ingest, query, with_data};
use crate::serve::running::PROMPT;

const STATE: &str = "select sum(n) as total, count(*) as rows from t;
                     select count(*) as letters from system.dead_letters;
                     select rows, id_conflicts from system.tables";

/// A day to fold, an hour to compact, a day past the retention, and one id in two hours.
fn prepared() -> Sandbox {
    let sandbox = Sandbox::with_config(&format!("{NO_HISTORY}[tables.t]\nretention = \"100y\""));
    let ancient = event(9, json!({ "n": 1000, "occurred_at": "1901-01-01T00:00:00Z" }));
    let copy = event(1, json!({ "n": 100, "occurred_at": TEN + 7200 }));
    for part in [[at(0, 1), at(60, 2), at(1440, 4)], [ancient, copy, at(1440, 8)]] {
        sandbox.write("in", lines(part));
        ingest(&sandbox, "in", Arc::new(TestEnv::default())).unwrap();
    }
    sandbox
}

fn survives(
    fault: Fault,
    job: impl AsyncFn(&Data) -> anyhow::Result<()>,
    may_total: &[i64],
    expected: Value,
) {
    for step in 0.. {
        let (sandbox, env) = (prepared(), TestEnv::failing(fault, step));
        let outcome = with_data(&sandbox, env.clone(), &job);
        let total = query(&sandbox, STATE)[0]["total"].as_i64().unwrap();
        assert!(may_total.contains(&total), "{total} after step {step}");
        let finish = async |data: &Data| {
            job(data).await?;
            tend(data, Mode::Now).await?;
            let upkeep = data.upkeep();
            let mut findings = upkeep.check_ledger(false).await?;
            for def in upkeep.tables().await? {
                findings.extend(upkeep.check_table(&def, Depth::Rows, false).await);
            }
            Ok(findings)
        };
        // Late enough for orphans to go.
        let findings = with_data(&sandbox, TestEnv::hours_on(100), finish).unwrap();
        assert!(findings.is_empty(), "step {step}: {findings:?}");
        assert_eq!(
            (query(&sandbox, STATE), sandbox.data_files().len()),
            (expected.clone(), 2),
            "step {step}"
        );
        if !env.has_failed() {
            outcome.unwrap();
            return assert!(step > 15, "only {step} steps");
        }
    }
}

fn compaction_survives(fault: Fault) {
    let expected = json!([{ "total": 15, "rows": 4 }, { "letters": 1 }, { "rows": 4, "id_conflicts": 1 }]);
    survives(fault, async |data| tend(data, Mode::Now).await.map(drop), &[1115, 115, 15], expected);
}

#[test]
fn compaction_survives_a_crash_before_any_step() {
    compaction_survives(Fault::CrashBefore);
}

#[test]
fn compaction_survives_a_lost_reply_to_any_step() {
    compaction_survives(Fault::LostReply);
}

async fn erase(data: &Data, condition: &str) -> anyhow::Result<()> {
    let (upkeep, def) = (data.upkeep(), data.site.ledger.event_table("t").await?.unwrap().def);
    let targets = upkeep.find_targets(vec![def], condition).await?;
    upkeep.erase(targets, condition, "test", data.config.timing()).await.map(drop)
}

#[test]
fn erasure_survives_a_crash_after_any_step() {
    let expected = json!([{ "total": 11, "rows": 3 }, { "letters": 0 }, { "rows": 3, "id_conflicts": 0 }]);
    survives(Fault::CrashAfter, async |data| erase(data, "n in (4, 100)").await, &[1115, 1011], expected);
}

/// Events 0 to 99, in an hour that is complete.
pub fn marked() -> Sandbox {
    let (sandbox, clock) = (Sandbox::with_config(PROMPT), TestEnv::at(30));
    let server = sandbox.embed(&clock);
    server.send(numbered(0..100));
    clock.set(70);
    sandbox.wait_for("t", HOUR);
    sandbox
}

/// The hour's revision once event `n` has come.
fn revision_after(sandbox: &Sandbox, n: i64) -> i64 {
    sandbox.load(numbered(n..n + 1));
    sandbox.marker("t", HOUR)["revision"].as_i64().unwrap()
}

#[test]
fn a_resend_at_any_step_of_a_compaction_is_no_revision() {
    let sandbox = marked();
    for step in 0.. {
        let (before, env) =
            (revision_after(&sandbox, 100 + step), TestEnv::failing(Fault::CrashAfter, step as usize));
        drop(with_data(&sandbox, env.clone(), async |data| tend(data, Mode::Now).await));
        assert_eq!(revision_after(&sandbox, 0), before, "step {step}");
        if !env.has_failed() {
            return assert!(step > 5, "only {step} steps");
        }
    }
}

#[test]
fn a_late_row_that_takes_the_place_of_an_erased_one_is_a_revision() {
    let sandbox = marked();
    for step in 0.. {
        let (before, env) = (sandbox.marker("t", HOUR), TestEnv::failing(Fault::CrashAfter, step as usize));
        drop(with_data(&sandbox, env.clone(), async |data| erase(data, &format!("n = {step}")).await));
        let is_unmarked = sandbox.marker("t", HOUR) == before;
        assert!(revision_after(&sandbox, 100 + step) > before["revision"].as_i64().unwrap(), "step {step}");
        if is_unmarked && sandbox.marker("t", HOUR)["rows"] == before["rows"] {
            return;
        }
        assert!(env.has_failed(), "no step came between the erasure and its marker");
    }
}

#[test]
fn a_marker_counts_an_erasure_that_was_paused_for_an_hour_at_any_write() {
    let sandbox = Arc::new(marked());
    for write in 0.. {
        let other = sandbox.clone();
        let env = TestEnv::pausing(write, move || {
            let check = async |data: &Data| {
                let upkeep = data.upkeep();
                Ok(upkeep.check_table(upkeep.tables().await?.last().unwrap(), Depth::Sizes, true).await)
            };
            with_data(&other, TestEnv::hours_on(1), check).unwrap();
        });
        with_data(&sandbox, env.clone(), async |data| erase(data, &format!("n = {write}")).await).unwrap();
        assert_eq!(sandbox.marker("t", HOUR)["rows"], 99 - write, "write {write}");
        if !env.has_paused() {
            return assert!(write > 3, "only {write} writes");
        }
    }
}

#[test]
fn a_publish_that_the_ledger_never_heard_of_is_not_repeated_once_its_snapshot_has_expired() {
    for step in 0.. {
        let (sandbox, env) = (Sandbox::with_config(NO_HISTORY), TestEnv::failing(Fault::CrashAfter, step));
        sandbox.write("first", without_ids(0..2));
        sandbox.write("second", without_ids(2..4));
        ingest(&sandbox, "first", Arc::new(TestEnv::default())).unwrap();
        drop(ingest(&sandbox, "second", env.clone()));
        with_data(&sandbox, TestEnv::hours_on(1), async |data| tend(data, Mode::Now).await).unwrap();
        assert_eq!(sandbox.metadata()["snapshots"].as_array().unwrap().len(), 1, "step {step}");
        ingest(&sandbox, "second", TestEnv::hours_on(2)).unwrap();
        assert_eq!(
            query(&sandbox, "select count(n) as rows, sum(n) as total from t"),
            json!([{ "rows": 4, "total": 6 }]),
            "step {step}"
        );
        if !env.has_failed() {
            return;
        }
    }
}
