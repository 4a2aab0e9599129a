"""PyIceberg, given only catalog.db, sees what `freshet sql` sees."""

import json
import random
import subprocess
import sys

import duckdb
import pytest
from conftest import ROOT, Freshet
from pyiceberg.expressions import And, EqualTo, GreaterThan, GreaterThanOrEqual, IsNull, LessThan
from pyiceberg.types import DoubleType, StringType


@pytest.mark.parametrize("shape", [[], ["--shape", "wide"], ["--shape", "sparse"]], ids=["rides", "wide", "sparse"])
def test_a_workload_matches_its_truth_in_every_engine(freshet, tmp_path, shape):
    options = ["--events", "1500" if shape else "30000", "--types", "3" if shape else "12", *shape]
    subprocess.run([sys.executable, ROOT / "bench/workload.py", tmp_path / "w", *options], check=True)
    freshet.run("ingest", tmp_path / "w/events")
    truth = json.loads((tmp_path / "w/truth.json").read_text())
    assert sorted(freshet.catalog.list_tables("events")) == [("events", name) for name in sorted(truth)]
    for name, expected in truth.items():
        assert freshet.sql(f"select count(*) as events, sum(seq) as seq_sum from {name}") == [expected]
        freshet.assert_pyiceberg_agrees(f"events.{name}")
        files = [task.file.file_path.removeprefix("file://") for task in freshet.table(f"events.{name}").scan().plan_files()]
        counted = duckdb.execute("select count(distinct event_id), sum(seq) from read_parquet(?)", [files]).fetchone()
        assert counted == (expected["events"], expected["seq_sum"])


def test_schema_changes_and_a_restitch(freshet):
    freshet.load({"v": 10, "o": {"a": 1, "l": [{"x": 1}, None]}, "xs": [1, None], "K": "upper", "k": "lower"})
    freshet.load(
        {"v": 11, "o": {"b": {"c": ["é"]}, "l": [{"y": True}]}, "new": "text", "occurred_at": "2026-03-02T11:00:00.123456Z"}
    )
    freshet.assert_pyiceberg_agrees()
    before = freshet.table()

    freshet.load({"v": 10.5, "o": {"a": "misfit", "l": [{"x": 0.5}]}, "xs": [2.5]})
    freshet.assert_pyiceberg_agrees()
    after = freshet.table()
    assert sorted(after.scan().to_arrow()["v"].to_pylist()) == [10.0, 10.5, 11.0]
    assert after.schema().find_type("v") == DoubleType()
    assert after.schema().find_field("v").field_id > before.metadata.last_column_id
    assert [snapshot.summary.operation.value for snapshot in after.snapshots()].count("replace") == 1
    assert sorted(after.scan(snapshot_id=before.current_snapshot().snapshot_id).to_arrow()["v"].to_pylist()) == [10, 11]
    assert (after.format_version, str(after.spec().fields[0].transform)) == (2, "hour")


def test_random_events(freshet):
    r = random.Random(5)

    def value(depth):
        kinds = [
            lambda: None,
            lambda: r.randrange(9),
            lambda: r.randrange(9),
            r.random,
            lambda: r.choice(["", "é"]),
            lambda: r.random() < 0.5,
        ]
        nested = [lambda: [value(depth - 1) for _ in range(r.randrange(3))], lambda: body(depth - 1), lambda: body(depth - 1)]
        return r.choice(kinds + nested * (2 if depth else 0))()

    def body(depth):
        return {r.choice(["a", "A", "b", "c d", "9", "ü"]): value(depth) for _ in range(r.randrange(4))}

    for _ in range(4):
        freshet.load(*(body(3) | {"event_name": f"t{n % 8}"} for n in range(24)))
    for n in range(8):
        freshet.assert_pyiceberg_agrees(f"events.t{n}")


def test_a_null_list_of_structs_is_null_in_the_file(freshet):
    freshet.load({"n": 1}, {"n": 2, "l": []}, {"n": 3, "l": [{"x": 1}]})
    lists = duckdb.execute("select l from read_parquet(?) order by n", [f"{freshet.data}/warehouse/**/*.parquet"]).fetchall()
    assert lists == [(None,), ([],), ([{"x": 1}],)]


def test_bounds_prune_files_and_lose_no_row(freshet):
    texts = ["a" * 100 + "x", "é" * 100, "\U0010ffff" * 40, "z" * 63 + "台北"]
    for hour, text in enumerate(texts):
        freshet.load({"occurred_at": f"2026-03-02T1{hour}:30:00Z", "s": text, "o": {"d": hour - 1.5}, "n": hour or None})
    table = freshet.table()
    one_hour = And(
        GreaterThanOrEqual("occurred_at", "2026-03-02T11:00:00+00:00"), LessThan("occurred_at", "2026-03-02T12:00:00+00:00")
    )
    for row_filter in [one_hour, GreaterThan("o.d", 1.0), EqualTo("n", 2), *(EqualTo("s", text) for text in texts)]:
        scan = table.scan(row_filter=row_filter)
        assert len(scan.to_arrow()) == 1, row_filter
        assert len(list(scan.plan_files())) <= 2, row_filter
    assert len(table.scan(row_filter=IsNull("n")).to_arrow()) == 1


def test_every_retained_snapshot_reads_after_merging_and_expiry(freshet):
    for n in range(40):
        freshet.load({"n": n})
        if n == 2:
            table = freshet.table()
            table.manage_snapshots().create_tag(table.current_snapshot().snapshot_id, "kept").commit()
    table = freshet.table()
    assert 20 <= len(table.snapshots()) <= 25
    assert len(table.current_snapshot().manifests(table.io)) <= 12
    for snapshot in table.snapshots():
        assert len(table.scan(snapshot_id=snapshot.snapshot_id).to_arrow()) == int(snapshot.summary["total-records"])
    assert len(table.scan(snapshot_id=table.snapshot_by_name("kept").snapshot_id).to_arrow()) == 3
    freshet.assert_pyiceberg_agrees()


def test_dead_letters_and_a_moved_folder(freshet, tmp_path):
    freshet.load({"n": 1}, {"n": 2, "occurred_at": "never"})
    moved = Freshet(freshet.data.rename(tmp_path / "else where"))
    moved.load({"n": 3})
    moved.assert_pyiceberg_agrees()
    moved.assert_pyiceberg_agrees("system.dead_letters")


def test_rows_that_another_engine_deletes_stay_deleted(freshet):
    freshet.load({"event_id": 1, "n": 1}, {"event_id": 2, "n": 2})
    freshet.table().delete(EqualTo("n", 1))
    freshet.load({"event_id": 1, "n": 1}, {"event_id": 3, "n": 3.5})
    assert freshet.sql("select n from t order by n") == [{"n": 2.0}, {"n": 3.5}]
    freshet.assert_pyiceberg_agrees()


def test_a_rollback_stops_the_table_until_it_is_undone(freshet):
    freshet.load({"n": 1})
    first = freshet.table().current_snapshot().snapshot_id
    freshet.load({"n": 2})
    second = freshet.table().current_snapshot().snapshot_id
    freshet.table().manage_snapshots().rollback_to_snapshot(first).commit()
    assert f"Make snapshot {second} current again" in freshet.load({"n": 3}, status=1)

    freshet.table().manage_snapshots().set_current_snapshot(snapshot_id=second).commit()
    freshet.load()
    assert freshet.sql("select sum(n) as sum from t") == [{"sum": 6}]


def test_columns_that_another_engine_changes_are_not_misread(freshet):
    freshet.load({"n": 1})
    with freshet.table().update_schema() as update:
        update.update_column("n", doc="a comment changes nothing")
    freshet.load({"n": 2, "m": 1})
    with freshet.table().update_schema() as update:
        update.add_column("theirs", StringType())
    assert "another engine has changed the columns" in freshet.load({"ours": 1}, status=1)
    assert "another engine has changed the columns" in freshet.run("sql", "select * from t", status=1)


def test_a_table_that_freshet_did_not_make_is_left_alone(freshet, tmp_path):
    freshet.load({"event_name": "other"})
    theirs = freshet.catalog.create_table(
        "events.t", freshet.table("events.other").schema(), location=str(freshet.data / "theirs")
    )
    assert "Freshet did not make it" in freshet.load({"n": 1}, status=1)
    freshet.run("drop", "t", "--yes")
    assert freshet.table().metadata_location == theirs.metadata_location
