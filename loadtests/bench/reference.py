"""What a store must hold, worked out in NumPy alone.

Rows and values are small integers, so sums are exact in any order. Every key has a first row of its
own, and every value is a multiple of one direction, so one number a key records all that was added.
"""

import numpy as np

from embedserve.core.dtypes import Array, Keys

_PATTERNS = 4_093
_STEPS = np.array([-2, -1, 1, 2], np.float32)
_MOST_ROWS_PER_BATCH = 4_096


class WrongResult(Exception):
    pass


def check_equal(keys: Keys, rows: Array, expected: Array) -> None:
    if (rows.shape, rows.dtype) != (expected.shape, expected.dtype):
        raise WrongResult(f"got {rows.dtype}{rows.shape}, not {expected.dtype}{expected.shape}")
    if len(wrong := np.flatnonzero((rows != expected).any(axis=1))):
        at = wrong[0]
        raise WrongResult(f"{len(wrong)} wrong rows; {keys[at]} has {rows[at]}, not {expected[at]}")


class Reference:
    def __init__(self, key_count: int, dim: int) -> None:
        random = np.random.default_rng(0)
        self._patterns = random.integers(-9, 10, (_PATTERNS, dim)).astype(np.float32)
        self._direction = random.choice(_STEPS, dim)
        self._multiples = random.choice(_STEPS, _MOST_ROWS_PER_BATCH)
        self._added = np.zeros(key_count, np.float32)

    def values(self, row_count: int) -> Array:
        """What each batch of this many keys adds."""
        return np.outer(self._multiples[:row_count], self._direction)

    def record(self, batches: Keys) -> None:
        """Each of the (batches, keys) has added its `values`."""
        for keys in batches:
            np.add.at(self._added, keys, self._multiples[: len(keys)])

    def first_rows(self, keys: Keys) -> Array:
        laps, patterns = np.divmod(keys, _PATTERNS)
        rows: Array = self._patterns.take(patterns, axis=0)
        rows[:, 0], rows[:, 1] = laps, patterns
        return rows

    def check(self, keys: Keys, rows: Array) -> None:
        self._check_added(keys, rows, self._added[keys])

    def check_whole(self, keys: Keys, rows: Array) -> None:
        """While pushes are under way: each row is its key's, and no add has reached just a part."""
        added = (rows[:, -1] - self.first_rows(keys)[:, -1]) / self._direction[-1]
        self._check_added(keys, rows, added)

    def _check_added(self, keys: Keys, rows: Array, added: Array) -> None:
        check_equal(keys, rows, self.first_rows(keys) + np.outer(added, self._direction))
