//! When an hour is complete, and what its marker says.

use std::io::Write;
use std::process::Stdio;

use serde_json::{Value, json};

use super::brokers::Topic;
use super::running::*;
use crate::crashes::TestEnv;
use crate::support::*;

const HOUR: &str = "2026-03-02T10";

fn counts_of(marker: Value) -> Value {
    json!([marker["rows"], marker["duplicates"], marker["late_rows"], marker["revision"]])
}

fn watermark_property(sandbox: &Sandbox, table: &str) -> String {
    let metadata = sandbox
        .stored(&format!("events/{table}-"))
        .into_iter()
        .rfind(|path| path.extension().unwrap() == "json")
        .unwrap();
    let metadata: Value = serde_json::from_slice(&std::fs::read(metadata).unwrap()).unwrap();
    metadata["properties"]["freshet.watermark"].as_str().unwrap_or_default().to_owned()
}

#[test]
fn an_hour_completes_after_the_lateness_and_each_later_change_is_a_revision() {
    let (sandbox, clock) = (Sandbox::with_config(PROMPT), TestEnv::at(30));
    let server = sandbox.embed(&clock);
    let tomorrow = lines([event(99, json!({ "occurred_at": TEN + 86_400 }))]);
    server.send(numbered(0..5) + &numbered(0..1) + &tomorrow);
    clock.set(62);
    eventually(
        || server.sql("select complete, rows, revision from system.hours"),
        json!([{ "complete": false, "rows": 5, "revision": 0 }, { "complete": false, "rows": 1, "revision": 0 }]),
    );
    give_it_time();
    assert_eq!(sandbox.marker("t", HOUR), Value::Null);
    eventually(|| server.status()["held_by"].to_string().contains("before 2026-03-02T11:05:00Z"), true);

    clock.set(65);
    assert_eq!(counts_of(sandbox.wait_for("t", HOUR)), json!([5, 1, 0, 1]));
    server.comes_to_compact();
    let waited = sandbox.wait_for("t", HOUR);
    assert_eq!((counts_of(waited.clone()), &waited), (json!([5, 1, 0, 1]), &sandbox.marker("t", HOUR)));
    let listed = server.sql("select rows, files, bytes, duplicates, late_rows, revision, snapshot_id from system.hours where table_name = 't' and complete");
    assert!(
        listed[0].as_object().unwrap().iter().all(|(key, value)| waited[key] == *value && !value.is_null()),
        "{listed}"
    );
    assert!(watermark_property(&sandbox, "t").starts_with("2026-03-02T11:0"));

    server.send(numbered(0..2));
    eventually(|| counts_of(sandbox.marker("t", HOUR)), json!([5, 3, 0, 1]));
    server.send(numbered(5..7));
    eventually(|| counts_of(sandbox.marker("t", HOUR)), json!([7, 3, 2, 2]));
    drop(server);
    sandbox.load(numbered(7..8));
    assert_eq!(counts_of(sandbox.marker("t", HOUR)), json!([8, 3, 3, 3]));
    sandbox
        .run(&["wait", "t", "--hour", "2026-03-03T10", "--timeout", "0s"])
        .fails_with(&["not complete", "not running"]);
    sandbox.run(&["drop", "t", "--yes"]).ok();
    assert_eq!(sandbox.marker("t", HOUR), Value::Null);
}

#[test]
fn an_unwritten_partition_holds_nothing_and_a_silent_table_completes_too() {
    let (topic, clock) = (Topic::mocked(2), TestEnv::at(-10));
    let sandbox = Sandbox::with_config(&topic.config());
    let server = sandbox.embed(&clock);
    topic.put(
        0,
        &[event(0, json!({ "event_name": "silent", "occurred_at": TEN - 600 })).to_string().into_bytes()],
    );
    eventually(|| server.value("select count(*) from silent"), 1);
    clock.set(30);
    eventually(|| sandbox.marker("silent", "2026-03-02T09")["rows"].clone(), 1);
    server.comes_to_compact();
    topic.put(0, &[at_minute(30, 0..20), at_minute(66, 20..25)].concat());
    clock.set(67);
    eventually(
        || [sandbox.marker("t", HOUR), sandbox.marker("silent", HOUR)].map(counts_of),
        [json!([20, 0, 0, 1]), json!([0, 0, 0, 1])],
    );
    assert!(watermark_property(&sandbox, "silent").starts_with("2026-03-02T11:0"));
    assert_eq!(
        [sandbox.marker("silent", "2026-03-02T08"), sandbox.marker("t", "2026-03-02T11")],
        [Value::Null, Value::Null]
    );

    // The partition that was idle for an hour is read as soon as it resumes.
    topic.put(1, &at_minute(67, 25..30));
    server.comes_to_hold(0..30);
}

#[test]
fn a_stalled_partition_holds_its_hour_open_across_a_crash() {
    let (topic, clock) = (Topic::mocked(2), TestEnv::at(20));
    let (sandbox, mock) =
        (Sandbox::with_config(&format!("{PROMPT}{}", topic.config())), topic.mock.as_ref().unwrap());
    let server = sandbox.embed(&clock);
    eventually(|| server.status()["first_open_hour"].clone(), HOUR);
    drop(server);
    topic.put(0, &[at_minute(30, 0..100), at_minute(120, 200..500)].concat());
    topic.put(1, &at_minute(30, 100..200));
    mock.broker_down(2).unwrap();
    clock.set(130);

    let server = sandbox.embed(&clock);
    eventually(|| server.value("select rows from system.tables"), 400);
    eventually(|| server.status()["held_by"].to_string().contains("shard events/1"), true);
    // A second server without the source does not release it.
    let config = std::fs::read(sandbox.path("freshet.toml")).unwrap();
    sandbox.write("freshet.toml", "");
    let other = sandbox.embed(&clock);
    give_it_time();
    drop((server, other));
    sandbox.write("freshet.toml", config);
    assert_eq!(sandbox.marker("t", HOUR), Value::Null);

    let _server = sandbox.embed(&clock);
    mock.broker_up(2).unwrap();
    eventually(|| counts_of(sandbox.marker("t", HOUR)), json!([200, 0, 0, 1]));
}

#[test]
fn a_running_ingest_holds_hours_open() {
    let sandbox = Sandbox::with_config(PROMPT);
    let server = sandbox.serve();
    let mut ingest = sandbox.command(&["ingest", "-"]).stdin(Stdio::piped()).spawn().unwrap();
    ingest.stdin.as_mut().unwrap().write_all(numbered(0..5).as_bytes()).unwrap();
    eventually(|| server.value("select rows from system.tables"), 5);
    give_it_time();
    assert!(sandbox.marker("t", HOUR).is_null() && sandbox.run(&["status"]).ok().contains("`freshet ingest"));
    ingest.stdin.take().unwrap().write_all(numbered(5..9).as_bytes()).unwrap();
    Outcome::from(ingest.wait_with_output().unwrap()).ok();
    eventually(|| counts_of(sandbox.marker("t", HOUR)), json!([9, 0, 0, 1]));
}

#[test]
fn wait_may_begin_before_there_is_any_data() {
    let sandbox = Sandbox::with_config(PROMPT);
    let waiting =
        sandbox.command(&["wait", "Ride Done", "--hour", HOUR, "--timeout", "80s"]).spawn().unwrap();
    let server = sandbox.serve();
    server.send(numbered(0..3).replace("\"t\"", "\"Ride Done\""));
    assert!(
        Outcome::from(waiting.wait_with_output().unwrap())
            .ok()
            .contains(r#""table":"ride_done","hour":"2026-03-02T10","rows":3"#)
    );
}
