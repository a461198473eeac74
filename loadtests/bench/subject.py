"""A filled store, with the reference that it is held to."""

import statistics
from collections.abc import Callable
from typing import Generic, Protocol, TypeAlias, TypeVar

import numpy as np

from embedserve.core.dtypes import Array, Keys
from loadtests.bench.reference import Reference
from loadtests.bench.turns import Reader, Turn, reading, timed

Pusher: TypeAlias = Callable[[Keys, Array], None]  # adds the same values to each of the batches

_ELEMENTS_PER_FILL = 2**21
_KEYS_PER_CHECK = 61


class Store(Protocol):
    def get(self, keys: Keys, /) -> Array: ...

    def set(self, keys: Keys, rows: Array, /) -> None: ...


S = TypeVar("S", bound=Store)


def fill(store: Store, reference: Reference, keys: range, dim: int) -> None:
    step = _ELEMENTS_PER_FILL // dim
    for first in keys[::step]:
        some = np.arange(first, min(first + step, keys.stop))
        store.set(some, reference.first_rows(some))


class Subject(Generic[S]):
    def __init__(self, store: S, key_count: int, dim: int) -> None:
        self.store, self.reference = store, Reference(key_count, dim)
        fill(store, self.reference, range(key_count), dim)

    def reading(self, reader: Reader) -> Turn:
        return reading(reader, self.reference.check)

    def pushing(self, push: Pusher) -> Turn:
        def turn(batches: Keys) -> float:
            seconds = timed(push, batches, self.reference.values(batches.shape[1]))
            self.check_pushed(batches)
            return seconds / len(batches)

        return turn

    def push_latency(self, add: Callable[[Keys, Array], None]) -> Turn:
        def turn(batches: Keys) -> float:
            values = self.reference.values(batches.shape[1])
            seconds = statistics.median(timed(add, keys, values) for keys in batches)
            self.check_pushed(batches)
            return seconds

        return turn

    def check_pushed(self, batches: Keys) -> None:
        """Reads back some keys of every batch."""
        self.reference.record(batches)
        keys = batches[:, ::_KEYS_PER_CHECK].flatten()
        self.reference.check(keys, self.store.get(keys))
