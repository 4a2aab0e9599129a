#!/usr/bin/env python3
"""Measure `freshet serve`, with the load generator and the brokers on the same machine.

    .ci/services kafka,kinesis bench/serve.py WORK [freshness compacting cost singly restart idle kills] [--scale 0.01]

Workloads are made in WORK, and kept. Every case checks what was stored against what was sent.
"""

import argparse
import itertools
import json
import os
import random
import re
import shutil
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from run import HERE, check, make_workload, sql
from served import Client, Server, Stream, Topic, chunks, until

RATE = 200_000
REQUEST_EVENTS = 2000
PROBES_PER_SECOND = 5
clients = threading.local()


def client() -> Client:
    if not hasattr(clients, "own"):
        clients.own = Client()
    own: Client = clients.own
    return own


def lines_of(workload: Path) -> Iterator[bytes]:
    """In about the order that they happened."""
    files = [path.open("rb") for path in sorted((workload / "events").iterdir())]
    return (line for lines in itertools.zip_longest(*files) for line in lines if line)


def truth_of(workload: Path) -> dict[str, dict[str, int]]:
    truth: dict[str, dict[str, int]] = json.loads((workload / "truth.json").read_text())
    return truth


def stamp(seconds: float) -> bytes:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z").encode()


def percentiles(seconds: list[float]) -> str:
    cuts = statistics.quantiles(seconds, n=100, method="inclusive")
    return f"p50 {1000 * cuts[49]:.0f} ms, p99 {1000 * cuts[98]:.0f} ms, max {1000 * max(seconds):.0f} ms (n = {len(seconds)})"


def wait_for_row(count_query: str) -> None:
    until(lambda: client().sql(count_query) == [{"n": 1}], 0.02)


def live_requests(workload: Path) -> Callable[[int, float], tuple[bytes, bytes]]:
    """Makes the body of a numbered request, with new ids and the given time, and 2% more to resend later."""
    new_events = REQUEST_EVENTS * 98 // 100
    distinct = list(dict.fromkeys(itertools.islice(lines_of(workload), 120 * new_events)))[: 100 * new_events]
    blanked = (
        re.sub(rb'"occurred_at":"[^"]*"', b'"occurred_at":"' + (b"~LATE" if number % 100 == 0 else b"~NOW") + b'"', line)
        for number, line in enumerate(b'{"event_id":"~ID' + line[21:] for line in distinct)
    )
    templates = [b"".join(chunk) for chunk in chunks(blanked, new_events)]

    def make(number: int, now: float) -> tuple[bytes, bytes]:
        body = templates[number % len(templates)].replace(b"~ID", b"%08x" % number)
        body = body.replace(b"~NOW", stamp(now)).replace(b"~LATE", stamp(now - random.uniform(0, 600)))
        return body, body[: -len(body.split(b"\n", REQUEST_EVENTS - new_events)[-1])]

    return make


def offer_load(args: argparse.Namespace, seconds: int) -> dict[float, float]:
    """Returns how long each probe took to be visible, by when it was due. Times count from then, so a
    server that falls behind cannot slow the load."""
    make = live_requests(make_workload(args.work, "200"))
    totals = "select coalesce(sum(rows), 0) as rows, coalesce(sum(duplicates), 0) as duplicates from system.tables"
    server = Server(args.freshet, args.out)
    server.logged("listening")
    [before] = client().sql(totals)
    acknowledged: list[float] = []
    visible: dict[float, float] = {}
    retries: list[int] = []

    def send(body: bytes, due: float, probe: dict[str, str] | None) -> None:
        retries.append(client().send(body))
        acknowledged.append(time.time() - due)
        if probe:
            where = f"occurred_at >= '{probe['occurred_at']}' and event_id = '{probe['event_id']}'"
            wait_for_row(f"select count(*) as n from {probe['event_name']} where {where}")
            visible[due] = time.time() - due

    per_second = RATE // REQUEST_EVENTS
    count, began, resent, memory, sends = seconds * per_second, time.time(), b"", [], []
    with ThreadPoolExecutor(128) as pool:
        for number in range(count):
            due = began + number / per_second
            body, to_resend = make(number, due)
            # Any event of the request, so tables are probed by their share of the load.
            is_probe = number % (per_second // PROBES_PER_SECOND) == 0
            probe = json.loads(random.choice(body.splitlines()[1:100])) if is_probe else None
            time.sleep(max(0, due - time.time()))
            sends.append(pool.submit(send, body + resent, due, probe))
            resent = to_resend
            if number % per_second == 0:
                memory.append(server.resident_mib())
    for sent in sends:
        sent.result()
    cores = server.cpu_seconds() / (time.time() - began)
    server.stop()
    [after] = sql(args.freshet, server.data, totals)
    if [after[key] - before[key] for key in after] != [
        count * REQUEST_EVENTS * 98 // 100,
        (count - 1) * REQUEST_EVENTS * 2 // 100,
    ]:
        sys.exit(f"the tables held {before}, and now hold {after}")
    print(f"send to acknowledgement: {percentiles(acknowledged)}; {sum(retries)} retries")
    print(f"send to visible in SQL: {percentiles(list(visible.values()))}")
    peaks = [f"{max(memory[start : start + 60]):.0f}" for start in range(0, len(memory), 60)]
    print(f"cores: {cores:.2f}; peak MiB in each minute: {', '.join(peaks)}")
    return visible


def freshness(args: argparse.Namespace) -> None:
    offer_load(args, args.seconds)


def compacting(args: argparse.Namespace) -> None:
    """The server starts on 40 million events that are not compacted."""
    workload = make_workload(args.work, "1", 10)
    subprocess.run(
        [args.freshet, "ingest", workload / "events", "--data", args.out / "freshet-data"], stdout=subprocess.DEVNULL, check=True
    )
    os.sync()
    visible = offer_load(args, 150)
    entries = map(json.loads, (args.out / "log").read_text().splitlines())
    steps = [entry for entry in entries if entry["message"] == "compact" and entry["partition"].startswith("2026-03-02")]
    ended = datetime.fromisoformat(steps[-1]["timestamp"]).timestamp()
    during = percentiles([seconds for due, seconds in visible.items() if due < ended])
    print(f"while {sum(step['rows'] for step in steps):,} rows were compacted, in {ended - min(visible):.0f} s: {during}")


def file_cpu_seconds(args: argparse.Namespace, workload: Path, folder: str = "events", is_piped: bool = False) -> float:
    cat: list[str | Path] = ["cat", *sorted((workload / folder).iterdir())]
    subprocess.run(cat, stdout=subprocess.DEVNULL, check=True)
    data = args.out / "freshet-data"
    command = [args.freshet, "ingest", "-" if is_piped else workload / folder, "--data", data]
    with subprocess.Popen(cat if is_piped else ["true"], stdout=subprocess.PIPE) as pipe:
        _, status, usage = os.wait4(subprocess.Popen(command, stdin=pipe.stdout, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        sys.exit(f"failed: {command}")
    check(args.freshet, data, truth_of(workload))
    return usage.ru_utime + usage.ru_stime


def served_cpu_seconds(args: argparse.Namespace, workload: Path, config: str, load: Callable[[], object]) -> float:
    """Without compaction, which `freshet ingest` does not do either."""
    server = Server(args.freshet, args.out, f'upkeep.scheduler = "external"\n{config}')
    server.logged("listening")
    load()
    seconds = server.stop()
    check(args.freshet, server.data, truth_of(workload))
    return seconds


def compare(args: argparse.Namespace, events: int, ways: dict[str, Callable[[], float]]) -> None:
    """The ways take turns, and the first is what the others are compared with."""
    seconds: dict[str, list[float]] = {way: [] for way in ways}
    for _, way in itertools.product(range(args.runs), ways):
        shutil.rmtree(args.out, ignore_errors=True)
        os.sync()
        seconds[way].append(ways[way]())
    base = statistics.median(next(iter(seconds.values())))
    for way, own in seconds.items():
        median = statistics.median(own)
        print(
            f"| {events:,} | {way} | {median:.2f} ({min(own):.2f}-{max(own):.2f}) | {events / median:,.0f} | {base / median:.0%} |"
        )


def has_read(records: int) -> Callable[[], None]:
    return lambda: until(lambda: client().total("freshet_records_total") >= records, 0.5)


def http_cpu_seconds(args: argparse.Namespace, workload: Path, request_events: int = REQUEST_EVENTS) -> float:
    bodies = [b"".join(chunk) for chunk in chunks(lines_of(workload), request_events)]

    def post_all() -> None:
        with ThreadPoolExecutor(32) as pool:
            list(pool.map(lambda body: client().send(body), bodies))

    return served_cpu_seconds(args, workload, "", post_all)


def count_lines(workload: Path) -> int:
    return sum(1 for _ in lines_of(workload))


def gzipped(workload: Path) -> str:
    if not (workload / "gzip").exists():
        shutil.copytree(workload / "events", workload / "packing", dirs_exist_ok=True)
        subprocess.run(["gzip", "-1", "--force", "--recursive", workload / "packing"], check=True)
        (workload / "packing").rename(workload / "gzip")
    return "gzip"


def cost(args: argparse.Namespace) -> None:
    workload, topic = make_workload(args.work, "200", args.scale), Topic()
    events = count_lines(workload)
    topic.put(lines_of(workload))
    ways: dict[str, Callable[[], float]] = {
        "File": partial(file_cpu_seconds, args, workload),
        "Gzip": partial(file_cpu_seconds, args, workload, gzipped(workload)),
        "Standard input": partial(file_cpu_seconds, args, workload, is_piped=True),
        "HTTP": partial(http_cpu_seconds, args, workload),
        "Kafka": partial(served_cpu_seconds, args, workload, topic.config, has_read(events)),
    }
    compare(args, events, ways)


def singly(args: argparse.Namespace) -> None:
    """On fewer events, because a client that sends them one by one is slow, and so is Kinesis's stand-in."""
    for scale, together in [(0.005, 1), (0.1, 100)]:
        workload, stream = make_workload(args.work, "200", scale * args.scale), Stream()
        events = count_lines(workload)
        stream.put(lines_of(workload), together)
        ways: dict[str, Callable[[], float]] = {
            "File": partial(file_cpu_seconds, args, workload),
            f"HTTP, {together} a request": partial(http_cpu_seconds, args, workload, together),
            f"Kinesis, {together} a record": partial(served_cpu_seconds, args, workload, stream.config, has_read(events)),
        }
        compare(args, events, ways)


def restart(args: argparse.Namespace) -> None:
    workload, topic = make_workload(args.work, "200", 1.25), Topic()
    lines = lines_of(workload)
    topic.put(itertools.islice(lines, 1000))
    server = Server(args.freshet, args.out, topic.config)
    has_read(1000)()
    server.kill()
    topic.put(lines)
    shutil.copytree(args.out, args.work / "stopped", dirs_exist_ok=True)
    for turn in range(args.runs):
        shutil.rmtree(args.out)
        shutil.copytree(args.work / "stopped", args.out)
        server = Server(args.freshet, args.out, topic.config)
        connected = server.logged("connected")
        # In the heaviest table, which has the most unpublished rows to look through.
        topic.put([json.dumps({"event_name": "ride_requested", "event_id": f"new-{turn}"}).encode()])
        query = f"select count(*) as n from ride_requested where event_id = 'new-{turn}'"
        wait_for_row(query)
        seen, stored = time.time(), client().total("freshet_records_total")
        has_read(5_000_000 - 1000 + turn + 1)()
        filled = time.time()
        server.stop()
        check(args.freshet, server.data, truth_of(workload))
        print(
            f"visible {seen - connected:.2f} s after connecting and {seen - server.started:.2f} s after the start, "
            f"with {stored:,.0f} records stored; all were after {filled - server.started:.1f} s"
        )
    shutil.rmtree(args.work / "stopped")


def idle(args: argparse.Namespace) -> None:
    file_cpu_seconds(args, make_workload(args.work, "2000"))
    subprocess.run([args.freshet, "compact"], cwd=args.out, stdout=subprocess.DEVNULL, check=True)
    for sources, config in [("HTTP", ""), ("HTTP and Kafka", Topic().config)]:
        server = Server(args.freshet, args.out, config)
        until(lambda: client().sql("select count(*) as n from system.hours where not complete") == [{"n": 0}], 5)
        time.sleep(20)
        before = server.cpu_seconds()
        time.sleep(60)
        print(f"2,000 tables, {sources}: {(server.cpu_seconds() - before) / 60:.2%} of a core, {server.resident_mib():.0f} MiB")
        server.stop()


def kills(args: argparse.Namespace) -> None:
    """No event has an id, so deduplication cannot hide one that is stored twice."""
    topic, numbers, is_done = Topic(), itertools.count(), threading.Event()
    config = f'publish_interval = "500ms"\n{topic.config}'

    def load(send: Callable[[int, list[bytes]], object]) -> None:
        while not is_done.wait(0.05):
            first = 1000 * next(numbers)
            send(first, [b'{"event_name":"t%d","n":%d}\n' % (n % 20, n) for n in range(first, first + 1000)])

    def post(first: int, lines: list[bytes]) -> int:
        return client().send(b"".join(lines), {"Idempotency-Key": str(first)})

    with ThreadPoolExecutor() as pool:
        loads = [pool.submit(load, send) for send in [post, post, post, lambda _, lines: topic.put(lines)]]
        for _ in range(100):
            server = Server(args.freshet, args.out, config)
            time.sleep(random.uniform(0, 2))
            server.kill()
        server = Server(args.freshet, args.out, config)
        is_done.set()
        for loading in loads:
            loading.result()
    sent = 1000 * next(numbers)
    everything = " union all ".join(f"select n from t{table}" for table in range(20))
    server.logged("connected")
    until(
        lambda: (
            client().sql(f"select count(distinct n) as n from ({everything})") == [{"n": sent}]
            or time.time() - server.started > 120
        ),
        2,
    )
    server.stop()
    [found] = sql(args.freshet, server.data, f"select count(*) as rows, count(distinct n) as different from ({everything})")
    print(f"100 kills: {sent:,} events sent, {sent - found['different']} lost, {found['rows'] - found['different']} doubled")


def main() -> None:
    cases = {case.__name__: case for case in [freshness, compacting, cost, singly, restart, idle, kills]}
    cli = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    cli.add_argument("work", type=lambda path: Path(path).resolve())
    cli.add_argument("cases", nargs="*", default=list(cases))
    cli.add_argument("--freshet", type=Path, default=HERE.parent / "target/release/freshet")
    cli.add_argument("--runs", type=int, default=3)
    cli.add_argument("--scale", type=float, default=1, help="multiplies the number of events, for cost")
    cli.add_argument("--seconds", type=int, default=600, help="of load, for freshness")
    args = cli.parse_args()
    args.out = args.work / "out"
    for case in args.cases:
        shutil.rmtree(args.out, ignore_errors=True)
        print(f"## {case}", flush=True)
        cases[case](args)
    shutil.rmtree(args.out)


if __name__ == "__main__":
    main()
