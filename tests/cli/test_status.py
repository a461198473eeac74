import io
import json
import re
import time
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from rich.console import Console

from embedserve import Client, ShardStatus, Status
from embedserve.cli import output, status
from embedserve.cli.output import age_text, size_text
from embedserve.cli.rate_tables import PROCESS_HEADINGS, process_rows
from embedserve.cli.status import Rates
from embedserve.client.rates import ProcessRates, process_rates, table_rates
from embedserve.core.activity import Activity, ProcessActivity, TableActivity
from embedserve.core.hashing import shard_of


def test_json_describes_every_shard(cli, new_table):
    before = sum(shard["rows"] for shard in cli("status", "--json").json["shards"])
    new_table(dim=1).set(np.arange(100), np.ones((100, 1)))
    shards = cli("status", "--json").json["shards"]
    assert [(shard["id"], shard["up"]) for shard in shards] == [(0, True), (1, True), (2, True)]
    assert all(shard["node"] and shard["device"] and shard["size_bytes"] for shard in shards)
    assert sum(shard["rows"] for shard in shards) == before + 100
    text = cli("status").text
    assert "3 of 3 shards up" in text
    assert all(str(shard["pid"]) in text for shard in shards)


def test_watch_counts_rows_between_reports_even_of_a_dropped_table(cli, new_table, monkeypatch):
    def work(_seconds):
        table = new_table(dim=1)
        table.add(np.arange(600), np.ones((600, 1)))
        table.get(np.arange(60))
        table.drop()

    monkeypatch.setattr(
        status, "time", SimpleNamespace(monotonic=iter([5, 7]).__next__, sleep=work)
    )
    first, second = map(
        json.loads, cli("status", "--watch", "--count", 2, "--json").text.splitlines()
    )
    assert {shard["rows_pushed_per_s"] for shard in first["shards"]} == {None}
    assert sum(shard["rows_pushed_per_s"] for shard in second["shards"]) == 300
    assert sum(shard["rows_read_per_s"] for shard in second["shards"]) == 30


def test_watch_shows_misses_latency_balance_and_the_last_write(cli, new_table, monkeypatch):
    table, idle = new_table(dim=1), new_table(dim=1)
    table.set([7], [[1]])

    def work(_seconds):
        table.get([7, 7, 7, 7, 7, 7, 7, 7, 7, 8])

    monkeypatch.setattr(status, "time", SimpleNamespace(**vars(time) | {"sleep": work}))
    lines = cli("status", "--watch", "--count", 2, "--json").text.splitlines()
    first, second = map(json.loads, lines)
    assert first["process_rates"] == []
    tables = {each["name"]: each for each in second["table_rates"]}
    assert tables[table.name]["missed_share"] == 0.1
    assert 0 <= tables[table.name]["last_write_age_s"] < 60
    assert (tables[idle.name]["missed_share"], tables[idle.name]["last_write_age_s"]) == (
        None,
        None,
    )
    busiest = max(second["process_rates"], key=lambda each: each["rows_read_per_s"])
    assert busiest["name"] == f"shard {shard_of(np.array([7]), 3)[0]}"
    assert busiest["lookup_p99_ms"] > 0 and busiest["push_p99_ms"] is None
    assert 0 < busiest["size_bytes"] < busiest["memory_limit_bytes"]
    text = cli("status", "--watch", "--count", 2).text
    assert re.search(rf"{table.name} .* 10\.0% .* s ago", text) and "gateway" in text


def test_rates_of_a_process_and_their_absence_across_its_restart():
    counts = {"lookups": [0, 0, 0], "pushes": [5, 0, 0]}
    old = ProcessActivity("0", "a", uptime_s=10, busy_s=1, rows_read=100, **counts)
    new = replace(old, uptime_s=12, busy_s=2, rows_read=300, rows_missed=50, lookups=[98, 2, 0])

    def activity(process):
        return Activity(0, [process], [TableActivity("t", 1, process.rows_read)], [0.001, 0.002])

    (rates,) = process_rates(activity(old), activity(new))
    assert (rates.requests_per_s, rates.busy_share, rates.missed_share) == (50, 0.5, 0.25)
    assert (rates.lookup_p99_ms, rates.push_p99_ms) == (2, None)
    assert table_rates(activity(old), activity(new))[0].rows_read_per_s == 100
    restarted = activity(replace(new, run="b"))
    assert process_rates(activity(old), restarted) == []
    assert table_rates(activity(old), restarted)[0].rows_read_per_s is None


def test_watch_draws_on_a_terminal(cli, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    assert "pushed/s" in cli("status", "--watch", "--count", 2, "--interval", 0.01).text


def test_a_busy_shards_figures_fit_into_80_columns(monkeypatch):
    out = Console(width=80, file=io.StringIO())
    monkeypatch.setattr(output, "console", lambda: out)
    busy = ProcessRates("shard 10", 25_000, 0.125, 12.5, 1e7, 1e6, 0.15, 0, 1, 1.2, 2**39, 9, 10)
    out.print(output.grid(PROCESS_HEADINGS, process_rows([busy])))
    assert len(out.file.getvalue().splitlines()) == 2


@pytest.mark.parametrize("change", [{"up": False}, {"pid": 2}, {"rows_pushed": 0}])
def test_there_is_no_rate_across_a_restart(change):
    before = ShardStatus(0, up=True, pid=1, rows_pushed=10)
    assert Rates.between(before, replace(before, **change), 1) == (None, None)


def test_a_shard_that_is_down_says_why(offline, monkeypatch):
    report = Status("1", [ShardStatus(0, up=False, problem="lost [/t]")], 0, False)
    monkeypatch.setattr(Client, "status", lambda _: report)
    text = offline("status").text
    assert "0 of 1 shard up" in text and "DOWN" in text and "shard 0: lost [/t]" in text


@pytest.mark.parametrize(("lag_s", "words"), [(1.5, "1.50 s behind"), (None, "not yet caught up")])
def test_a_follower_shows_its_primary_and_its_lag(offline, monkeypatch, lag_s, words):
    report = Status("1", [], 0, False, "follower", lag_s, "primary:1")
    monkeypatch.setattr(Client, "status", lambda _: report)
    assert f"a follower of primary:1, {words}" in offline("status").text
    assert {"role": "follower", "lag_s": lag_s}.items() <= offline("status", "--json").json.items()


def test_sizes_and_ages():
    sizes = [size_text(size) for size in (0, 1023, 1024, 3 * 2**29, 2**50)]
    assert sizes == ["0 B", "1023 B", "1.0 KiB", "1.5 GiB", "1024.0 TiB"]
    ages = [age_text(age) for age in (-1, 119, 120, 7200, 200_000)]
    assert ages == ["0 s ago", "119 s ago", "2 min ago", "2 h ago", "2 d ago"]
