"""One side's turn: it is given (batches, keys), times them, and then checks what came of them."""

import time
from collections.abc import Callable
from typing import Generic, TypeAlias, TypeVar

import numpy as np

from embedserve.core.dtypes import Array, Keys
from loadtests.peers.pipelining import pipelined

T = TypeVar("T")

Turn: TypeAlias = Callable[[Keys], float]  # gives seconds a call
Take: TypeAlias = Callable[[int, Array], None]  # takes a batch's number and its rows
Send: TypeAlias = Callable[[Keys], Callable[[], Array]]  # gives what waits for the rows
Reader: TypeAlias = Callable[[Keys, Take], None]

# To keep every reply until the clock stops would time the page faults of keeping them.
_REPLIES_PER_CHECK = 17


class Sample(Generic[T]):
    """Some of a turn's replies."""

    def __init__(self, batches: Keys) -> None:
        self._batches = batches
        self._numbers = {*range(0, len(batches), _REPLIES_PER_CHECK), len(batches) - 1}
        self._kept: dict[int, T] = {}

    def take(self, number: int, rows: T) -> None:
        if number in self._numbers:
            self._kept[number] = rows

    def check(self, check: Callable[[Keys, T], None]) -> None:
        for number in self._numbers:
            check(self._batches[number], self._kept[number])


def timed(work: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def reading(reader: Reader, check: Callable[[Keys, Array], None]) -> Turn:
    def turn(batches: Keys) -> float:
        sample = Sample[Array](batches)
        seconds = timed(reader, batches, sample.take)
        sample.check(check)
        return seconds / len(batches)

    return turn


def latency(
    get: Callable[[Keys], T], check: Callable[[Keys, T], None], percentile: float = 50
) -> Turn:
    def turn(batches: Keys) -> float:
        sample, seconds = Sample[T](batches), []
        for number, keys in enumerate(batches):
            start = time.perf_counter()
            rows = get(keys)
            seconds.append(time.perf_counter() - start)
            sample.take(number, rows)
        sample.check(check)
        return float(np.percentile(seconds, percentile))

    return turn


def one_at_a_time(get: Callable[[Keys], Array]) -> Reader:
    def read(batches: Keys, take: Take) -> None:
        for number, keys in enumerate(batches):
            take(number, get(keys))

    return read


def each_key_once(send: Send) -> Send:
    def send_distinct(keys: Keys) -> Callable[[], Array]:
        distinct, places = np.unique(keys, return_inverse=True)
        rows = send(distinct)
        return lambda: rows().take(places, axis=0)

    return send_distinct


def in_flight(send: Send, window: int) -> Reader:
    def read(batches: Keys, take: Take) -> None:
        for number, rows in enumerate(pipelined(map(send, batches), window)):
            take(number, rows)

    return read


def shortened(turn: Turn, times: int) -> Turn:
    """A slow side gets only a round's first batches, so that its turn is not `times` as long."""
    return lambda batches: turn(batches[: max(2, len(batches) // times)])
