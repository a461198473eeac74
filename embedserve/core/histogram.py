"""A histogram for the hot path, where prometheus_client's locks and scans cost too much."""

from collections.abc import Sequence

import numpy as np

SECONDS_BUCKETS = [float(f"{step}e{power}") for power in range(-5, 2) for step in (1, 2.5, 5)]


class Histogram:
    """`observe` only notes a value. Its owner calls `count` now and then, to sort them all at once.

    One thread at a time uses it.
    """

    __slots__ = ("_counts", "_total", "bounds", "observe", "uncounted")

    def __init__(self, bounds: Sequence[float] = SECONDS_BUCKETS) -> None:
        self.bounds = bounds
        self.uncounted: list[float] = []
        self.observe = self.uncounted.append
        self._counts, self._total = np.zeros(len(bounds) + 1, np.int64), 0.0

    @property
    def counts(self) -> list[int]:
        """Element i is of the values in (bounds[i - 1], bounds[i]]."""
        self.count()
        return list(map(int, self._counts))

    @property
    def total(self) -> float:
        self.count()
        return self._total

    def count(self) -> None:
        if values := self.uncounted:
            buckets = np.searchsorted(self.bounds, values)
            self._counts += np.bincount(buckets, minlength=len(self._counts))
            self._total = sum(values, self._total)
            values.clear()
