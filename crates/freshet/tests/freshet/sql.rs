//! Queries, their output, and what they leave unread.

use std::fs;

use serde_json::json;

use crate::support::*;

#[test]
fn results_come_as_a_table_csv_or_json() {
    let sandbox = Sandbox::new();
    sandbox.load(r#"{"n":1,"s":"a,\"b\"\n\u001b[2J","o":{"l":[1,null]}} {"n":20}"#);
    let query = "select n, s, o, o.l from events order by n";
    let printed = sandbox.run(&["sql", query]).ok();
    assert_eq!(printed.lines().count(), 6, "{printed}");
    assert!(
        printed.contains(r#"|  1 | a,"b"\n\u{1b}[2J | {"l":[1,null]} | [1,null] |"#)
            && printed.contains("| 20 | NULL "),
        "{printed}"
    );
    let csv = "n,s,o,o.l\n1,\"a,\"\"b\"\"\n\u{1b}[2J\",\"{\"\"l\"\":[1,null]}\",\"[1,null]\"\n20,,,\n";
    assert_eq!(sandbox.run(&["sql", query, "--format", "csv"]).ok(), csv);
    assert_eq!(sandbox.sql(query)[1], json!({ "n": 20, "s": null, "o": null, "o.l": null }));
    assert_eq!(
        sandbox.run(&["sql", "select n, s from events where n > 99", "--format", "csv"]).ok(),
        "n,s\n"
    );
    assert_eq!(
        sandbox.sql("select a.n, b.n from events a, events b where a.n < b.n"),
        json!([{ "n": 1, "n_2": 20 }])
    );
}

#[test]
fn csv_text_is_never_a_formula() {
    let sandbox = Sandbox::new();
    let query = "select '=1+1' as a, '@SUM(A1)' as b, '-5' as c, '-2+3' as d, '-' as e, -5 as f";
    assert_eq!(
        sandbox.run(&["sql", query, "--format", "csv"]).ok(),
        "a,b,c,d,e,f\n'=1+1,'@SUM(A1),-5,'-2+3,-,-5\n"
    );
}

#[test]
fn statements_come_from_standard_input_and_change_nothing() {
    let sandbox = Sandbox::new();
    sandbox.load(numbered(0..3));
    assert_eq!(
        sandbox
            .pipe(
                &["sql", "--format", "csv"],
                "-- a script\nselect ';' as a;\nselect max(n) as b\nfrom \"T\";\n"
            )
            .ok(),
        "a\n;\nb\n2\n"
    );
    for statement in [
        "drop table t",
        "insert into t (n) values (1)",
        "copy t to 'out.csv'",
        "create external table x stored as csv location 'out.csv'",
    ] {
        sandbox.run(&["sql", statement]).fails_with(&["not supported"]);
    }
    sandbox.run(&["sql", "select nope from t"]).fails_with(&["nope"]);
    assert_eq!(
        sandbox.column("select table_name from information_schema.tables where table_schema = 'events'"),
        json!(["t"])
    );
}

#[test]
fn old_files_read_as_null_where_the_schema_has_grown() {
    let sandbox = Sandbox::new();
    sandbox.load(r#"{"n":1,"o":{"a":{"b":1},"l":[{"x":1}]}}"#);
    sandbox.load(r#"{"n":2,"new":true,"o":{"a":{"b":2,"c":{"d":{"e":"deep"}}},"l":[{"y":2}]}}"#);
    assert_eq!(
        sandbox.sql("select new, o.a.b, o.a.c.d.e, o.l[1]['y'] as y from events order by n"),
        json!([{ "new": null, "o.a.b": 1, "o.a.c.d.e": null, "y": null }, { "new": true, "o.a.b": 2, "o.a.c.d.e": "deep", "y": 2 }])
    );
    assert_eq!(sandbox.column("select n from events where o.a.c.d.e is null and new is null"), json!([1]));
    assert_eq!(sandbox.column("select unnest(o.l) from events where n = 1"), json!([{ "x": 1, "y": null }]));
}

#[test]
fn dotted_paths_work_wherever_a_column_would() {
    let sandbox = Sandbox::new();
    sandbox.load(
        r#"{"event_name":"a","user":{"id":1,"order":{"null":7}},"l":[{"itemId":5,"o":{"k":6}}]}
           {"event_name":"a","user":{"id":2}} {"event_name":"a","user":{"id":2}} {"event_name":"b","user":{"id":2}}"#,
    );
    let answers = [
        ("select max(user.order.null) from a", json!([7])),
        ("select distinct user.id from a order by user.id desc", json!([2, 1])),
        ("select user.id from b union select user.id from a order by user.id", json!([1, 2])),
        (
            "with n as (select user.id, count(*) as seen from a group by user.id) select id from n where seen = 2",
            json!([2]),
        ),
        ("select count(*) from a x where exists (select 1 from b y where y.user.id = x.user.id)", json!([2])),
        ("select max(l[1].itemId + l[1].o.k) from a", json!([11])),
        ("select item.o.k from (select unnest(l) as item from a)", json!([6])),
        ("select count(*) from a where occurred_at > '2026-03-02 10:00'", json!([3])),
    ];
    for (query, answer) in answers {
        assert_eq!(sandbox.column(query), answer, "{query}");
    }
}

#[test]
fn a_union_never_drops_a_structs_fields() {
    let sandbox = Sandbox::new();
    sandbox.load(r#"{"event_name":"a","p":{"x":1,"y":2}} {"event_name":"b","p":{"x":3,"z":4}} {"event_name":"c","n":0,"p":{"y":6,"x":5}}"#);
    sandbox.run(&["sql", "select p from a union all select p from b"]).fails_with(&["would drop `z`"]);
    assert_eq!(
        sandbox.column("select p.y from (select p from a union all select p from c) order by 1"),
        json!([2, 6])
    );
}

#[test]
fn negative_zero_compares_as_zero() {
    let sandbox = Sandbox::new();
    sandbox.load(r#"{"z":-0.0} {"z":0.0} {"z":-1.0}"#);
    for (filter, count) in [("z = 0", 2), ("z >= 0.0", 2), ("0 > z", 1), ("z <> 0", 1), ("z <= 0", 3)] {
        assert_eq!(sandbox.number(&format!("select count(*) from events where {filter}")), count, "{filter}");
    }
}

#[test]
fn files_that_cannot_match_are_never_opened() {
    let sandbox = Sandbox::new();
    let long = |end: &str| format!("{}{end}", "é".repeat(50));
    let body = |hour: i64| json!({ "occurred_at": TEN + hour * 3600, "n": hour, "o": { "v": hour as f64 + 0.5 }, "s": format!("{hour}{}", long("z")) });
    sandbox.load(lines((0..3).map(|hour| event(hour, body(hour)))));
    for file in [sandbox.stored("T10-"), sandbox.stored("T12-")].concat() {
        fs::remove_file(file).unwrap();
    }
    let filters = [
        "occurred_at >= '2026-03-02T11:00:00Z' and occurred_at < '2026-03-02 12:00:00'",
        "occurred_at between timestamp '2026-03-02 10:30:00' and timestamp '2026-03-02 11:30:00'",
        "n in (1, 7)",
        "o.v > 1 and o.v < 2",
        &format!("s = '1{}'", long("z")),
        &format!("s > '1{}' and s < '2'", long("y")),
    ];
    for filter in filters {
        assert_eq!(sandbox.column(&format!("select event_id from t where {filter}")), json!([1]), "{filter}");
    }
    assert_eq!(sandbox.number("select count(*) from t"), 3);
    sandbox.run(&["sql", "select sum(n) from t"]).fails_with(&["not found"]);
}

#[test]
fn row_groups_pages_and_struct_members_that_cannot_matter_are_not_read() {
    let sandbox = Sandbox::with_config("memory = \"128MiB\"");
    let line = |n: u64| {
        format!(
            "{{\"occurred_at\":{TEN},\"n\":{n},\"o\":{{\"n\":{n},\"pad\":\"{:x}\"}}}}\n",
            u128::from(n).wrapping_mul(0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c835)
        )
    };
    sandbox.write("a", (0..200_000).map(line).collect::<String>());
    sandbox.ingest("a");
    sandbox.load(r#"{"o":{"later":1}}"#);
    let bytes_read = |query: &str| {
        let plan = sandbox.run(&["sql", &format!("explain analyze {query}")]).ok();
        let figure: Vec<_> = plan.split("bytes_scanned=").nth(1).unwrap().split([',', ' ']).take(2).collect();
        figure[0].parse::<f64>().unwrap()
            * match figure[1] {
                "M" => 1e6,
                "K" => 1e3,
                _ => 1.0,
            }
    };
    let all = bytes_read("select max(o.pad) from events");
    assert!(bytes_read("select max(o.n) from events") < all / 10.0);
    for column in ["n", "o.n"] {
        let query = format!("select o.pad from events where {column} = 150000");
        assert_eq!(sandbox.column(&query).as_array().unwrap().len(), 1);
        assert!(bytes_read(&query) < all / 5.0, "{column}");
    }
}

#[test]
fn a_query_loads_no_table_but_its_own() {
    let sandbox = Sandbox::new();
    sandbox.load(numbered(0..2) + &lines([event(0, json!({ "event_name": "broken" }))]));
    fs::remove_dir_all(sandbox.data().join("warehouse/events/broken-2")).unwrap();
    sandbox.assert_holds(0..2);
    assert_eq!(
        sandbox.sql("select rows, problem like 'cannot read%' as named from system.tables"),
        json!([{ "rows": null, "named": true }, { "rows": 2, "named": null }])
    );
}
