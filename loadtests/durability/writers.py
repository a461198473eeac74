"""Four writers that keep their own books, so that a lost, doubled or reordered push shows."""

import asyncio
import inspect
import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

import numpy as np

from embedserve import AsyncClient, Client
from loadtests.durability.victim import PATIENCE_S, wait_until

_KEYS, _DIM = 4_096, 8
_OWN_KEYS, _SHARED_KEYS_PER_BATCH = 16, 240
_PAIRS_PER_BURST = 4


class Writers:
    """A `Client` and an `AsyncClient`, each direct and through the gateway.

    The table is int32, whose wrapping sums are exact. All four add to the same shared rows. Each
    also adds to and multiplies rows of its own in turn, which come out right in one order only.
    """

    def __init__(self, address: str, table: str, seed: int, pause_s: float = 0.005) -> None:
        self._address, self._name = address, table
        with Client(address, timeout_s=PATIENCE_S) as client:
            client.create_table(table, _DIM, "int32")
        self._stopping = threading.Event()
        kinds = itertools.product((Client, AsyncClient), (True, False))
        self._writers = [_Writer(rank, seed, pause_s, self._stopping) for rank in range(4)]
        self._threads = ThreadPoolExecutor(len(self._writers))
        self._runs = [
            self._threads.submit(asyncio.run, writer.run(kind, direct, address, table))
            for writer, (kind, direct) in zip(self._writers, kinds, strict=True)
        ]

    @property
    def batches(self) -> int:
        return sum(writer.bursts for writer in self._writers) * 2 * _PAIRS_PER_BURST

    def await_progress(self) -> None:
        """Return once each has had a burst acknowledged, or raise what ended it."""
        before = [writer.bursts for writer in self._writers]

        def all_moved() -> bool:
            for run in self._runs:
                if run.done():
                    run.result()
            return all(w.bursts > bursts for w, bursts in zip(self._writers, before, strict=True))

        wait_until(all_moved, "every writer has moved on")

    def finish(self) -> int:
        """Stop writing, and count the rows that differ from the writers' books."""
        self._stopping.set()
        for run in self._runs:
            run.result()
        expected = np.sum([writer.books for writer in self._writers], axis=0, dtype=np.int32)
        with Client(self._address, timeout_s=PATIENCE_S) as client:
            rows = client.table(self._name).get(np.arange(_KEYS))
        return int((rows != expected).any(axis=1).sum())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        self._threads.shutdown(wait=False)


class _Writer:
    def __init__(self, rank: int, seed: int, pause_s: float, stopping: threading.Event) -> None:
        self.books = np.zeros((_KEYS, _DIM), np.int32)
        self.bursts = 0
        self._own = np.arange(_OWN_KEYS) + rank * _OWN_KEYS
        self._random = np.random.default_rng([seed, rank])
        self._pause_s, self._stopping = pause_s, stopping

    async def run(self, kind: Any, direct: bool, address: str, name: str) -> None:
        client = kind(address, direct=direct, timeout_s=PATIENCE_S)
        table = await _result(client.table(name))
        pipeline = table.writer()
        while not self._stopping.is_set():
            await self._burst(pipeline if self._random.integers(2) else table)
            await _result(pipeline.flush())
            self.bursts += 1
            await asyncio.sleep(self._pause_s)
        # After a kill it goes through the gateway, until a probe finds the shards again.
        gives_up_at = time.monotonic() + PATIENCE_S
        while client.is_direct != direct and time.monotonic() < gives_up_at:
            await _result(table.get(self._own))
            await asyncio.sleep(self._pause_s)
        await _result(client.close())
        if client.is_direct != direct:
            raise AssertionError(f"a writer with direct={direct} took the other route")

    async def _burst(self, target: Any) -> None:
        for _ in range(_PAIRS_PER_BURST):
            shared = self._random.integers(4 * _OWN_KEYS, _KEYS, _SHARED_KEYS_PER_BATCH)
            keys = np.concatenate([self._own, shared])
            values = self._random.integers(1, 1_000, (len(keys), _DIM), np.int32)
            await _result(target.add(keys, values))
            np.add.at(self.books, keys, values)
            factors = np.full((_OWN_KEYS, _DIM), 3, np.int32)  # odd, so no history is shifted out
            await _result(target.reduce(self._own, factors, "mul"))
            self.books[self._own] *= factors


async def _result(call: Any) -> Any:
    """Of a call to either kind of client."""
    return await call if inspect.isawaitable(call) else call
