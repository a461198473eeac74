"""Lets the small reads of concurrent callers share a message, which costs more than their rows."""

import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise

import numpy as np

from embedserve.client.session import Session
from embedserve.core.errors import DeadlineExceeded, Error
from embedserve.core.limits import KIB, MIB
from embedserve.core.reads import Read, Result
from embedserve.routing.reads import read_rows
from embedserve.wire.runtime.interface import Signal

_SMALL_BYTES = 128 * KIB
_TRIP_BYTES = MIB
# With fewer callers' reads underway, a trip would cost more than it saves.
_BUSY_AT = 8
_LONGEST_BOARDING_S = 0.002
_SLOW_S = 1.0


@dataclass(slots=True)
class _Passenger:
    reads: Sequence[Read]
    deadline: float
    answered: Signal
    outcome: list[Result] | Error | None = None
    went_alone: bool = False


@dataclass(slots=True, eq=False)
class _Trip:
    may_leave: Signal
    passengers: list[_Passenger] = field(default_factory=list)
    size_bytes: int = 0


class Coalescer:
    """A small read goes at once, unless many are underway. Then it boards the next trip.

    A trip leaves after its last passenger has called, so each sees all that it would have alone.
    Another's keys may make a trip fail, or wait for a shard that is stuck. So then each passenger
    also goes alone, and takes the first answer.
    """

    def __init__(self, session: Session) -> None:
        self._session, self._runtime = session, session.runtime
        self._lock = threading.Lock()
        self._underway = 0
        self._boarding: deque[_Trip] = deque()

    async def read(self, reads: Sequence[Read], deadline: float) -> list[Result]:
        size_bytes = 0
        for read in reads:
            size_bytes += read.touched_bytes
            if read.bags is not None or size_bytes > _SMALL_BYTES:
                return await read_rows(self._runtime, self._session.route, reads, deadline)
        if reads and (passenger := self._board(reads, size_bytes, deadline)):
            return await self._await_answer(passenger)
        return await self._go(reads, deadline)

    @property
    def _is_busy(self) -> bool:
        return self._underway >= _BUSY_AT or bool(self._boarding)

    async def _go(self, reads: Sequence[Read], deadline: float, callers: int = 1) -> list[Result]:
        with self._lock:
            self._underway += callers
        try:
            return await read_rows(self._runtime, self._session.route, reads, deadline)
        finally:
            with self._lock:
                self._underway -= callers
                # To leave sooner would make trips of two or three.
                if self._boarding and len(self._boarding[0].passengers) > 2 * self._underway:
                    self._boarding.popleft().may_leave.set()

    def _board(self, reads: Sequence[Read], size_bytes: int, deadline: float) -> _Passenger | None:
        if not self._is_busy:
            return None
        passenger = _Passenger(reads, deadline, self._runtime.signal())
        with self._lock:
            if not self._is_busy:
                return None
            if is_new := not self._boarding or self._boarding[-1].size_bytes > _TRIP_BYTES:
                self._boarding.append(_Trip(self._runtime.signal()))
            trip = self._boarding[-1]
            trip.passengers.append(passenger)
            trip.size_bytes += size_bytes
        if is_new:
            self._runtime.spawn(self._travel(trip))
        return passenger

    async def _await_answer(self, passenger: _Passenger) -> list[Result]:
        if not await passenger.answered.wait(min(_SLOW_S, _left_s(passenger) / 2)):
            with self._lock:
                passenger.answered = self._runtime.signal()
            if passenger.outcome is None:
                self._send_alone(passenger)
                await passenger.answered.wait(_left_s(passenger))
        if passenger.outcome is None:
            raise DeadlineExceeded(f"{passenger.reads[0].table}: a lookup was not answered in time")
        if isinstance(passenger.outcome, Error):
            raise passenger.outcome
        return passenger.outcome

    async def _travel(self, trip: _Trip) -> None:
        await trip.may_leave.wait(_LONGEST_BOARDING_S)
        with self._lock:
            if trip in self._boarding:
                self._boarding.remove(trip)
        alike: dict[tuple[object, ...], list[Read]] = {}
        for passenger in trip.passengers:
            for read in passenger.reads:
                alike.setdefault(_kind(read), []).append(read)
        merged = list(map(_merge, alike.values()))
        deadline = max(passenger.deadline for passenger in trip.passengers)
        try:
            results = await self._go(merged, deadline, len(trip.passengers))
        except Error:
            for passenger in trip.passengers:
                self._send_alone(passenger)
            return
        parts = dict(zip(alike, map(_divide, results, alike.values()), strict=True))
        for passenger in trip.passengers:
            self._answer(passenger, [next(parts[_kind(read)]) for read in passenger.reads])

    def _send_alone(self, passenger: _Passenger) -> None:
        async def go() -> None:
            try:
                self._answer(passenger, await self._go(passenger.reads, passenger.deadline))
            except Error as error:
                self._answer(passenger, error)

        if not passenger.went_alone:
            passenger.went_alone = True
            self._runtime.spawn(go())

    def _answer(self, passenger: _Passenger, outcome: list[Result] | Error) -> None:
        with self._lock:
            if passenger.outcome is None:
                passenger.outcome = outcome
                passenger.answered.set()


def _left_s(passenger: _Passenger) -> float:
    return max(0, passenger.deadline - time.monotonic())


def _kind(read: Read) -> tuple[object, ...]:
    """Reads of one kind differ only in their keys."""
    table = read.table
    return table.id, table.version, read.missing, read.projection, read.with_found, read.omit_rows


def _merge(reads: Sequence[Read]) -> Read:
    return replace(reads[0], keys=np.concatenate([read.keys for read in reads]))


def _divide(whole: Result, reads: Sequence[Read]) -> Iterator[Result]:
    """Copies, so that no caller's result keeps the others' alive."""
    bounds = accumulate((read.row_count for read in reads), initial=0)
    return (whole.copy(slice(start, end)) for start, end in pairwise(bounds))
