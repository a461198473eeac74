"""A bounded sample of a table's recent keys, from which its hot keys are found.

About one key in `stride` is taken, in runs with random gaps between them, so that most batches
need no work. When the sample is full, half of it is dropped and the stride doubles. `fade` halves
the weight of all that was seen so far.
"""

import random
from typing import NamedTuple

import numpy as np

from embedserve.core.dtypes import INT64, Array, Keys
from embedserve.core.limits import KIB

LARGEST_SAMPLE_BYTES = 512 * KIB
MOST_BATCHES = 2**15
_RUN = 512  # keys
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
    """Its owner adds each batch's length to `seen`, and calls `take` if that is past `due`.

    It is full when it holds `most_bytes`, or keys from `most_batches` batches. The second limit
    keeps small requests cheap, since every call of `take` costs about the same.
    """

    def __init__(self) -> None:
        self.most_bytes, self.most_batches = LARGEST_SAMPLE_BYTES, MOST_BATCHES
        self.seen, self.due, self._run_end = 0, 0, _RUN
        self._keys, self._batches, self._stride, self._faded = bytearray(), 0, 1, 0.0

    @property
    def is_empty(self) -> bool:
        return not self._keys

    def take(self, keys: Keys) -> None:
        """A batch no longer than a run is taken whole if it ends in a run, and else not at all."""
        self._batches += 1
        if len(keys) > _RUN:
            self._make_room(len(keys))
            keys = self._part_in_runs(keys)
        elif self.seen > self._run_end:
            self._make_room(_RUN)
            self._next_run(self._run_end)
            if self.seen <= self.due:
                return
        self._keys += keys.tobytes()

    def fade(self) -> None:
        self._faded += (self.seen - self._faded) / 2
        if self._stride == 1:
            self._drop_half()
            return
        self._stride //= 2
        if self.due > self.seen:  # or light traffic would wait out a gap drawn for heavy traffic
            self._next_run(self.seen)

    def copy(self) -> SampledKeys:
        keys = np.frombuffer(bytes(self._keys), INT64)
        return SampledKeys(keys, self.seen - self._faded if len(keys) else 0.0)

    def _make_room(self, count: int) -> None:
        while (
            self._batches > self.most_batches
            or len(self._keys) + 8 * count // self._stride > self.most_bytes
        ):
            self._drop_half()
            self._stride *= 2

    def _part_in_runs(self, keys: Keys) -> Keys:
        """On average as many keys as fall into runs. They are from all over the batch."""
        count, in_runs = len(keys), 0
        if count > 2 * self._stride * _RUN:  # longer than any gap, so such a batch is never skipped
            self.due, self._run_end = self.due + count, self._run_end + count
            return keys[_random.randrange(self._stride) :: self._stride]
        while self.due < self.seen:
            in_runs += min(self._run_end, self.seen) - max(self.due, self.seen - count)
            if self._run_end > self.seen:
                break
            self._next_run(self._run_end)
        if not in_runs:
            return keys[:0]
        # A slice is cheap, but its step is whole. Sometimes taking none makes up for the rounding.
        start, step = int(_random.random() * count / in_runs), count // in_runs
        return keys[start::step] if start < step else keys[:0]

    def _next_run(self, after: int) -> None:
        # Random enough that no rhythm of the traffic lines up with it. More would only add noise.
        self.due = after + int((0.5 + _random.random()) * (self._stride - 1) * _RUN)
        self._run_end = self.due + _RUN

    def _drop_half(self) -> None:
        keys = np.frombuffer(self._keys, INT64)
        size = 16 if len(keys) > 1_024 else 1  # blocks are quicker to drop
        blocks = keys[: len(keys) // size * size].reshape(-1, size)
        self._keys = bytearray(blocks[_generator.random(len(blocks)) < 0.5].tobytes())
        self._batches //= 2
