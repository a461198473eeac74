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
MOST_BATCHES = 2**16
_RUN = 256  # keys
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
        self._batches += 1
        is_within_run = self.due + len(keys) <= self.seen < self._run_end
        part = keys.tobytes() if is_within_run else self._part_in_runs(keys)
        self._keys += part  # afterwards, since a full sample is replaced meanwhile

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

    def _part_in_runs(self, keys: Keys) -> bytes:
        """As many keys as fall into runs, but from all over the batch, which may be sorted."""
        count, taken = len(keys), 0
        while (
            self._batches > self.most_batches
            or len(self._keys) + keys.nbytes // self._stride > self.most_bytes
        ):
            self._drop_half()
            self._stride *= 2
        while self.due < self.seen:
            taken += min(self._run_end, self.seen) - max(self.due, self.seen - count)
            if self._run_end > self.seen:
                break
            self._next_run(self._run_end)
        if taken == count:
            return keys.tobytes()
        start = int(_random.random() * count)
        if count <= 2 * _RUN:  # then a stretch that wraps around will do, and is far quicker
            whole = keys.tobytes()
            return (whole + whole)[8 * start : 8 * (start + taken)]
        return keys.take(np.arange(start, start + taken * count, count) // taken).tobytes()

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
