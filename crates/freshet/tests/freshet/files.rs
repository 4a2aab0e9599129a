//! Files as people save them, and as they change between runs.

use std::fs;
use std::io::Write;
use std::process::Stdio;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::support::*;

fn gzip(text: &str) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn every_way_of_saving_gives_the_same_rows() {
    let events: Vec<Value> =
        (0..3).map(|n| event(n, json!({ "n": n, "o": { "l": ["é}\n", "台北"] } }))).collect();
    let (plain, array) = (lines(events.clone()), Value::from(events.clone()));
    let pretty: String = events.iter().map(|event| format!("{event:#}\n")).collect();
    let (head, tail) = plain.split_at(100);
    let variants = [
        plain.trim_end().into(),
        format!("\u{feff}\r\n{}\r\n  \r\n", plain.replace('\n', "\r\n\r\n")).into_bytes(),
        plain.replace('\n', "").into_bytes(),
        plain.replace('\n', "\r").into_bytes(),
        array.to_string().into_bytes(),
        format!("{array:#}").replace('\n', "\r\n").into_bytes(),
        pretty.into_bytes(),
        [gzip(head), gzip(tail)].concat(),
        zstd::encode_all(plain.as_bytes(), 1).unwrap(),
        format!("\u{feff}{plain}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
    ];
    let reference = Sandbox::new();
    reference.load(&plain);
    let expected = reference.sql("select * from t order by n");
    for (number, variant) in variants.iter().enumerate() {
        let sandbox = Sandbox::new();
        sandbox.write("in", variant);
        assert_eq!(
            if number % 2 == 0 { sandbox.ingest("in") } else { sandbox.load(variant) },
            [3, 3, 0, 0],
            "variant {number}"
        );
        assert_eq!(sandbox.sql("select * from t order by n"), expected, "variant {number}");
    }
}

#[test]
fn a_folder_is_read_whole_but_for_hidden_files_and_freshets_own() {
    let sandbox = Sandbox::with_config("memory = \"128MiB\"");
    sandbox.write("a.jsonl", without_ids(0..2));
    sandbox.write("deep/er/b.gz", gzip(&without_ids(2..5)));
    sandbox.write("deep/_SUCCESS", "");
    sandbox.write("deep/.DS_Store", "junk");
    assert_eq!(sandbox.ingest("."), [5, 5, 0, 0]);
    assert_eq!(sandbox.ingest("."), [0; 4]);
    sandbox.assert_holds(0..5);
}

#[test]
fn a_file_is_known_by_its_content() {
    let sandbox = Sandbox::new();
    sandbox.write("logs/a", without_ids(0..100));
    sandbox.write("logs/copy.gz", gzip(&without_ids(0..100)));
    let summary = sandbox.run(&["ingest", "logs"]).ok();
    assert_eq!(counts(&summary), [100, 100, 0, 0]);
    assert!(summary.contains("Skipped 1 file already loaded (--again rereads): logs/copy.gz"), "{summary}");

    // It grows, is rotated, and a new file takes its name.
    sandbox.append("logs/a", without_ids(100..150));
    fs::rename(sandbox.path("logs/a"), sandbox.path("logs/a.1")).unwrap();
    sandbox.write("logs/a", without_ids(150..160));
    assert_eq!(sandbox.ingest("logs"), [60, 60, 0, 0]);
    assert_eq!(sandbox.ingest("logs"), [0; 4]);

    // Another file goes on differently from the same start.
    sandbox.write("logs/fork", without_ids(0..100) + &without_ids(160..170));
    assert_eq!(sandbox.ingest("logs"), [10, 10, 0, 0]);
    assert_eq!(sandbox.ingest("logs"), [0; 4]);
    sandbox.assert_holds(0..170);
}

#[test]
fn files_that_grow_apart_from_one_short_start_each_load_their_own_rest() {
    let sandbox = Sandbox::new();
    for (name, rest) in [("a", 1..1), ("b", 1..10), ("c", 10..20)] {
        sandbox.write(name, without_ids(0..1) + &without_ids(rest));
        sandbox.ingest(name);
    }
    assert_eq!(sandbox.ingest("."), [0; 4]);
    sandbox.assert_holds(0..20);
}

#[test]
fn a_pretty_printed_event_caught_half_written_lands_whole() {
    let (sandbox, text) = (Sandbox::new(), format!("{:#}\n", event(1, json!({ "n": 1, "z": [{ "k": 1 }] }))));
    let (early, late) = text.split_at(text.find("  \"n\"").unwrap());
    sandbox.write("a", numbered(0..1) + early);
    assert_eq!(sandbox.ingest("a"), [2, 1, 0, 1]);
    sandbox.append("a", late);
    assert_eq!(sandbox.ingest("a"), [1, 1, 0, 0]);
    sandbox.assert_holds(0..2);
}

#[test]
fn a_file_replaced_by_one_with_the_same_start_and_size_is_read_anew() {
    let sandbox = Sandbox::new();
    sandbox.write("a", numbered(100..300));
    sandbox.ingest("a");
    sandbox.write("a", numbered(100..299) + &numbered(300..301));
    assert_eq!(sandbox.ingest("a"), [200, 1, 199, 0]);
    sandbox.assert_holds(100..301);
}

#[test]
fn growth_is_followed_without_a_final_newline_and_inside_an_array() {
    let sandbox = Sandbox::new();
    sandbox.write("lines", without_ids(0..2).trim_end());
    let array = |numbers| format!("[{}]\n", without_ids(numbers).trim_end().replace('\n', ","));
    sandbox.write("array", array(3..5));
    assert_eq!(sandbox.ingest(".")[1], 4);
    sandbox.append("lines", format!("\n{}", without_ids(2..3)));
    sandbox.write("array", array(3..7));
    assert_eq!(sandbox.ingest("."), [3, 3, 0, 0]);
    sandbox.assert_holds(0..7);
}

#[test]
fn a_line_caught_half_written_lands_once_it_is_whole() {
    let (sandbox, text) = (Sandbox::new(), without_ids(0..3));
    let (early, late) = text.split_at(text.len() - 20);
    sandbox.write("a", early);
    assert_eq!(sandbox.ingest("a"), [3, 2, 0, 1]);
    assert_eq!(sandbox.ingest("a"), [0; 4]);
    sandbox.append("a", late);
    assert_eq!(sandbox.ingest("a"), [1, 1, 0, 0]);

    // This one stays broken, and is a dead letter only once.
    sandbox.append("a", "{\"cut");
    assert_eq!(sandbox.ingest("a"), [1, 0, 0, 1]);
    sandbox.append("a", format!("\n{}", without_ids(3..4)));
    assert_eq!(sandbox.ingest("a"), [1, 1, 0, 0]);
    sandbox.assert_holds(0..4);
}

#[test]
fn a_cut_off_archive_keeps_what_was_whole_and_the_full_one_carries_on() {
    let (sandbox, archive) = (Sandbox::new(), gzip(&without_ids(0..20_000)));
    sandbox.write("a.gz", &archive[..archive.len() / 2]);
    let stored = counts(&sandbox.run(&["ingest", "a.gz"]).fails_with(&["cannot read a.gz past line"]))[1];
    assert!(stored > 5_000);
    sandbox.write("a.gz", archive);
    assert_eq!(sandbox.ingest("a.gz")[1], 20_000 - stored);
    sandbox.assert_holds(0..20_000);
}

#[test]
fn each_run_from_standard_input_is_new() {
    let sandbox = Sandbox::new();
    assert_eq!(
        [sandbox.load(without_ids(0..2)), sandbox.load(without_ids(0..2)), sandbox.load("")],
        [[2, 2, 0, 0], [2, 2, 0, 0], [0; 4]]
    );
}

#[test]
fn records_from_a_pipe_that_falls_silent_are_stored_all_the_same() {
    let sandbox = Sandbox::new();
    let mut child = sandbox.command(&["ingest", "-"]).stdin(Stdio::piped()).spawn().unwrap();
    child.stdin.as_ref().unwrap().write_all(without_ids(0..3).as_bytes()).unwrap();
    let deadline = Instant::now() + Duration::from_secs(40);
    // Another run publishes whatever the first has committed.
    while !sandbox.pipe(&["ingest", "-"], "").ok().contains("Also published")
        && sandbox.stored(".parquet").is_empty()
    {
        assert!(Instant::now() < deadline);
    }
    child.kill().unwrap();
    child.wait().unwrap();
    sandbox.assert_holds(0..3);
}

#[test]
fn an_interrupted_run_publishes_what_it_has_read() {
    let sandbox = Sandbox::new();
    let mut child = sandbox.command(&["ingest", "-"]).stdin(Stdio::piped()).spawn().unwrap();
    let mut pipe = child.stdin.take().unwrap();
    pipe.write_all(without_ids(0..3).as_bytes()).unwrap();
    while sandbox.stored("segments/").is_empty() {
        assert!(child.try_wait().unwrap().is_none());
    }
    rustix::process::kill_process(rustix::process::Pid::from_child(&child), rustix::process::Signal::INT)
        .unwrap();
    let summary = Outcome::from(child.wait_with_output().unwrap()).fails_with(&["interrupted"]);
    assert_eq!(counts(&summary), [3, 3, 0, 0]);
    sandbox.assert_holds(0..3);
}

#[test]
fn processes_that_load_at_once_store_everything_once_and_count_it_once() {
    let sandbox = Sandbox::with_config("memory = \"64MiB\"");
    sandbox.write("shared", without_ids(0..60_000));
    sandbox.write("start", without_ids(70_003..70_004));
    for n in 0..3 {
        sandbox.write(
            &format!("own{n}"),
            lines([event(format!("own{n}"), json!({ "n": 70_000 + n, format!("k{n}"): n }))])
                + &numbered(60_000..70_000),
        );
    }
    let children: Vec<_> = (0..3)
        .map(|n| {
            sandbox
                .command(&["ingest", if n == 0 { "start" } else { "shared" }, "shared", &format!("own{n}")])
                .spawn()
                .unwrap()
        })
        .collect();
    let summaries =
        children.into_iter().map(|child| counts(&Outcome::from(child.wait_with_output().unwrap()).ok()));
    assert_eq!(
        summaries.fold([0; 4], |sum, counts| std::array::from_fn(|at| sum[at] + counts[at])),
        [90_004, 70_004, 20_000, 0]
    );
    sandbox.assert_holds(0..70_004);
}
