//! One row for each type, id and hour.

use std::fs;

use serde_json::{Value, json};

use crate::support::*;

#[test]
fn resends_are_dropped_and_events_without_an_id_never_are() {
    let sandbox = Sandbox::new();
    let events = [json!("a"), json!("a"), Value::Null, Value::Null, json!(""), json!("")]
        .map(|id| event(id, json!({})));
    assert_eq!(sandbox.load(lines(events.clone())), [6, 5, 1, 0]);
    assert_eq!(sandbox.load(lines([events[0].clone()])), [1, 0, 1, 0]);
    assert_eq!(
        sandbox.sql("select rows, duplicates from system.tables"),
        json!([{ "rows": 5, "duplicates": 2 }])
    );
}

#[test]
fn an_id_counts_within_its_type_and_hour() {
    let sandbox = Sandbox::new();
    let events = [json!({}), json!({ "event_name": "other" }), json!({ "occurred_at": TEN + 3600 })]
        .map(|body| event(1, body));
    assert_eq!(sandbox.load(lines(events)), [3, 3, 0, 0]);
}

#[test]
fn a_different_event_with_the_same_id_is_kept_as_a_dead_letter() {
    let sandbox = Sandbox::new();
    let rivals = [
        event("42", json!({ "V": "two", "o": { "l": [1, "x"] } })),
        event(42, json!({ "V": 3, "occurred_at": TEN + 60 })),
    ];
    sandbox.write("a", lines([event(42, json!({ "V": 1, "o": { "l": [0] } })), rivals[0].clone()]));
    sandbox.write("b", format!("\n\n{}", rivals[1]));
    assert_eq!([sandbox.ingest("a"), sandbox.ingest("b")], [[2, 1, 0, 1], [1, 0, 0, 1]]);
    assert_eq!(sandbox.column("select v from t"), json!([1]));

    let letters = sandbox
        .json(&["sql", "select source, position, reason, record from system.dead_letters order by source"]);
    let expected = [("a", 2, "2026-03-02T10:00:00Z"), ("b", 3, "2026-03-02T10:01:00Z")];
    assert_eq!(letters.len(), 2);
    for ((letter, mut rival), (source, line, time)) in letters.iter().zip(rivals).zip(expected) {
        rival["occurred_at"] = time.into();
        assert_eq!(
            json!([letter["source"], letter["position"], letter["reason"]]),
            json!([source, line, "id conflict"])
        );
        assert_eq!(serde_json::from_str::<Value>(letter["record"].as_str().unwrap()).unwrap(), rival);
    }
}

#[test]
fn resends_are_caught_in_an_hour_with_more_ids_than_one_publish_holds() {
    let sandbox = Sandbox::with_config("memory = \"64MiB\"");
    let line =
        |n: i64| format!("{{\"event_name\":\"t\",\"event_id\":{n},\"occurred_at\":{TEN},\"n\":{n}}}\n");
    sandbox.write("all", (0..400_000).chain((0..400_000).step_by(1000)).map(line).collect::<String>());
    assert_eq!(sandbox.ingest("all"), [400_400, 400_000, 400, 0]);
    assert!(sandbox.stored("ids/").len() >= 3);
    assert_eq!(sandbox.load([0, 123_456, 399_999, 400_000].map(line).concat()), [4, 1, 3, 0]);
    sandbox.assert_holds(0..400_001);
}

#[test]
fn id_runs_are_merged_and_still_know_every_id() {
    let sandbox = Sandbox::new();
    for run in 0..10 {
        assert_eq!(sandbox.load(numbered(run * 20_000..(run + 1) * 20_000))[1], 20_000);
    }
    assert_eq!(sandbox.stored("ids/").len(), 3);
    assert_eq!(sandbox.load(numbered(0..200_001)), [200_001, 1, 200_000, 0]);
}

#[test]
fn lost_or_damaged_id_runs_are_rebuilt_from_the_table() {
    let harms: [fn(&std::path::Path); 3] = [
        |run| fs::remove_file(run).unwrap(),
        |run| fs::write(run, b"FIDS").unwrap(),
        |run| fs::write(run, vec![7; fs::metadata(run).unwrap().len() as usize]).unwrap(),
    ];
    for harm in harms {
        let sandbox = Sandbox::new();
        // The second id does not fit the column, and is found in `_rescued`.
        let events = numbered(0..1) + &lines([event("text", json!({ "n": 1 }))]);
        sandbox.load(&events);
        sandbox.stored("ids/").iter().for_each(|run| harm(run));
        assert_eq!(sandbox.load(events + &numbered(2..3)), [3, 1, 0, 2]);
        sandbox.assert_holds(0..3);
    }
}
