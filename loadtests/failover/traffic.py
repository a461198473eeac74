"""A trainer whose rows only ever rise, and rankers that check every read."""

import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from embedserve import Error, OutcomeUnknown, Table
from loadtests.durability.victim import PATIENCE_S, wait_until

DIM = 8
_READ_KEYS = 64


@dataclass
class Tally:
    reads: int = 0
    failures: list[str] = field(default_factory=list)
    went_back: int = 0  # rows that were older than at this ranker's last read of them
    torn: int = 0
    longest_s: float = 0.0


class Traffic:
    """`written` and each of `read` are handles, of a client each, on one table of `DIM` columns."""

    def __init__(
        self, written: Table, read: Mapping[str, Table], keys: int = 512, pause_s: float = 0.005
    ) -> None:
        self.step = int(written.get(0)[0])  # from where any earlier traffic ended
        self._tallies = {name: Tally() for name in read}
        self._newest = dict.fromkeys(read, 0)
        self._keys, self._pause_s = np.arange(keys), pause_s
        self._stopping, self._lock = threading.Event(), threading.Lock()
        self._pool = ThreadPoolExecutor(1 + len(read))
        jobs = [self._writer(written), *(self._ranker(*each) for each in read.items())]
        self._jobs = [self._pool.submit(self._repeat, job) for job in jobs]

    def await_fresh_rows(self) -> None:
        """Until every ranker has read a row that is written after this call."""
        step = self.step + 1

        def all_have() -> bool:
            for job in self._jobs:
                if job.done():
                    job.result()
            return min(self._newest.values()) > step

        wait_until(all_have, "every ranker reads new rows")

    def take_tallies(self) -> dict[str, Tally]:
        """By ranker, of the reads that have ended since the last call."""
        with self._lock:
            taken, self._tallies = self._tallies, {name: Tally() for name in self._tallies}
        return taken

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        for job in self._jobs:
            job.result()
        self._pool.shutdown()

    def _repeat(self, job: Callable[[], None]) -> None:
        while not self._stopping.wait(self._pause_s):
            job()

    def _writer(self, table: Table) -> Callable[[], None]:
        def write() -> None:
            rows = np.full((len(self._keys), DIM), self.step + 1, np.float32)
            # A change of shard count leaves the push in flight in doubt. It is simply set again.
            with suppress(OutcomeUnknown):
                table.set(self._keys, rows, timeout_s=PATIENCE_S)
                self.step += 1

        return write

    def _ranker(self, name: str, table: Table) -> Callable[[], None]:
        seen, random = np.zeros(len(self._keys), np.float32), np.random.default_rng(0)

        def read() -> None:
            keys, began_s = random.choice(self._keys, _READ_KEYS, replace=False), time.monotonic()
            try:
                outcome = table.get(keys)
            except Error as error:
                outcome = error
            with self._lock:
                tally = self._tallies[name]
                tally.reads += 1
                tally.longest_s = max(tally.longest_s, time.monotonic() - began_s)
                if isinstance(outcome, Error):
                    tally.failures.append(repr(outcome))
                    return
                steps = outcome[:, 0]
                tally.torn += int((outcome != steps[:, None]).any(axis=1).sum())
                tally.went_back += int((steps < seen[keys]).sum())
                seen[keys] = steps
                self._newest[name] = int(steps.max())

        return read
