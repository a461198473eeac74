"""How soon a follower's readers see a push, and what the change feed costs the primary.

python -m loadtests.freshness
"""

import statistics
import sys
import tempfile
import time
from contextlib import ExitStack

import numpy as np

from embedserve import Client, Table, tune_allocator
from embedserve.cluster.local import LocalServer
from embedserve.core.dtypes import Array, Keys
from loadtests.bench.pusher import pusher
from loadtests.report import Report

_ROWS, _DIM, _BATCH = 500_000, 64, 4_096
# Short turns, so that a checkpoint slows both tables alike.
_TURNS, _TURN_S = 120, 0.04
_LOAD_S, _MARKER_PERIOD_S = 20, 0.02
_MARKER = _ROWS  # a key that the load leaves alone


def main() -> int:
    tune_allocator()
    report, random = Report("freshness", rows=_ROWS, dim=_DIM, shards=1), np.random.default_rng(0)
    batches = random.integers(0, _ROWS, (256, _BATCH))
    values = np.full((_BATCH, _DIM), 1e-3, np.float32)
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        primary = stack.enter_context(LocalServer("--shards", "1", "--data-dir", f"{folder}/a"))
        client = stack.enter_context(Client(primary.address))
        table, capacity = _costs(report, client, batches, values)
        flags = "--follow", primary.address, "--shards", "1", "--data-dir", f"{folder}/b"
        follower = stack.enter_context(LocalServer(*flags))
        copy = stack.enter_context(Client(follower.address)).table(table.name)
        load = stack.enter_context(pusher(primary.address, table.name))
        load.start(batches, values, 10 / capacity)
        delays_ms = _delays_ms(table, copy)
        count, seconds = load.stop()
        time.sleep(1)
        is_equal = copy.digest() == table.digest()
    p50, p99 = np.quantile(delays_ms, [0.5, 0.99])
    row = {"capacity, rows/s": capacity * _BATCH, "load, rows/s": count * _BATCH / seconds}
    row |= {"samples": len(delays_ms), "p50 ms": p50, "p99 ms": p99, "most ms": max(delays_ms)}
    report.table("from an acknowledgement to the follower's readers", [row])
    report.at_most("p99, ms", p99, 100)
    report.at_least("load over capacity", count / seconds / capacity, 0.099)
    report.at_least("digests are equal", is_equal, 1)
    return report.finish()


def _costs(report: Report, client: Client, batches: Keys, values: Array) -> tuple[Table, float]:
    """Of a consumer that has come and gone. Returns its table, and the pushes per second."""
    tables, sizes = [], [0]
    for name in ("never consumed", "once consumed"):
        tables.append(table := client.create_table(name, _DIM))
        if name == "once consumed":
            list(table.changes())
        table.set(np.arange(_ROWS), np.zeros((_ROWS, _DIM), np.float32))
        sizes.append(client.status().shards[0].size_bytes)
    never_bytes, once_bytes = np.diff(sizes) / _ROWS
    rows = [{"": "bytes per row", "never consumed": never_bytes, "once consumed": once_bytes}]
    report.at_most("bytes per row, once consumed", round(once_bytes - never_bytes, 2), 8)
    for size in (1, _BATCH):
        rates: dict[str, list[float]] = {table.name: [] for table in tables}
        for turn in range(_TURNS):
            for table in tables[:: 1 if turn % 2 else -1]:
                rates[table.name].append(_push_rate(table, batches[:, :size], values[:size]))
        means = {name: statistics.mean(each) for name, each in rates.items()}
        rows.append({"": f"pushes of {size} rows per second", **means})
        never, once = rates.values()
        cost = statistics.median(np.divide(never, once)) - 1
        report.at_most(f"cost to a push of {size} rows, once consumed", cost, 0.05)
    report.table("the feed without a consumer", rows)
    tables[0].drop()
    return tables[1], means["never consumed"]


def _push_rate(table: Table, batches: Keys, values: Array) -> float:
    count, began_s = 0, time.perf_counter()
    with table.writer() as writer:
        while time.perf_counter() - began_s < _TURN_S:
            writer.add(batches[count % len(batches)], values)
            count += 1
    return count / (time.perf_counter() - began_s)


def _delays_ms(table: Table, copy: Table) -> list[float]:
    """Markers are pushed at a steady pace, so that a stall counts for each one that it holds up."""
    acknowledged_s: list[float] = []
    delays_ms: list[float] = []
    began_s = time.perf_counter()
    marker_count = int(_LOAD_S / _MARKER_PERIOD_S)
    while len(delays_ms) < marker_count:
        due_count = (time.perf_counter() - began_s) / _MARKER_PERIOD_S
        if len(acknowledged_s) < min(due_count, marker_count):
            table.set([_MARKER], np.full((1, _DIM), len(acknowledged_s) + 1, np.float32))
            acknowledged_s.append(time.perf_counter())
        seen = int(copy.get([_MARKER])[0, 0])
        seen_s = time.perf_counter()
        delays_ms += [1e3 * (seen_s - each) for each in acknowledged_s[len(delays_ms) : seen]]
        time.sleep(0.002)
    return delays_ms


if __name__ == "__main__":
    sys.exit(main())
