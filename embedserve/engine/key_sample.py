"""A bounded sample of a table's recent keys, from which its hot keys are found.

About one key in `stride` is taken, at random. When the sample is full, half of it is dropped and
the stride doubles. `fade` halves the weight of all that was seen so far.
"""

import random
from typing import NamedTuple

import numpy as np

from embedserve.core.dtypes import INT64, Array, Keys

LARGEST_SAMPLE = 2**16
# Keys of small batches are taken in runs of this many, so that most batches need no work at all.
_RUN = 16
_random, _generator = random.Random(0), np.random.default_rng(0)


class SampledKeys(NamedTuple):
    """`keys` stand for `total` keys of recent traffic."""

    keys: Keys
    total: float

    def without(self, key: int | None) -> "SampledKeys":
        others = self.keys if key is None else self.keys[self.keys != key]
        return SampledKeys(others, self.total * len(others) / max(1, len(self.keys)))

    def hottest(self, k: int) -> tuple[Keys, Array]:
        """Up to `k` keys, in no set order, and how much of `total` each is."""
        keys, counts = np.unique(self.keys, return_counts=True)
        chosen = np.argsort(-counts, kind="stable")[:k]
        return keys[chosen], counts[chosen] * (self.total / max(1, len(self.keys)))


class KeySample:
    """Its owner adds each batch's length to `seen`, and calls `take` if that passes `due`."""

    __slots__ = ("_faded", "_keys", "_run_left", "_stride", "capacity", "due", "seen")

    def __init__(self, capacity: int = LARGEST_SAMPLE) -> None:
        self.capacity, self.seen, self.due = capacity, 0, 0
        self._keys, self._stride, self._run_left, self._faded = bytearray(), 1, _RUN, 0.0

    def take(self, keys: Keys) -> None:
        count = len(keys)
        while len(self._keys) // 8 + count // self._stride > self.capacity:
            self._drop_half()
            self._stride *= 2
        if self._stride == 1:
            self._keys += keys.tobytes()
            self.due = self.seen
        elif count > self._longest_gap:  # so no batch of this size is ever skipped
            self._keys += keys[_random.randrange(self._stride) :: self._stride].tobytes()
            self.due += count
        else:
            self._take_runs(keys)

    def fade(self) -> None:
        self._faded += (self.seen - self._faded) / 2
        if self._stride > 1:
            self._stride //= 2
            self.due = self.seen + self._gap()
        elif self._keys:
            self._drop_half()

    def copy(self) -> SampledKeys:
        keys = np.frombuffer(bytes(self._keys), INT64)
        return SampledKeys(keys, self.seen - self._faded if len(keys) else 0.0)

    @property
    def _longest_gap(self) -> int:
        return 2 * (self._stride - 1) * _RUN

    def _gap(self) -> int:
        return int(_random.random() * (self._longest_gap + 1))

    def _take_runs(self, keys: Keys) -> None:
        first = self.seen - len(keys)
        while self.due < self.seen:
            start = self.due - first
            run = keys[start : start + self._run_left]
            self._keys += run.tobytes()
            self.due += len(run)
            self._run_left -= len(run)
            if not self._run_left:
                self.due, self._run_left = self.due + self._gap(), _RUN

    def _drop_half(self) -> None:
        keys = np.frombuffer(self._keys, INT64)
        run = _RUN if len(keys) > 64 * _RUN else 1  # whole runs are quicker to drop
        runs = keys[: len(keys) // run * run].reshape(-1, run)
        self._keys = bytearray(runs[_generator.random(len(runs)) < 0.5].tobytes())
