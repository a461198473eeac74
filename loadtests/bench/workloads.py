"""What each version's client process runs. A workload gives turns by the name of their way.

It runs on the released code too, so it and its imports use only what both versions have.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import ExitStack
from copy import copy
from functools import cached_property, partial
from typing import Any

from embedserve.core.dtypes import Array, Keys
from loadtests.bench.bench import DIM
from loadtests.bench.ours import Ours, connected
from loadtests.bench.subject import Subject
from loadtests.bench.tables import Tables
from loadtests.bench.turns import Sample, Turn, one_at_a_time

PUSH, LOOKUP = "push", "lookup"


class Deployment:
    """One server, as its client process sees it. Tables are filled when first needed."""

    def __init__(
        self, address: str, key_count: int, loop: asyncio.Runner, stack: ExitStack
    ) -> None:
        self._address, self.key_count, self._loop, self._stack = address, key_count, loop, stack
        self.direct = self.connect()
        self.shard_pids = [shard.pid for shard in self.direct.client.status().shards]

    def connect(self, name: str = "rows", **options: Any) -> Ours:
        return self._stack.enter_context(connected(self._address, self._loop, name, **options))

    @cached_property
    def rows(self) -> Subject[Ours]:
        rows = Subject(self.direct, self.key_count, DIM)
        assert self.direct.client.is_direct, "the shards could not be reached"
        return rows

    @cached_property
    def rows_by_gateway(self) -> Subject[Ours]:
        same_table = copy(self.rows)
        same_table.store = self.connect(direct=False)
        return same_table

    @cached_property
    def tables(self) -> Tables:
        return Tables(self.direct.client, self.key_count)

    def processor_s(self, work: Callable[..., object], *arguments: object) -> float:
        """The user and system time of this process and of all shards while `work` runs."""
        before = self._processor_s_so_far()
        work(*arguments)
        return self._processor_s_so_far() - before

    def _processor_s_so_far(self) -> float:
        # Linux's clock for another process, which counts nanoseconds where /proc counts 10 ms.
        shards = sum(time.clock_gettime(~pid << 3 | 2) for pid in self.shard_pids)
        return time.process_time() + shards


def gateway_pushes(deployment: Deployment) -> dict[str, Turn]:
    rows = deployment.rows_by_gateway
    return {"writer": rows.pushing(rows.store.add_all)}


def gateway_lookups(deployment: Deployment) -> dict[str, Turn]:
    rows = deployment.rows_by_gateway
    return {"blocking": rows.reading(one_at_a_time(rows.store.get))}


def shared_lookups(deployment: Deployment, callers: int, direct: bool) -> dict[str, Turn]:
    rows = deployment.rows if direct else deployment.rows_by_gateway
    return {way: rows.reading(reader) for way, reader in rows.store.readers(callers).items()}


def deterministic_pushes(deployment: Deployment) -> dict[str, Turn]:
    store = deployment.connect("ordered", deterministic=True)
    return {"writer": Subject(store, deployment.key_count, DIM).pushing(store.add_all)}


def processor_time(deployment: Deployment) -> dict[str, Turn]:
    """Lookups go one at a time, so that none share a message."""
    rows = deployment.rows

    def push(batches: Keys) -> float:
        values = rows.reference.values(batches.shape[1])
        seconds = deployment.processor_s(rows.store.add_all, batches, values)
        rows.check_pushed(batches)
        return seconds / len(batches)

    def look_up(batches: Keys) -> float:
        sample = Sample[Array](batches)
        seconds = deployment.processor_s(one_at_a_time(rows.store.get), batches, sample.take)
        sample.check(rows.reference.check)
        return seconds / len(batches)

    return {PUSH: push, LOOKUP: look_up}


def processor_time_with_tables(deployment: Deployment, used: int) -> dict[str, Turn]:
    """A batch's keys are divided among `used` tables, and calls go one at a time."""
    tables = deployment.tables
    get = partial(tables.get, used)

    def add_all(requests: Keys, values: Array) -> None:
        for request in requests:
            tables.add(used, request, values)

    def get_all(requests: Keys, sample: Sample[dict[str, Array]]) -> None:
        for number, request in enumerate(requests):
            sample.take(number, get(request))

    def push(batches: Keys) -> float:
        requests, values = tables.requests(batches, used), tables.reference.values(batches.shape[1])
        seconds = deployment.processor_s(add_all, requests, values)
        tables.reference.record(requests)
        for request in requests[[0, -1]]:
            tables.check(request, get(request))
        return seconds / len(batches)

    def look_up(batches: Keys) -> float:
        requests = tables.requests(batches, used)
        sample = Sample[dict[str, Array]](requests)
        seconds = deployment.processor_s(get_all, requests, sample)
        sample.check(tables.check)
        return seconds / len(batches)

    return {PUSH: push, LOOKUP: look_up}
