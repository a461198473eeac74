"""What it costs a shard to count misses, note last writes, sample keys and keep finer latencies.

python -m loadtests.measuring_cost

One shard, in this process, answers encoded requests. In alternate rounds it has a meter and latency
buckets without all that, so nothing else differs, not even the layout of memory. There is no
socket, whose time would make the share look smaller.
"""

import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import cycle, islice
from typing import Any, NamedTuple

import numpy as np

from embedserve import tune_allocator
from embedserve.cluster.devices import choose_here
from embedserve.core.bags import Bags
from embedserve.core.definition import TableDefinition
from embedserve.core.histogram import Histogram
from embedserve.core.reads import Read
from embedserve.core.tickets import Push
from embedserve.core.updates import Operation, Update
from embedserve.engine.meter import Meter
from embedserve.engine.settings import EngineSettings
from embedserve.engine.shard import ShardEngine
from embedserve.server.metrics.requests import RequestMetrics
from embedserve.server.rpc.access import Access
from embedserve.server.rpc.context import ServerContext
from embedserve.server.rpc.method import Method
from embedserve.server.rpc.row_service import row_methods
from embedserve.server.rpc.stream import RowStream
from embedserve.server.shard.rows import ShardRows
from embedserve.wire.messages.lookups import encode_lookup
from embedserve.wire.messages.payload import Encoded
from embedserve.wire.messages.pushes import encode_push
from loadtests.keys import uniform
from loadtests.report import Report

_TABLES, _ROWS, _DIM = 26, 50_000, 64
_ROUNDS, _ROUND_S, _DISTINCT_REQUESTS = 200, 0.01, 256
# A sample takes fewer keys the more it has seen. A shard that is 7% busy has seen this much work.
_WARM_UP_S = 3
_MOST_PERCENT = 3


class _Sink:
    """A transport whose client takes every reply at once."""

    unsent_bytes = partial_bytes = replies = 0

    def send_now(self, reply: Encoded) -> bool:
        self.replies += 1
        return True


class _Shard(NamedTuple):
    engine: ShardEngine
    context: ServerContext
    methods: dict[str, Method]


class _PlainMeter(Meter):
    """Counts rows and batches, but no misses, last writes or keys."""

    def pushed(self, update: Update, distinct_keys: int, overflowed_rows: int) -> None:
        rows, counts = len(update.keys), self.rows[update.table.id]
        self.rows_pushed += rows
        counts.pushed_keys.seen += rows
        counts.duplicate += rows - distinct_keys
        counts.overflowed += overflowed_rows
        self.batch_rows[update.operation].observe(rows)
        self.duplicate_ratio.observe(1 - distinct_keys / rows)

    def read(self, read: Read, missed_rows: int) -> None:
        rows = len(read.keys)
        if read.omit_rows:
            return
        self.rows_read += rows
        self.rows[read.table.id].read_keys.seen += rows
        (self._observe_lookup if read.bags is None else self._observe_pool)(rows)

    def _keep_samples(self) -> None:
        pass


class _Side:
    """One way to measure. All sides share the shard, with its plans and buffers."""

    def __init__(self, shard: _Shard, *, is_plain: bool) -> None:
        self._engine, self._context, self._methods = shard
        self._sink, self._meter = _Sink(), _PlainMeter() if is_plain else Meter()
        self._seconds = defaultdict(Histogram) if is_plain else RequestMetrics().seconds

    def seconds_each(self, method: str, requests: Sequence[bytes], count: int) -> float:
        sink: Any = self._sink
        stream, replies = RowStream(self._methods[method], self._context, sink, None), sink.replies
        self._engine.store.measure_with(self._meter)
        self._context.metrics.seconds = self._seconds
        began_s = time.thread_time()
        for request in islice(cycle(requests), count):
            stream.receive_and_advance(request)
        self._meter.count_histograms()
        self._seconds[method].count()
        seconds = time.thread_time() - began_s
        assert sink.replies - replies == count
        return seconds / count


def _filled_shard() -> _Shard:
    engine = ShardEngine.open(EngineSettings(), choose_here("cpu").open())
    for number in range(_TABLES):
        engine.install(engine.store.catalog.create(TableDefinition(str(number), _DIM)), {})
    for table in engine.store.catalog.tables:
        for keys in np.arange(_ROWS).reshape(10, -1):
            ones = np.ones((len(keys), _DIM), np.float32)
            engine.push(Push([Update(table, Operation.SET, keys, ones)]))
    context = ServerContext("0", Access(), engine.settings.limits)
    methods = row_methods(ShardRows(engine, context.metrics))
    return _Shard(engine, context, {method.name: method for method in methods})


def _requests(tables: Sequence[TableDefinition]) -> dict[str, Callable[[], Encoded]]:
    random = np.random.default_rng(0)

    def lookup(table_count: int, size: int, rows: int = _ROWS, **options: Any) -> Encoded:
        some = tables[:table_count]
        return encode_lookup([Read(t, uniform(random, rows, size), **options) for t in some])

    def push(table_count: int, size: int) -> Encoded:
        ones, some = np.ones((size, _DIM), np.float32), tables[:table_count]
        updates = [Update(t, Operation.ADD, uniform(random, _ROWS, size), ones) for t in some]
        return encode_push(Push(updates))

    return {
        "lookup of 1": lambda: lookup(1, 1),
        "lookup of 1, half missed": lambda: lookup(1, 1, 2 * _ROWS),
        "lookup of 1, with found": lambda: lookup(1, 1, with_found=True),
        "lookup of 128": lambda: lookup(1, 128),
        "lookup of 4,096": lambda: lookup(1, 4096),
        "lookup of 1 in each of 26 tables": lambda: lookup(_TABLES, 1),
        "lookup of 128 in each of 26 tables": lambda: lookup(_TABLES, 128),
        "pooling of 8 x 16 in each of 26 tables": lambda: lookup(
            _TABLES, 128, bags=Bags(np.arange(0, 129, 16))
        ),
        "push of 1": lambda: push(1, 1),
        "push of 4,096": lambda: push(1, 4096),
        "push of 128 to each of 26 tables": lambda: push(_TABLES, 128),
    }


def _compare(plain: _Side, full: _Side, name: str, requests: list[bytes]) -> dict[str, Any]:
    method = "PushStream" if name.startswith("push") else "LookupStream"
    for side in (plain, full, plain):  # compiles, and makes plans
        each_s = side.seconds_each(method, requests, len(requests))
    count, warm_at_s = round(_ROUND_S / each_s), time.thread_time() + _WARM_UP_S
    while time.thread_time() < warm_at_s:
        full.seconds_each(method, requests, count)
    rounds = []
    for number in range(_ROUNDS):
        order = (plain, full) if number % 2 else (full, plain)
        times = {side: side.seconds_each(method, requests, count) for side in order}
        rounds.append((times[plain], times[full]))
    ratio = statistics.median(full_s / plain_s for plain_s, full_s in rounds)
    plain_us = 1e6 * statistics.median(plain_s for plain_s, _ in rounds)
    return {
        "request": name,
        "µs without": plain_us,
        "µs more": plain_us * (ratio - 1),
        "more, in %": 100 * (ratio - 1),
    }


def main() -> int:
    tune_allocator()
    report, shard, rows = Report("measuring_cost"), _filled_shard(), []
    for name, encode in _requests(shard.engine.store.catalog.tables).items():
        requests = [b"".join(encode()) for _ in range(_DISTINCT_REQUESTS)]
        plain, full = (_Side(shard, is_plain=is_plain) for is_plain in (True, False))
        rows.append(_compare(plain, full, name, requests))
    report.table(f"a shard's processor time per request, median of {_ROUNDS} pairs", rows)
    for row in rows:
        report.at_most(f"{row['request']}: more, in %", row["more, in %"], _MOST_PERCENT)
    return report.finish()


if __name__ == "__main__":
    sys.exit(main())
