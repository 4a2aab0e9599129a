//! Faults at every durable step, and real kills.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use arrow::json::ArrayWriter;
use freshet::data::Data;
use freshet_model::env::{Env, Step, SystemEnv};
use freshet_model::time::{HOUR, Micros};
use futures::TryStreamExt;
use rand::prelude::*;
use serde_json::{Value, json};

use crate::support::*;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// The step does not happen, nor does any after it.
    CrashBefore,
    /// The step happens, and none after it.
    CrashAfter,
    /// The step happens, but is reported as failed.
    LostReply,
    /// From the step on, objects cannot be written.
    DiskFull,
}

#[derive(Default)]
pub struct TestEnv {
    fault: Option<(Fault, usize)>,
    begun: AtomicUsize,
    ended: AtomicUsize,
    writes: AtomicUsize,
    pause: Option<(usize, Box<dyn Fn() + Send + Sync>)>,
    pub clock_shift: AtomicI64,
}

impl TestEnv {
    pub fn hours_on(hours: i64) -> Arc<Self> {
        Arc::new(Self { clock_shift: (hours * HOUR).into(), ..Self::default() })
    }

    pub fn failing(fault: Fault, step: usize) -> Arc<Self> {
        Arc::new(Self { fault: Some((fault, step)), ..Self::default() })
    }

    /// Waits before that write to storage until `meanwhile` has run.
    pub fn pausing(write: usize, meanwhile: impl Fn() + Send + Sync + 'static) -> Arc<Self> {
        Arc::new(Self { pause: Some((write, Box::new(meanwhile))), ..Self::default() })
    }

    pub fn has_paused(&self) -> bool {
        self.pause.as_ref().is_some_and(|(write, _)| self.writes.load(SeqCst) > *write)
    }

    /// Otherwise the run had fewer steps.
    pub fn has_failed(&self) -> bool {
        self.fault.is_some_and(|(_, step)| self.begun.load(SeqCst) > step)
    }
}

impl Env for TestEnv {
    fn now(&self) -> Micros {
        SystemEnv.now() + self.clock_shift.load(SeqCst)
    }

    fn random(&self) -> u128 {
        SystemEnv.random()
    }

    fn before(&self, step: Step) -> io::Result<()> {
        if let Some((write, meanwhile)) = &self.pause
            && step == Step::Put
            && self.writes.fetch_add(1, SeqCst) == *write
        {
            std::thread::scope(|scope| drop(scope.spawn(meanwhile)));
        }
        match (self.fault, self.begun.fetch_add(1, SeqCst)) {
            (Some((Fault::CrashBefore, at)), number) if number >= at => Err(io::Error::other("crashed")),
            (Some((Fault::CrashAfter, at)), number) if number > at => Err(io::Error::other("crashed")),
            (Some((Fault::DiskFull, at)), number) if number >= at && step == Step::Put => {
                Err(rustix::io::Errno::NOSPC.into())
            }
            _ => Ok(()),
        }
    }

    fn after(&self, _: Step) -> io::Result<()> {
        match (self.fault, self.ended.fetch_add(1, SeqCst)) {
            (Some((Fault::CrashAfter | Fault::LostReply, at)), number) if number == at => {
                Err(io::Error::other("no reply"))
            }
            _ => Ok(()),
        }
    }
}

/// Each call has a runtime of its own, so that nothing of a crashed run lives on.
pub fn with_data<T>(
    sandbox: &Sandbox,
    env: Arc<dyn Env>,
    work: impl AsyncFnOnce(&Data) -> anyhow::Result<T>,
) -> anyhow::Result<T> {
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let data = Data::open(&sandbox.data(), sandbox.config(), env).await?;
        let outcome = work(&data).await;
        data.close().await;
        outcome
    })
}

pub fn ingest(sandbox: &Sandbox, file: &str, env: Arc<dyn Env>) -> anyhow::Result<()> {
    with_data(sandbox, env, async |data| {
        let inputs =
            freshet_sources::list_inputs(&[sandbox.path(file)], &[], data.config.storage_timeout).await?;
        freshet::ingest::ingest(data, inputs, Default::default()).await?.into_result()
    })
}

pub fn query(sandbox: &Sandbox, sql: &str) -> Value {
    let run = async |data: &Data| {
        let (engine, mut writer) = (data.engine()?, ArrayWriter::new(Vec::new()));
        for query in freshet_query::parse(sql)? {
            for batch in engine.run(query).await?.batches.try_collect::<Vec<_>>().await? {
                writer.write(&batch)?;
            }
        }
        writer.finish()?;
        Ok(serde_json::from_slice(&writer.into_inner())?)
    };
    with_data(sandbox, Arc::new(SystemEnv), run).unwrap()
}

/// Loads a file that needs a restitch, a new column, a new table, a duplicate, a conflict and a dead
/// letter, with the fault at each step in turn; then loads it again.
fn survives(fault: Fault) {
    let x = |id: Value, body| event(id, body).to_string().replace("\"t\"", "\"x\"") + "\n";
    let first = x(json!(1), json!({ "v": 1 }));
    let second = [
        x(json!(1), json!({ "v": 9 })),
        first.clone(),
        x(json!(2), json!({ "v": 2.5 })),
        x(Value::Null, json!({ "v": 3, "w": { "k": 1 } })),
        "{\"event_name\":\"y\",\"v\":4}\nnonsense\n".to_owned(),
    ];
    let checks = "select v from x union all select v from y order by 1;
                  select reason from system.dead_letters order by 1;
                  select name, rows, duplicates, id_conflicts from system.tables";
    let expected = json!([
        { "v": 1.0 }, { "v": 2.5 }, { "v": 3.0 }, { "v": 4.0 },
        { "reason": "id conflict" }, { "reason": "invalid JSON" },
        { "name": "x", "rows": 3, "duplicates": 1, "id_conflicts": 1 },
        { "name": "y", "rows": 1, "duplicates": 0, "id_conflicts": 0 },
    ]);
    for step in 0.. {
        let (sandbox, env) = (Sandbox::new(), TestEnv::failing(fault, step));
        sandbox.write("first", &first);
        sandbox.write("second", second.concat());
        ingest(&sandbox, "first", Arc::new(SystemEnv)).unwrap();

        let outcome = ingest(&sandbox, "second", env.clone());
        if let (Fault::DiskFull, Err(error)) = (fault, &outcome) {
            let message = format!("{error:#}");
            assert!(message.contains("No space left on device") && message.lines().count() == 1, "{message}");
        }
        let visible = query(
            &sandbox,
            "select count(v) as rows, count(distinct v) as different, min(v) = 1 as has_first from x",
        );
        assert!(
            visible[0]["rows"] == visible[0]["different"] && visible[0]["has_first"] == true,
            "{fault:?} at step {step}: {visible}"
        );

        // Late enough for abandoned uploads to be swept.
        ingest(&sandbox, "second", TestEnv::hours_on(2)).unwrap();
        assert_eq!(query(&sandbox, checks), expected, "{fault:?} at step {step}");
        assert_eq!(sandbox.stored("segments/"), [] as [std::path::PathBuf; 0], "{fault:?} at step {step}");
        if !env.has_failed() {
            outcome.unwrap();
            return assert!(step > 25, "only {step} steps");
        }
    }
}

#[test]
fn a_crash_before_any_durable_step_loses_and_doubles_nothing() {
    survives(Fault::CrashBefore);
}

#[test]
fn a_crash_after_any_durable_step_loses_and_doubles_nothing() {
    survives(Fault::CrashAfter);
}

#[test]
fn a_lost_reply_to_any_durable_step_loses_and_doubles_nothing() {
    survives(Fault::LostReply);
}

#[test]
fn a_disk_that_fills_at_any_step_is_named_and_costs_nothing() {
    survives(Fault::DiskFull);
}

/// Runs `meanwhile` just after the first object is written, as if the process were frozen there.
struct Pause<F>(std::sync::Mutex<Option<F>>);

impl<F: FnOnce() + Send + 'static> Env for Pause<F> {
    fn now(&self) -> Micros {
        SystemEnv.now()
    }

    fn random(&self) -> u128 {
        SystemEnv.random()
    }

    fn after(&self, step: Step) -> io::Result<()> {
        if step == Step::Put
            && let Some(meanwhile) = self.0.lock().unwrap().take()
        {
            std::thread::spawn(meanwhile).join().unwrap();
        }
        Ok(())
    }
}

/// The first object that a small run writes is its segment, and the second is part of its publish.
#[derive(Default)]
struct CrashBeforePublishing(AtomicUsize);

impl Env for CrashBeforePublishing {
    fn now(&self) -> Micros {
        SystemEnv.now()
    }

    fn random(&self) -> u128 {
        SystemEnv.random()
    }

    fn before(&self, step: Step) -> io::Result<()> {
        self.0.fetch_add(usize::from(step == Step::Put), SeqCst);
        if self.0.load(SeqCst) > 1 { Err(io::Error::other("crashed")) } else { Ok(()) }
    }
}

#[test]
fn a_worker_that_wakes_after_its_upload_was_cleaned_up_loses_nothing() {
    let sandbox = Arc::new(Sandbox::new());
    sandbox.write("empty", "");
    sandbox.ingest("empty");
    sandbox.write("a", without_ids(0..3));
    let other = sandbox.clone();
    let clean_up = move || {
        assert_eq!(other.stored("segments/").len(), 1);
        ingest(&other, "empty", TestEnv::hours_on(2)).unwrap();
        assert_eq!(other.stored("segments/").len(), 0);
    };
    ingest(&sandbox, "a", Arc::new(Pause(Some(clean_up).into()))).unwrap_err();
    ingest(&sandbox, "a", Arc::new(SystemEnv)).unwrap();
    sandbox.assert_holds(0..3);
}

#[test]
fn a_catalog_commit_that_lands_only_after_the_restart_began_adds_its_rows_once() {
    let sandbox = Arc::new(Sandbox::new());
    sandbox.write("a", without_ids(0..3));
    sandbox.write("b", without_ids(3..6));
    ingest(&sandbox, "a", Arc::new(SystemEnv)).unwrap();
    // Crashes once the segment is committed.
    ingest(&sandbox, "b", Arc::new(CrashBeforePublishing::default())).unwrap_err();
    assert_eq!(
        sandbox.sql("select rows, unpublished from system.tables"),
        json!([{ "rows": 3, "unpublished": 3 }])
    );

    // The restart has loaded the table and written its data file when the other commit lands.
    let other = sandbox.clone();
    let land = move || ingest(&other, "b", Arc::new(SystemEnv)).unwrap();
    ingest(&sandbox, "b", Arc::new(Pause(Some(land).into()))).unwrap();
    assert_eq!(sandbox.column("select n from t order by n"), json!([0, 1, 2, 3, 4, 5]));
    assert_eq!(sandbox.stored(".parquet").len(), 2);
}

#[test]
fn a_table_dropped_during_its_first_publish_stays_gone_and_frees_its_name() {
    let sandbox = Arc::new(Sandbox::new());
    sandbox.load("");
    sandbox.write("a", without_ids(10..13));
    // The table is agreed and its segment committed, and nothing is published.
    ingest(&sandbox, "a", Arc::new(CrashBeforePublishing::default())).unwrap_err();
    assert_eq!((sandbox.stored("segments/").len(), sandbox.number("select rows from system.tables")), (1, 0));

    let other = sandbox.clone();
    let drop_it = move || drop(other.run(&["drop", "t", "--yes"]).ok());
    ingest(&sandbox, "a", Arc::new(Pause(Some(drop_it).into()))).unwrap();
    assert_eq!(sandbox.stored("warehouse").len(), 0);
    sandbox.load(numbered(0..2));
    sandbox.assert_holds(0..2);
}

#[test]
fn kill_9_at_random_moments_stores_nothing_twice() {
    let sandbox = Sandbox::with_config("memory = \"64MiB\"");
    let line = |n: i64| {
        format!(
            "{{\"event_name\":\"t\",\"event_id\":\"{}\",\"occurred_at\":{},\"n\":{n}}}\n",
            if n % 2 == 0 { n.to_string() } else { String::new() },
            TEN + n / 50
        )
    };
    sandbox.write("a", (0..300_000).map(line).collect::<String>());
    let (mut random, mut kills) = (StdRng::seed_from_u64(9), 0);
    loop {
        let mut child = sandbox.command(&["ingest", "a"]).spawn().unwrap();
        std::thread::sleep(Duration::from_millis(random.random_range(0..20 + 30 * kills)));
        child.kill().unwrap();
        let outcome = Outcome::from(child.wait_with_output().unwrap());
        if outcome.status.is_some() {
            outcome.ok();
            break;
        }
        kills += 1;
    }
    assert!(kills > 1);
    sandbox.assert_holds(0..300_000);
    assert_eq!(sandbox.number("select duplicates from system.tables"), 0);
}
