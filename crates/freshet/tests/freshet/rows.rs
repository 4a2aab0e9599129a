//! From event to row.

use serde_json::{Value, json};

use crate::support::*;

fn types(sandbox: &Sandbox, table: &str) -> Value {
    let columns = sandbox.json(&["describe", table]);
    Value::Object(
        columns.iter().map(|row| (row["column"].as_str().unwrap().to_owned(), row["type"].clone())).collect(),
    )
}

#[test]
fn bad_records_become_dead_letters_and_their_neighbours_land() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "in.jsonl",
        [numbered(0..1).as_bytes(), b"{\"cut\":\"of\n{\"s\":\"\xff\"}\n42\n", numbered(1..2).as_bytes()]
            .concat(),
    );
    assert_eq!(sandbox.ingest("in.jsonl"), [5, 2, 0, 3]);
    sandbox.assert_holds(0..2);
    assert_eq!(
        sandbox
            .sql("select source, position, reason, record, raw from system.dead_letters order by position"),
        json!([
            { "source": "in.jsonl", "position": 2, "reason": "invalid JSON", "record": "{\"cut\":\"of", "raw": null },
            { "source": "in.jsonl", "position": 3, "reason": "invalid UTF-8", "record": "{\"s\":\"\u{fffd}\"}", "raw": "7b2273223a22ff227d" },
            { "source": "in.jsonl", "position": 4, "reason": "not an object", "record": "42", "raw": null },
        ])
    );
    assert_eq!(sandbox.json(&["dead-letters", "list"]).len(), 3);
    assert!(sandbox.run(&["dead-letters", "list", "--limit", "1"]).ok().contains("not an object"));
    assert_eq!(sandbox.column("select name from system.tables"), json!(["t"]));
}

#[test]
fn a_broken_record_leaves_no_trace_in_the_schema_or_the_next_row() {
    let sandbox = Sandbox::new();
    let good = |n| format!("{}\n", event(n, json!({ "l": [n], "s": "x" })));
    let broken = r#"{"event_name":"t","l":[7,8.5],"s":"half","new":1,"oops":tru}"#;
    assert_eq!(sandbox.load(format!("{}{broken}\n{}", good(1), good(2))), [3, 2, 0, 1]);
    assert_eq!(
        sandbox.sql("select l, s from t order by event_id"),
        json!([{ "l": [1], "s": "x" }, { "l": [2], "s": "x" }])
    );
    assert_eq!(types(&sandbox, "t").get("new"), None);
}

#[test]
fn changing_types_keep_every_value_in_one_run_or_four() {
    let events = [json!(1), json!(1.5), json!("x"), json!(false)]
        .into_iter()
        .zip(0..)
        .map(|(v, id)| event(id, json!({ "v": v })));
    for per_run in [4, 1] {
        let sandbox = Sandbox::new();
        for events in events.clone().collect::<Vec<_>>().chunks(per_run) {
            sandbox.load(lines(events.to_vec()));
        }
        assert_eq!(
            sandbox.sql("select v, _rescued from t order by event_id"),
            json!([
                { "v": 1.0, "_rescued": null },
                { "v": 1.5, "_rescued": null },
                { "v": null, "_rescued": "{\"v\":\"x\"}" },
                { "v": null, "_rescued": "{\"v\":false}" },
            ])
        );
        assert_eq!(sandbox.number("select rescued_values from system.tables"), 2);
    }
}

#[test]
fn restitching_reaches_into_structs_and_lists() {
    let sandbox = Sandbox::new();
    sandbox.load(lines([event(1, json!({ "other": 1, "occurred_at": TEN - 3600 }))]));
    sandbox.load(lines([event(2, json!({ "o": { "v": 10, "l": [{ "w": 3 }, null] }, "xs": [1, null] }))]));
    let untouched = sandbox.stored("T09-");
    sandbox.load(lines([event(3, json!({ "o": { "v": 10.5, "l": [{ "w": 0.25, "z": 1 }] }, "xs": [2.5] }))]));
    assert_eq!(
        sandbox.sql("select o, xs from t order by event_id"),
        json!([
            { "o": null, "xs": null },
            { "o": { "v": 10.0, "l": [{ "w": 3.0, "z": null }, null] }, "xs": [1.0, null] },
            { "o": { "v": 10.5, "l": [{ "w": 0.25, "z": 1 }] }, "xs": [2.5] },
        ])
    );
    assert_eq!(sandbox.stored("T09-"), untouched);
    assert_eq!(sandbox.number("select count(*) from t where o.v = 10"), 1);
}

#[test]
fn a_column_stays_long_if_a_double_would_round_it_or_the_table_is_large() {
    for (config, first) in [("", 9_007_199_254_740_993_i64), ("limits.restitch_size = \"1KB\"", 10)] {
        let sandbox = Sandbox::with_config(config);
        sandbox.load(lines([event(1, json!({ "v": first }))]));
        let summary = sandbox.pipe(&["ingest", "-"], lines([event(2, json!({ "v": 0.5 }))])).ok();
        assert!(summary.contains("1 value fit no column and went to _rescued: t.v (1)"), "{summary}");
        assert_eq!(
            sandbox.sql("select v, _rescued from t order by event_id"),
            json!([{ "v": first, "_rescued": null }, { "v": null, "_rescued": "{\"v\":0.5}" }])
        );
    }
}

#[test]
fn misfits_keep_their_exact_text() {
    let sandbox = Sandbox::new();
    sandbox.load(
        r#"{"n":1,"s":"a","d":0.5,"i":1,"o":{"a.b":1,"l":[1]}}
           {"n":2,"s":1.10,"d":9007199254740993,"i":18446744073709551616,"o":{"a.b":"x","l":[2,{"k":1e999}]}}
           {"n":3,"s":true,"s":"\ud83d"}"#,
    );
    let rescued = r#"{"d":9007199254740993,"i":18446744073709551616,"o.a\\.b":"x","o.l[1]":{"k":1e999}}"#;
    assert_eq!(
        sandbox.sql("select s, o.l, _rescued from events where n > 1 order by n"),
        json!([{ "s": "1.10", "o.l": [2, null], "_rescued": rescued }, { "s": "true", "o.l": null, "_rescued": r#"{"s":"\ud83d"}"# }])
    );
}

#[test]
fn keys_that_differ_in_case_share_a_column_until_one_object_has_both() {
    let sandbox = Sandbox::new();
    sandbox.load(r#"{"n":1,"k":1} {"n":2,"K":2} {"n":3,"k":1,"K":2,"x":{"k":3,"K":4}} {"n":4,"K":5}"#);
    assert_eq!(
        sandbox.sql("select k, k_2, x from events order by n"),
        json!([
            { "k": 1, "k_2": null, "x": null },
            { "k": 2, "k_2": null, "x": null },
            { "k": 1, "k_2": 2, "x": { "k": 3, "k_2": 4 } },
            { "k": null, "k_2": 5, "x": null },
        ])
    );
}

#[test]
fn types_come_from_the_first_real_values() {
    let (empty, real) = (r#"{"o":{},"l":[],"n":null}"#, r#"{"o":{"k":1},"l":[null,2],"n":3}"#);
    let second = json!({ "o": { "k": 1 }, "l": [null, 2], "n": 3, "_rescued": null });
    let query = "select o, l, n, _rescued from events order by n nulls first";

    let together = Sandbox::new();
    together.load(format!("{empty}\n{real}"));
    assert_eq!(
        together.sql(query),
        json!([{ "o": { "k": null }, "l": [], "n": null, "_rescued": null }, second])
    );

    let apart = Sandbox::new();
    apart.load(empty);
    apart.load(real);
    assert_eq!(
        apart.sql(query),
        json!([{ "o": null, "l": null, "n": null, "_rescued": r#"{"o":{},"l":[]}"# }, second])
    );
}

#[test]
fn names_are_plain_and_collisions_get_a_lasting_suffix() {
    let sandbox = Sandbox::new();
    sandbox.load(r#"{"event_name":"Page View!","A-b":1,"a b":2,"_rescued":3,"_hour":4,"":5,"Città":6} {"event_name":"page.view"} {"event_name":"../../x"} {"event_name":7}"#);
    sandbox.load(r#"{"event_name":"page.view"} {"event_name":"Page View!","a b":8}"#);
    assert_eq!(
        sandbox.sql("select name, event_type, rows from system.tables"),
        json!([
            { "name": "7", "event_type": "7", "rows": 1 },
            { "name": "page_view", "event_type": "Page View!", "rows": 2 },
            { "name": "page_view_2", "event_type": "page.view", "rows": 2 },
            { "name": "x", "event_type": "../../x", "rows": 1 },
        ])
    );
    assert_eq!(sandbox.column("select a_b_2 from Page_View order by 1"), json!([2, 8]));
    assert_eq!(
        sandbox.column("select [a_b, _rescued_2, _hour_2, _, città] from page_view where a_b = 1"),
        json!([[1, 3, 4, 5, 6]])
    );
    let described = sandbox.json(&["describe", "Page View!"]);
    assert!(described.iter().any(|row| row["column"] == "a_b" && row["original"] == "A-b"));
}

#[test]
fn times_partition_by_hour_and_doubtful_ones_are_dead_letters() {
    let sandbox = Sandbox::new();
    let times = [
        json!("2026-03-02 11:30:00.1234567+01:00"),
        json!(TEN * 1000 + 5),
        json!("1969-12-31T23:59:59Z"),
        json!(0),
        json!(20260302),
        json!("03/02/2026"),
        json!({}),
    ];
    assert_eq!(
        sandbox.load(lines(
            times.into_iter().zip(0..).map(|(time, id)| event(id, json!({ "occurred_at": time })))
        )),
        [7, 3, 0, 4]
    );
    assert_eq!(
        sandbox.column("select occurred_at from t order by 1"),
        json!(["1969-12-31T23:59:59Z", "2026-03-02T10:00:00.005Z", "2026-03-02T10:30:00.123456Z"])
    );
    assert_eq!(sandbox.column("select distinct reason from system.dead_letters"), json!(["bad time"]));
    assert_eq!(
        (sandbox.stored("1969-12-31T23-").len(), sandbox.stored("t-1/data/2026-03-02T10-").len()),
        (1, 1)
    );
}

#[test]
fn without_the_usual_fields_nothing_is_guessed_and_the_summary_says_so() {
    let sandbox = Sandbox::new();
    let summary = sandbox
        .pipe(
            &["ingest", "-"],
            r#"{"id":1772445600,"meta":{"ts":1772445600},"created":"2026-03-02"} "#.repeat(2),
        )
        .ok();
    assert_eq!(counts(&summary), [2, 2, 0, 0]);
    assert!(summary.contains("2 events without occurred_at took the arrival time; likely time fields, for --time-field: created, meta.ts"), "{summary}");
    assert_eq!(
        sandbox.number("select count(*) from events where occurred_at > now() - interval '10 minutes'"),
        2
    );
}

#[test]
fn envelope_fields_may_be_nested_and_set_per_table() {
    let sandbox = Sandbox::with_config("[tables.Special]\nid_field = \"serial\"");
    let events = r#"{"m":{"kind":"a","id":1,"at":"2026-03-02T10:00:00Z"}}
                    {"m":{"kind":"a","id":1,"at":"2026-03-02T10:00:00Z"}}
                    {"m.kind":"a","m.id":2,"m.at":"2026-03-02T11:00:00Z"}
                    {"M":{"Kind":"a","ID":3,"AT":"2026-03-02T12:00:00Z"}}
                    {"m":{"kind":"special","id":1,"at":"2026-03-02"},"serial":1}
                    {"m":{"kind":"special","id":1,"at":"2026-03-02"},"serial":2}
                    {"m":"text"}"#;
    let flags = [
        "ingest",
        "-",
        "--type-field",
        "m.kind",
        "--id-field",
        "m.id",
        "--time-field",
        "m.at",
        "--table",
        "rest",
    ];
    assert_eq!(counts(&sandbox.pipe(&flags, events).ok()), [7, 6, 1, 0]);
    assert_eq!(sandbox.column("select extract(hour from m.at) from a order by 1"), json!([10, 11, 12]));
    assert_eq!(
        sandbox.sql("select m.at is not null as timed, _rescued from rest"),
        json!([{ "timed": true, "_rescued": "{\"m\":\"text\"}" }])
    );
}

#[test]
fn limits_refuse_what_is_past_them_and_lose_nothing() {
    let sandbox = Sandbox::with_config("[limits]\nevent_size = \"1KB\"\ndepth = 3\ncolumns = 5\ntables = 2");
    let large = event(3, json!({ "s": "x".repeat(700_000) }));
    let events = [
        event(1, json!({ "a": [[1]], "x": 1, "y": 2, "z": { "k": 3 } })),
        event(2, json!({ "a": [[[1]]] })),
        large.clone(),
        event(4, json!({ "event_name": "second" })),
        event(5, json!({ "event_name": "third" })),
    ];
    sandbox.write("in.jsonl", lines(events));
    assert_eq!(sandbox.ingest("in.jsonl")[1], 2);
    assert_eq!(
        sandbox.column("select distinct reason from system.dead_letters order by 1"),
        json!(["too deep", "too large", "too many tables"])
    );
    assert_eq!(sandbox.column("select _rescued from t"), json!([r#"{"y":2,"z":{"k":3}}"#]));
    assert_eq!(
        sandbox.number("select sum(length(record)) from system.dead_letters where position = 3"),
        large.to_string().len() as i64
    );
}

#[test]
fn a_record_that_would_swell_a_thousandfold_is_a_dead_letter() {
    let sandbox = Sandbox::new();
    let misfits: Vec<Value> = [json!(1)].into_iter().chain(vec![json!("a"); 30_000]).collect();
    assert_eq!(
        sandbox.load(numbered(0..1) + &lines([event(1, json!({ "k".repeat(10_000): misfits }))])),
        [2, 1, 0, 1]
    );
    assert_eq!(sandbox.column("select reason from system.dead_letters"), json!(["too large"]));
}

#[test]
fn sixty_four_levels_are_stored_and_read_back() {
    let sandbox = Sandbox::new();
    let nest = |levels, leaf: Value| (0..levels).fold(leaf, |inner, _| json!({ "a": inner }));
    assert_eq!(
        sandbox.load(lines([event(1, nest(64, json!(1))), event(2, nest(65, json!(1)))])),
        [2, 1, 0, 1]
    );
    assert_eq!(sandbox.load(lines([event(3, nest(64, json!(1.5)))]) + &"[".repeat(100_000)), [2, 1, 0, 1]);
    assert_eq!(
        sandbox.sql("select a from t order by event_id"),
        json!([nest(64, json!(1.0)), nest(64, json!(1.5))])
    );
}

#[test]
fn parallel_decoding_types_columns_as_one_thread_would() {
    let sandbox = Sandbox::with_config("memory = \"128MiB\"");
    // Each key is first a number, and text ever after; batches are decoded before the earlier ones are agreed.
    let events = (0..24_000).map(|n: i64| {
        let (own, earlier) = (format!("k{}", n / 3000 + 1), format!("k{}", n / 3000));
        event(n, json!({ "n": n, own: n, earlier: "text", "pad": "x".repeat(700) }))
    });
    sandbox.write("in.jsonl", lines(events));
    sandbox.ingest("in.jsonl");
    let types = types(&sandbox, "t");
    assert!((1..=8).all(|k| types[format!("k{k}")] == "long"), "{types}");
    assert_eq!(sandbox.number("select count(_rescued) from t"), 21_000);
    sandbox.assert_holds(0..24_000);
}
