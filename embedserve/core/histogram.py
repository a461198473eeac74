"""A histogram for the hot path, where prometheus_client's locks and scans cost too much."""

from bisect import bisect_left
from collections.abc import Sequence

SECONDS_BUCKETS = [float(f"{step}e{power}") for power in range(-5, 2) for step in (1, 2.5, 5)]


class Histogram:
    """`counts[i]` is of the values in (bounds[i - 1], bounds[i]]. One thread at a time uses it."""

    __slots__ = ("bounds", "counts", "total")

    def __init__(self, bounds: Sequence[float] = SECONDS_BUCKETS) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.total += value
