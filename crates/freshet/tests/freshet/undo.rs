//! Trying things out, and taking them back.

use std::fs;

use serde_json::json;

use crate::support::*;

const GIT: &str = r#"{"type":"Push","id":"1","at":"2026-03-02T10:00:00Z","p":{"size":2}}
{"type":"Push","id":"1","at":"2026-03-02T10:00:00Z","p":{"size":2}}
{"type":"Fork","id":"2","at":"2026-03-02T12:30:00Z"}"#;
const FLAGS: [&str; 8] = ["ingest", "git", "--type-field", "type", "--id-field", "id", "--time-field", "at"];

#[test]
fn a_dry_run_shows_what_would_result_and_makes_no_folder() {
    let sandbox = Sandbox::new();
    sandbox.write("git", GIT);
    let summary = sandbox.run(&[&FLAGS[..], &["--dry-run"]].concat()).ok();
    assert_eq!(counts(&summary), [3, 2, 1, 0]);
    assert!(
        ["push\n", "  p.size long", "  at timestamptz", "2026-03-02T12:30:00Z", "nothing was stored"]
            .iter()
            .all(|text| summary.contains(text)),
        "{summary}"
    );
    assert!(!sandbox.data().exists());
}

#[test]
fn a_dry_run_counts_resends_of_stored_events_and_changes_nothing() {
    let sandbox = Sandbox::new();
    sandbox.load(numbered(0..5));
    sandbox.write("more", numbered(3..8) + &lines([event(9, json!({ "n": 0.5 })), event(0, json!({}))]));
    let contents =
        || sandbox.stored("").into_iter().map(|path| (fs::read(&path).unwrap(), path)).collect::<Vec<_>>();
    let before = contents();
    assert_eq!(counts(&sandbox.run(&["ingest", "more", "--dry-run"]).ok()), [7, 4, 2, 1]);
    assert!(contents() == before);
    assert_eq!(sandbox.ingest("more"), [7, 4, 2, 1]);
}

#[test]
fn wrong_flags_are_undone_with_drop_and_again() {
    let sandbox = Sandbox::new();
    sandbox.write("git", GIT);
    assert_eq!(counts(&sandbox.run(&FLAGS[..4]).ok()), [3, 3, 0, 0]);
    sandbox.run(&FLAGS).fails_with(&[
        "already loaded with",
        "--id-field event_id",
        "freshet drop",
        "--again",
    ]);
    let again = [&FLAGS[..], &["--again"]].concat();
    sandbox.run(&again).fails_with(&["table push was made with", "freshet drop push --yes"]);

    assert_eq!(sandbox.run(&["drop", "push"]).status, Some(2));
    sandbox.run(&["drop", "nothing", "--yes"]).fails_with(&["no table nothing"]);
    assert_eq!(sandbox.number("select count(*) from push"), 2);
    for table in ["Push", "fork"] {
        sandbox.run(&["drop", table, "--yes"]).ok();
    }
    assert_eq!((sandbox.stored("warehouse").len(), sandbox.json(&["tables"]).len()), (0, 0));
    sandbox.run(&["sql", "select * from push"]).fails_with(&["'push' not found"]);

    assert_eq!(counts(&sandbox.run(&again).ok()), [3, 2, 1, 0]);
    assert_eq!(counts(&sandbox.run(&FLAGS).ok()), [0; 4]);
    assert_eq!(counts(&sandbox.run(&again).ok()), [3, 0, 3, 0]);
}

#[test]
fn a_dropped_table_forgets_its_ids_and_its_columns() {
    let sandbox = Sandbox::new();
    sandbox.load(lines([event(0, json!({ "n": "text" }))]));
    sandbox.run(&["drop", "t", "--yes"]).ok();
    assert!(sandbox.stored("ids/").is_empty());
    assert_eq!(sandbox.load(numbered(0..2)), [2, 2, 0, 0]);
    sandbox.assert_holds(0..2);
}
