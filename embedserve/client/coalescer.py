"""Lets the small reads of concurrent callers share a message, which costs more than their rows."""

import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import numpy as np

from embedserve.client.read_router import read_rows
from embedserve.client.runtime import Signal
from embedserve.client.session import Session
from embedserve.core.errors import Error
from embedserve.core.limits import KIB, MIB
from embedserve.core.reads import Read, Result

_SMALL_BYTES = 128 * KIB
_TRIP_BYTES = MIB
# One at the server, and one on its way there or back.
_TRIPS_UNDERWAY = 2
_LONGEST_BOARDING_S = 0.002
_LONGEST_TRIP_S = 1.0


@dataclass(slots=True)
class _Passenger:
    reads: Sequence[Read]
    signal: Signal
    results: list[Result] | None = None


@dataclass(slots=True, eq=False)
class _Trip:
    """Its first passenger drives it."""

    passengers: list[_Passenger]
    size_bytes: int


class Coalescer:
    """A small read goes at once, unless others are underway. Then it boards the next trip.

    A trip leaves after its last passenger has called, so each sees all that it would have seen
    alone. If a trip fails or is slow, each goes alone after all: none suffers for another's keys.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        self._lock = threading.Lock()
        self._underway = 0
        self._boarding: deque[_Trip] = deque()

    async def read(self, reads: Sequence[Read], deadline: float) -> list[Result]:
        session, size_bytes = self._session, 0
        for read in reads:
            size_bytes += read.touched_bytes if read.bags is None else _SMALL_BYTES + 1
        if size_bytes > _SMALL_BYTES:
            return await read_rows(session.runtime, session.route, reads, deadline)
        if self._underway >= _TRIPS_UNDERWAY:
            results = await self._share_a_trip(reads, size_bytes, deadline)
            if results is not None:
                return results
        return await self._go(reads, deadline)

    async def _go(self, reads: Sequence[Read], deadline: float) -> list[Result]:
        with self._lock:
            self._underway += 1
        try:
            return await read_rows(self._session.runtime, self._session.route, reads, deadline)
        finally:
            with self._lock:
                self._underway -= 1
                if self._boarding:
                    self._boarding.popleft().passengers[0].signal.set()

    async def _share_a_trip(
        self, reads: Sequence[Read], size_bytes: int, deadline: float
    ) -> list[Result] | None:
        passenger = _Passenger(reads, self._session.runtime.signal())
        spare_s = max(0, min(_LONGEST_TRIP_S, (deadline - time.monotonic()) / 2))
        with self._lock:
            if self._underway < _TRIPS_UNDERWAY:
                return None
            if not self._boarding or self._boarding[-1].size_bytes > _TRIP_BYTES:
                self._boarding.append(_Trip([], 0))
            trip = self._boarding[-1]
            trip.passengers.append(passenger)
            trip.size_bytes += size_bytes
        if passenger is trip.passengers[0]:
            await self._drive(trip, time.monotonic() + spare_s)
        else:
            await passenger.signal.wait(spare_s)
        return passenger.results

    async def _drive(self, trip: _Trip, deadline: float) -> None:
        try:
            try:
                await trip.passengers[0].signal.wait(_LONGEST_BOARDING_S)
            finally:
                with self._lock:
                    if trip in self._boarding:
                        self._boarding.remove(trip)
            if len(trip.passengers) > 1:
                with suppress(Error):
                    await self._carry(trip.passengers, deadline)
        finally:
            for passenger in trip.passengers[1:]:
                passenger.signal.set()

    async def _carry(self, passengers: Sequence[_Passenger], deadline: float) -> None:
        alike: dict[tuple[object, ...], list[Read]] = {}
        for passenger in passengers:
            for read in passenger.reads:
                alike.setdefault(_kind(read), []).append(read)
        merged = [
            replace(reads[0], keys=np.concatenate([read.keys for read in reads]))
            for reads in alike.values()
        ]
        parts = {
            kind: iter(_divide(result, reads))
            for (kind, reads), result in zip(
                alike.items(), await self._go(merged, deadline), strict=True
            )
        }
        for passenger in passengers:
            passenger.results = [next(parts[_kind(read)]) for read in passenger.reads]


def _kind(read: Read) -> tuple[object, ...]:
    """Reads of one kind differ only in their keys."""
    table = read.table
    return table.id, table.version, read.missing, read.projection, read.with_found, read.omit_rows


def _divide(whole: Result, reads: Sequence[Read]) -> list[Result]:
    """Copies, so that no caller's result keeps the others' alive."""
    bounds = accumulate((read.row_count for read in reads), initial=0)
    return [whole.copy(slice(start, end)) for start, end in pairwise(bounds)]
