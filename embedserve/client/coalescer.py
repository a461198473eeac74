"""Lets the small reads of concurrent callers share a message, which costs more than their rows."""

import time
from collections import deque
from collections.abc import Awaitable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise

import numpy as np

from embedserve.client.prepared import PreparedLookup
from embedserve.client.session import Session
from embedserve.core.dtypes import Array, Keys
from embedserve.core.errors import (
    DataLoss,
    Error,
    InvalidArgument,
    NotFound,
    StaleTable,
    Unavailable,
)
from embedserve.core.limits import KIB, MIB
from embedserve.core.reads import Read, Result
from embedserve.routing.reads import read_rows
from embedserve.wire.runtime.interface import Promise

_SMALL_BYTES = 128 * KIB
_BATCH_BYTES = MIB
# With fewer callers' reads underway, a batch would cost more than it saves.
_BUSY_AT = 8
_LONGEST_GATHERING_S = 0.002
# After the first time, a batch's callers stop waiting and read alone, spaced by the second.
_SLOW_S, _HEDGE_INTERVAL_S = 1.0, 0.02
_UNSHARED_AFTER_OUTAGE_S = 2.0
# These errors concern one key or one table, so they may be the fault of one caller alone.
_PER_CALLER_ERRORS = (InvalidArgument, NotFound, StaleTable, DataLoss)


@dataclass(slots=True)
class _PendingRead:
    """`outcome` is False if the caller is to read alone."""

    reads: Sequence[Read]
    deadline: float
    outcome: Promise[list[Result] | Error | bool]


@dataclass(slots=True, eq=False)
class _Batch:
    may_go: Promise[bool]
    callers: list[_PendingRead] = field(default_factory=list)
    size_bytes: int = 0


class Coalescer:
    """A small read goes at once, unless many are underway. Then it joins the next batch.

    A batch is sent after its last caller has called, so each sees all that it would have alone.
    Another's keys may be wrong, or on a shard that is down or stuck. So callers go alone after an
    error that may be one caller's, for a while after an outage, and when their batch is slow.
    """

    def __init__(self, session: Session) -> None:
        self._session, self._runtime = session, session.runtime
        self._underway: dict[object, int] = {}  # the number of callers behind each read
        self._gathering: deque[_Batch] = deque()
        self._unshared_until = 0.0

    def read(self, reads: Sequence[Read], deadline: float) -> Awaitable[list[Result]]:
        size_bytes = 0
        for read in reads:
            size_bytes += read.touched_bytes
            if read.bags is not None or size_bytes > _SMALL_BYTES:
                return read_rows(self._runtime, self._session.shard_map, reads, deadline)
        if self.is_busy and reads and time.monotonic() >= self._unshared_until:
            return self._share(reads, size_bytes, deadline)
        return self._send(reads, deadline, 1)

    @property
    def is_busy(self) -> bool:
        """Whether a small read had better join a batch."""
        return bool(self._gathering or (self._underway and self._callers_underway >= _BUSY_AT))

    async def read_prepared(
        self, prepared: PreparedLookup, batches: Sequence[Keys], deadline: float
    ) -> list[Array] | Error | None:
        """One attempt, which goes at once. None if it is not answered in time."""
        answer: Promise[list[Array] | Error] = self._runtime.promise()
        try:
            self._underway[answer] = 1
            with self._runtime.lock:
                prepared.send(batches, deadline, answer.set)
            return await answer.wait(deadline)
        finally:
            self._underway.pop(answer, None)
            if self._gathering:
                self._release_batch()

    @property
    def _callers_underway(self) -> int:
        return sum(self._underway.values())

    async def _send(self, reads: Sequence[Read], deadline: float, callers: int) -> list[Result]:
        try:
            self._underway[id(reads)] = callers
            return await read_rows(self._runtime, self._session.shard_map, reads, deadline)
        finally:
            self._underway.pop(id(reads), None)
            if self._gathering:
                self._release_batch()

    def _release_batch(self) -> None:
        with self._runtime.lock:
            # Wait until the batch is twice the callers under way, or batches would stay tiny.
            if self._gathering and len(self._gathering[0].callers) > 2 * self._callers_underway:
                self._gathering.popleft().may_go.set(True)

    async def _share(self, reads: Sequence[Read], size_bytes: int, deadline: float) -> list[Result]:
        now = time.monotonic()
        pending = _PendingRead(reads, deadline, self._runtime.promise())
        with self._runtime.lock:
            if not self._gathering or self._gathering[-1].size_bytes > _BATCH_BYTES:
                batch = _Batch(self._runtime.promise())
                self._runtime.spawn(self._send_batch(batch))
                self._gathering.append(batch)
            batch = self._gathering[-1]
            slow_s = _SLOW_S + _HEDGE_INTERVAL_S * len(batch.callers)
            batch.callers.append(pending)
            batch.size_bytes += size_bytes
        outcome = await pending.outcome.wait(now + min(slow_s, (deadline - now) / 2))
        if isinstance(outcome, Error):
            raise outcome
        return outcome if isinstance(outcome, list) else await self._send(reads, deadline, 1)

    async def _send_batch(self, batch: _Batch) -> None:
        await batch.may_go.wait(time.monotonic() + _LONGEST_GATHERING_S)
        with self._runtime.lock:
            if batch in self._gathering:
                self._gathering.remove(batch)
        if not batch.callers:  # its first was interrupted
            return
        outcomes: Sequence[list[Result] | Error | bool]
        try:
            outcomes = await self._read_together(batch.callers)
        except Error as error:
            if isinstance(error, Unavailable):
                self._unshared_until = time.monotonic() + _UNSHARED_AFTER_OUTAGE_S
            affects_all = not isinstance(error, _PER_CALLER_ERRORS)
            outcomes = [affects_all and copy(error) for _ in batch.callers]
        with self._runtime.lock:
            for caller, outcome in zip(batch.callers, outcomes, strict=True):
                caller.outcome.set(outcome)

    async def _read_together(self, callers: Sequence[_PendingRead]) -> list[list[Result]]:
        alike: dict[tuple[object, ...], list[Read]] = {}
        for caller in callers:
            for read in caller.reads:
                alike.setdefault(_kind(read), []).append(read)
        deadline = max(caller.deadline for caller in callers)
        results = await self._send(list(map(_merge, alike.values())), deadline, len(callers))
        parts = dict(zip(alike, map(_divide, results, alike.values()), strict=True))
        return [[next(parts[_kind(read)]) for read in caller.reads] for caller in callers]


def _kind(read: Read) -> tuple[object, ...]:
    """Reads of one kind differ only in their keys."""
    return read.table.ref, read.options


def _merge(reads: Sequence[Read]) -> Read:
    return replace(reads[0], keys=np.concatenate([read.keys for read in reads]))


def _divide(whole: Result, reads: Sequence[Read]) -> Iterator[Result]:
    """Copies, so that no caller's result keeps the others' alive."""
    bounds = accumulate((read.row_count for read in reads), initial=0)
    return (whole.copy(slice(start, end)) for start, end in pairwise(bounds))
