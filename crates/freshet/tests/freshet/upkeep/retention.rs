//! Retention and holds.

use std::time::SystemTime;

use super::*;
use crate::crashes::{TestEnv, with_data};
use crate::serve::running::*;

fn aged(table: &str, days: &[i64]) -> String {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs() as i64;
    lines(
        days.iter()
            .map(|n| event(*n, json!({ "event_name": table, "n": n, "occurred_at": now - n * 86_400 }))),
    )
}

#[test]
fn a_name_wins_over_a_pattern_and_the_default_is_for_ever() {
    let sandbox = Sandbox::with_config(
        "[tables.\"debug_*\"]\nretention = \"36h\"\n[tables.debug_kept]\nretention = \"1y\"",
    );
    let tables = ["debug_a", "debug_kept", "t"];
    sandbox.load(tables.map(|table| aged(table, &[1, 2, 400])).concat());
    let kept = || tables.map(|table| sandbox.column(&format!("select n from {table} order by n")));
    assert!(sandbox.run(&["compact", "--dry-run"]).ok().contains("older than the retention"));
    assert_eq!(kept()[0], json!([1, 2, 400]));
    sandbox.compact(&[]);
    assert_eq!(kept(), [json!([1]), json!([1, 2]), json!([1, 2, 400])]);
    sandbox.assert_whole();
}

#[test]
fn a_hold_blocks_retention_erasure_and_dropping_until_it_is_lifted_in_so_many_words() {
    let sandbox = Sandbox::with_config("[tables.t]\nretention = \"1d\"\nhold = true");
    sandbox.load(aged("t", &[0, 9]));
    sandbox.compact(&[]);
    sandbox.write("freshet.toml", "[tables.t]\nretention = \"1d\"");
    sandbox.compact(&[]);
    for command in [
        &["erase", "t", "--where", "n = 0", "--yes"][..],
        &["erase", "--all-tables", "--where", "n = 0", "--yes"],
        &["drop", "t", "--yes"],
    ] {
        sandbox.run(command).fails_with(&["table t", "hold"]);
    }
    assert_eq!(sandbox.number("select count(*) from t"), 2);
    sandbox.write("freshet.toml", "[tables.t]\nretention = \"1d\"\nhold = false");
    sandbox.compact(&[]);
    assert_eq!(sandbox.column("select n from t"), json!([0]));
}

#[test]
fn a_server_removes_expired_rows_and_dead_letters_with_all_that_belongs_to_them() {
    let sandbox = Sandbox::with_config(&format!(
        "{PROMPT}[tables.t]\nretention = \"2h\"\n[dead_letters]\nretention = \"2h\""
    ));
    let clock = TestEnv::at(30);
    let server = sandbox.embed(&clock);
    server.send(numbered(0..3) + "nonsense");
    clock.set(70);
    eventually(|| sandbox.marker("t", HOUR)["rows"].clone(), 3);
    let rows = "select (select count(*) from t) + (select count(*) from system.dead_letters)";
    assert_eq!(server.value(rows), 4);
    clock.set(181);
    eventually(|| server.value(rows), 0);
    clock.set(250);
    eventually(
        || ["t-1/data", "letters-0/data", "index/", "ids/", HOUR].map(|part| sandbox.stored(part).len()),
        [0; 5],
    );
}

#[test]
fn a_marker_that_cannot_be_written_does_not_hold_up_retention() {
    let sandbox = kills::marked();
    let marker = sandbox.data().join(format!("hours/t/{HOUR}/_SUCCESS"));
    std::fs::remove_file(&marker).unwrap();
    std::fs::create_dir(&marker).unwrap();
    let old = event(-1, json!({ "n": -1, "occurred_at": TEN - 86_400 }));
    sandbox.pipe(&["ingest", "-"], numbered(100..101) + &lines([old])).fails_with(&["_SUCCESS"]);
    assert_eq!(sandbox.number("select count(*) from t"), 102);

    sandbox.write("freshet.toml", "[tables.t]\nretention = \"5h\"");
    let tended = with_data(&sandbox, TestEnv::at(70), async |data| tend(data, Mode::Now).await);
    assert!(tended.unwrap_err().to_string().contains("_SUCCESS"));
    assert_eq!(sandbox.number("select count(*) from t"), 101);
}

#[test]
fn a_late_row_stays_as_long_as_the_rest_of_its_hour_does_in_a_folded_day() {
    let sandbox = Sandbox::new();
    sandbox.load(lines([at(0, 1), at(600, 2)]));
    sandbox.compact(&[]);
    sandbox.load(lines([at(1, 3)]));
    sandbox.write("freshet.toml", "[tables.t]\nretention = \"1d\"");
    for (hours_on, rows) in [(29, 3), (39, 0)] {
        with_data(&sandbox, TestEnv::at(60 * hours_on), async |data| tend(data, Mode::Now).await).unwrap();
        assert_eq!(sandbox.number("select count(*) from t"), rows);
    }
}

#[test]
fn a_retention_that_may_be_a_slip_is_refused() {
    for (text, words) in [("6m", "minutes"), ("90", "not a duration"), ("0d", "under an hour")] {
        Sandbox::with_config(&format!("[tables.t]\nretention = \"{text}\""))
            .pipe(&["ingest", "-"], "{}")
            .fails_with(&["freshet.toml:2", words]);
    }
}

#[test]
fn neither_a_dry_run_nor_a_former_exemption_lifts_a_hold() {
    let sandbox = Sandbox::with_config("[tables.t]\nhold = false");
    sandbox.load(numbered(0..1));
    sandbox.write("freshet.toml", "[tables.\"*\"]\nhold = true");
    sandbox.compact(&[]);
    sandbox.write("freshet.toml", "[tables.t]\nhold = false");
    sandbox.compact(&["--dry-run"]);
    sandbox.assert_holds(0..1);
    sandbox.write("freshet.toml", "");
    sandbox.run(&["drop", "t", "--yes"]).fails_with(&["hold"]);
}
