"""Rows through one in-memory shard, beside an empty gRPC handler with the same messages.

python -m loadtests.wire
"""

import statistics
import sys
import time
from collections.abc import Callable

import numpy as np

from embedserve import Client, Table, tune_allocator
from embedserve.cluster.local import LocalServer
from embedserve.core.dtypes import Keys
from embedserve.core.limits import DEFAULT_WINDOW
from embedserve.core.reads import Read
from embedserve.core.tickets import Push
from embedserve.core.updates import Operation, Update
from embedserve.wire.lookups import encode_lookup
from embedserve.wire.pushes import encode_push
from loadtests.durability.batches import DIM, ROWS
from loadtests.peers.empty_grpc import EmptyStream, empty_server
from loadtests.report import Report

KEY_COUNT = 5_000_000
_BATCHES, _ROUNDS, _FEW = 300, 9, 128
_ONES = np.ones((ROWS, DIM), np.float32)


def main() -> int:
    tune_allocator()
    report = Report("wire", keys=KEY_COUNT, rows=ROWS, dim=DIM, rounds=_ROUNDS)
    batches = list(np.random.default_rng(0).integers(KEY_COUNT, size=(_BATCHES, ROWS)))
    with (
        LocalServer("--shards", "1", "--in-memory") as server,
        empty_server() as empty,
        Client(server.address) as client,
    ):
        table = client.create_table("wire", DIM)
        _push(table, np.array_split(np.arange(KEY_COUNT), -(-KEY_COUNT // ROWS)))
        few = [keys[:_FEW] for keys in batches]
        message = encode_push(1, Push([Update(table.definition, Operation.ADD, batches[0], _ONES)]))
        pushes = EmptyStream(empty, reply_bytes=2)
        rows = [
            _compare(
                "streamed push",
                ROWS,
                lambda: _push(table, batches),
                lambda: pushes.exchange([message] * _BATCHES, DEFAULT_WINDOW),
            ),
            _compare_lookups(table, batches, empty),
            _compare_lookups(table, few, empty),
        ]
        pushes.close()
        counts = 1 + _ROUNDS * np.bincount(np.concatenate(batches))
        if not all((table.get(keys) == counts[keys, None]).all() for keys in batches):
            sys.exit("the table does not hold what was pushed")
    report.table("medians of interleaved rounds", rows)
    report.at_least("streamed push over the empty handler", float(rows[0]["ratio"]), 0.5)
    return report.finish()


def _push(table: Table, batches: list[Keys]) -> None:
    with table.writer() as writer:
        for keys in batches:
            writer.add(keys, _ONES[: len(keys)])


def _compare_lookups(table: Table, batches: list[Keys], empty: str) -> dict[str, str | float]:
    def look_up() -> None:
        for keys in batches:
            table.get(keys)

    rows, request = len(batches[0]), encode_lookup(1, [Read(table.definition, batches[0])])
    stream = EmptyStream(empty, reply_bytes=rows * DIM * 4)
    try:
        name = "lookup, one at a time"
        return _compare(name, rows, look_up, lambda: stream.exchange([request] * _BATCHES, 1))
    finally:
        stream.close()


def _compare(
    name: str, rows: int, ours: Callable[[], None], empty: Callable[[], None]
) -> dict[str, str | float]:
    rounds = [(_seconds_a_batch(ours), _seconds_a_batch(empty)) for _ in range(_ROUNDS)]
    ours_s, empty_s = map(statistics.median, zip(*rounds, strict=True))
    return {
        "call": f"{name}, {rows} rows",
        "ms a call": 1e3 * ours_s,
        "million rows/s": rows / ours_s / 1e6,
        "empty, million rows/s": rows / empty_s / 1e6,
        "ratio": statistics.median(empty_s / ours_s for ours_s, empty_s in rounds),
    }


def _seconds_a_batch(run: Callable[[], None]) -> float:
    start = time.perf_counter()
    run()
    return (time.perf_counter() - start) / _BATCHES


if __name__ == "__main__":
    sys.exit(main())
