import itertools
import json
import re
import subprocess
import sys
import time
from dataclasses import replace

import numpy as np
import pytest

from embedserve import Client, PermissionDenied, Table, Unavailable
from embedserve.loadtest import Trial
from embedserve.loadtest.latencies import Latencies
from embedserve.loadtest.pacing import Clock
from embedserve.loadtest.scratch import PROJECTION, Scratch
from embedserve.loadtest.traffic import Traffic

SMALL = "loadtest --keys 500 --batch 64 --dim 5 --duration 0.15 --warmup 0.02"


def scratch_tables(client):
    return [table.name for table in client.list_tables() if table.name.startswith("loadtest-")]


@pytest.fixture
def loadtest(cli, client, monkeypatch):
    """The clock moves 2 ms each time it is read, so a run has as many requests on any host."""
    ticks = itertools.count()
    monkeypatch.setattr(Clock, "now", lambda _: 0.002 * next(ticks))
    yield lambda flags="": cli(*f"{SMALL} {flags}".split())
    assert scratch_tables(client) == []


@pytest.mark.parametrize(
    ("flags", "operation"),
    [
        ("--workload push --dtype bfloat16 --distribution zipf --window 8", "push"),
        ("--workload push --dtype int32 --gateway --deterministic --keys 1", "push"),
        ("--workload lookup --read-share 0 --gateway", "lookup"),
        ("--workload mixed --dtype float16 --distribution zipf --deterministic", "push"),
        ("--workload projection --dtype bfloat16 --distribution zipf --dim 300", "push"),
        ("--workload projection --read-share 1", "lookup_projected"),
        ("--workload gradients --dtype bfloat16 --distribution zipf --window 4", "gradients"),
        ("--workload pooled --bag-size 7 --gateway --dtype float16", "pool"),
        ("--workload training --bag-size 5 --dtype bfloat16 --distribution zipf", "bag_gradients"),
        ("--workload training --deterministic --read-share 1 --bag-size 1000", "pool"),
    ],
)
def test_workloads_verify(loadtest, flags, operation):
    report = loadtest(f"{flags} --json").json
    assert (report["verified"], report["shards"]) == (True, 3)
    assert report["route"] == ("gateway" if "--gateway" in flags else "direct")
    assert report["mode"] == ("deterministic" if "--deterministic" in flags else "fast")
    measured = report["operations"][operation]
    assert 0 < measured["p50_ms"] <= measured["p99_ms"] <= measured["p999_ms"] <= measured["max_ms"]


@pytest.mark.parametrize("flags", ["", "--window 4", "--rate 100", "--rate 100 --poisson"])
def test_the_rows_reported_are_the_rows_that_the_server_counted(loadtest, client, flags):
    def pushed():
        return sum(shard.rows_pushed for shard in client.status().shards)

    before = pushed()
    report = loadtest(f"--warmup 0 --json {flags}").json
    assert pushed() - before == 500 + report["total"]["rows"]
    if "--rate" in flags:
        assert report["total"]["requests"] + report["unsent"] == 15


def test_the_text_report_and_the_progress_bar(loadtest, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    outcome = loadtest("--workload mixed")
    assert "p99.9" in outcome.out and "all 500 rows are exactly as sent" in outcome.out
    assert "measuring" in outcome.err


@pytest.mark.parametrize(
    ("corrupt", "difference"),
    [
        (lambda table: table.add_elements([499], [4], [2**-8]), "wrong rows: 1 (key 499 has"),
        (lambda table: table.delete([7]), "key 7 has no row"),
        (lambda table: table.set([-1], np.zeros((1, 5))), "501 rows; expected 500"),
        (lambda table: table.set_projection(PROJECTION, np.ones((5, 32))), "wrong projected rows"),
    ],
)
def test_a_table_that_another_client_corrupts_fails_the_run(
    loadtest, client, monkeypatch, corrupt, difference
):
    verify = Scratch.verify

    def corrupt_and_verify(scratch, advance):
        corrupt(client.table(scratch.table.name))
        return verify(scratch, advance)

    monkeypatch.setattr(Scratch, "verify", corrupt_and_verify)
    outcome = loadtest("--workload projection --json")
    assert difference in outcome.complaint
    assert json.loads(outcome.out)["verified"] is False


def test_wrong_sums_of_right_rows_fail_the_run(loadtest, monkeypatch):
    pool = Table.pool
    monkeypatch.setattr(Table, "pool", lambda *arguments: pool(*arguments, mode="mean"))
    assert "sent: wrong pooled rows" in loadtest("--workload pooled").complaint


def test_training_needs_floats(loadtest):
    assert "needs a float dtype" in loadtest("--workload pooled --dtype int32").complaint


def test_one_failing_worker_ends_the_run(loadtest, monkeypatch):
    pushes = Traffic.pushes

    def failing(traffic, worker):
        if worker == 2:
            raise Unavailable("shard 1 is down")
        yield from pushes(traffic, worker)

    monkeypatch.setattr(Traffic, "pushes", failing)
    assert "shard 1 is down" in loadtest("--warmup 0 --duration 1e6").complaint


def test_a_table_that_cannot_be_dropped_does_not_hide_why_the_run_failed(loadtest, monkeypatch):
    def refuse(call):
        def refusing(*_, **__):
            raise PermissionDenied(f"{call} is not allowed")

        monkeypatch.setattr(Client, call, refusing)

    refuse("create_table")
    refuse("drop_table")
    assert "create_table is not allowed; the scratch table" in loadtest().complaint


def test_a_terminated_run_drops_its_table(server, client):
    def reads():
        return sum(shard.rows_read for shard in client.status().shards)

    before = reads()
    words = f"{SMALL} --workload mixed --duration 200 --address {server.address}".split()
    command = [sys.executable, "-m", "embedserve", *words]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
        while reads() == before and process.poll() is None:
            time.sleep(0.05)
        during = scratch_tables(client)
        process.terminate()
        assert (process.stderr.read(), process.wait()) == (b"", 130)
    assert len(during) == 1 and scratch_tables(client) == []


@pytest.fixture
def shape(tmp_path):
    path = tmp_path / "<i>&.toml"
    table = "name = '<script>'\nrows = 200\ndim = 4\nbatch = 12\nbag_size = 3"
    path.write_text(f"read_share = 0.5\n[[table]]\n{table}")
    return path


def test_several_processes_share_the_rate_and_are_verified_together(cli, shape):
    flags = ("--processes", 2, "--concurrency", 1, "--rate", 100, "--duration", 0.4)
    report = cli("loadtest", "--shape", shape, *flags, "--warmup", 0.05, "--json").json
    assert report["verified"] and report["total"]["requests"] + report["unsent"] == 40
    assert report["operations"]["push"]["rows"] == 12 * report["operations"]["push"]["requests"]


def test_a_search_shows_its_curve_as_text_and_on_a_page(cli, shape, tmp_path, monkeypatch):
    monkeypatch.setattr(Trial, "keeps", lambda trial, _: trial.rate < 60)
    monkeypatch.setattr(Latencies, "total", total_with(requests_per_s=100))
    path, flags = tmp_path / "report.html", ("--p99-under", "0.5s", "--duration", 0.03)
    text = cli("loadtest", "--shape", shape, *flags, "--warmup", 0, "--report", path).text
    rate = re.search(r"([\d.]+) requests/s with p99 under 500 ms", text)[1]
    assert 54 < float(rate) < 60 and re.search(r"\n +100 .* no +[█#]", text)
    assert "too few for a steady p99" in text
    page = path.read_text()
    assert f"{rate} requests/s with p99 under 500 ms</h1>" in page and page.count("<svg") == 2
    assert "&lt;script&gt;" in page and "&lt;i&gt;&amp;" in page and "shard 2" in page
    assert not re.search(r"<script|<i>|https?:|src=|url\(|@import", page)


def total_with(**fixed):
    total = Latencies.total
    return lambda *arguments: replace(total(*arguments), **fixed)


@pytest.mark.parametrize(
    ("rate_factor", "p99_factor", "complaint"),
    [(0.001, 1000, None), (1000, 1000, "requests/s"), (0.001, 0.0001, "push p99 ms")],
)
def test_compare_fails_on_a_regression_only(loadtest, tmp_path, rate_factor, p99_factor, complaint):
    """The earlier run is as the released version printed it, and as PowerShell saves that."""
    old = loadtest("--json").json
    old = {
        "settings": {"keys": 500, "batch": 64, "dim": 5},
        "total": {"requests_per_s": old["total"]["requests_per_s"] * rate_factor},
        "operations": {"push": {"p50_ms": 1e6, "p99_ms": old["total"]["p99_ms"] * p99_factor}},
    }
    (tmp_path / "old.json").write_text(json.dumps(old), encoding="utf-16")
    outcome = loadtest(f"--compare {tmp_path}/old.json")
    assert ("REGRESSION" in outcome.out) == bool(complaint)
    assert outcome.complaint.endswith(f"old.json: {complaint}") if complaint else outcome.text


def test_compare_refuses_a_run_of_another_kind(loadtest, tmp_path):
    (tmp_path / "old.json").write_text(loadtest("--json").text)
    assert (
        "another dim: 5, and now 6" in loadtest(f"--compare {tmp_path}/old.json --dim 6").complaint
    )
    other_route = loadtest(f"--compare {tmp_path}/old.json --gateway")
    assert "another route: direct, and now gateway" in other_route.complaint
    document = '{"settings": {}, "total": {"requests_per_s": %s}, "operations": {}}'
    for text in ("[]", *(document % figure for figure in ("NaN", "-1", "true", '"1.234"'))):
        (tmp_path / "old.json").write_text(text)
        assert "not what `loadtest --json`" in loadtest(f"--compare {tmp_path}/old.json").complaint


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--shape dlrm --read-share 0.5", "takes the place of --read-share"),
        ("--shape dlmr", "the shipped ones are dlrm, two-tower"),
        ("--replay trace.parquet", "needs a shape"),
        ("--max-rows 5", "needs --shape"),
        ("--p99-under 10", "a time such as 10ms"),
        ("--p99-under 0ms", "p99-under must be from"),
        ("--p99-under 1ms --rate 5", "cannot be given one"),
        ("--poisson", "need a rate"),
        ("--processes 32", "at most 127"),
        ("--report absent/page.html", "an existing folder"),
    ],
)
def test_flags_that_make_no_sense_are_refused_before_any_call(offline, flags, complaint):
    assert complaint in offline("loadtest", *flags.split()).complaint


def test_a_primary_is_no_follower(loadtest, server):
    assert "is not a follower" in loadtest(f"--follower {server.address}").complaint
