use serde_json::json;

use super::running::*;
use crate::support::*;

const FOLDER: &str = "publish_interval = \"200ms\"\n[sources.app]\ntype = \"files\"\npath = \".\"";

#[test]
fn a_log_is_followed_through_half_lines_rotation_and_truncation() {
    let sandbox = Sandbox::with_config(FOLDER);
    let server = sandbox.serve();
    let (text, cut) = (without_ids(0..10), without_ids(0..5).len() + 20);
    sandbox.write("app.log", &text[..cut]);
    server.comes_to_hold(0..5);
    sandbox.append("app.log", text[cut..].trim_end());
    server.comes_to_hold(0..10);

    sandbox.append("app.log", format!("\n{}", without_ids(10..20)));
    std::fs::rename(sandbox.path("app.log"), sandbox.path("app.log.1")).unwrap();
    sandbox.write("app.log", without_ids(20..30));
    server.comes_to_hold(0..30);
    sandbox.write("old/app.log.2.gz", gzip(without_ids(20..30)));
    sandbox.write("app.log", without_ids(30..60));
    server.comes_to_hold(0..60);

    // A copy that is seen half made, while the original goes on.
    sandbox.write("copy.log", without_ids(30..45));
    give_it_time();
    sandbox.append("copy.log", without_ids(45..60));
    sandbox.append("app.log", without_ids(60..65));
    server.comes_to_hold(0..65);

    drop(server);
    sandbox.append("app.log", without_ids(65..70));
    let server = sandbox.serve();
    server.comes_to_hold(0..70);
    assert_eq!(server.value("select count(*) from system.dead_letters"), 0);
}

#[test]
fn a_file_that_cannot_be_read_to_its_end_holds_hours_open_and_another_kind_of_file_does_not() {
    let (sandbox, packed) = (Sandbox::with_config(FOLDER), gzip(without_ids(5..3000)));
    sandbox.write("a.jsonl", without_ids(0..5));
    sandbox.write("b.gz", &packed[..packed.len() / 2]);
    sandbox.write("README", "Events arrive here.\n");
    std::fs::File::open(sandbox.path("README")).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    let server = sandbox.serve();
    eventually(|| server.status()["held_by"].to_string().contains("b.gz"), true);
    give_it_time();
    assert_eq!(sandbox.marker("t", "2026-03-02T10"), json!(null));

    sandbox.append("b.gz", &packed[packed.len() / 2..]);
    let marker = sandbox.wait_for("t", "2026-03-02T10");
    assert_eq!((&marker["rows"], &marker["revision"]), (&json!(3000), &json!(1)));
    eventually(|| sandbox.run(&["status"]).ok().contains("README is left out"), true);
}
