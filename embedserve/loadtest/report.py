"""What a load test found."""

import threading
from collections import defaultdict
from dataclasses import dataclass

from hdrh.histogram import HdrHistogram

from embedserve.loadtest.settings import Settings

_LONGEST_US = 86_400 * 10**6
_SIGNIFICANT_DIGITS = 3


@dataclass(frozen=True)
class Measurement:
    requests: int
    rows: int
    requests_per_s: float
    rows_per_s: float
    p50_ms: float
    p99_ms: float
    p999_ms: float
    max_ms: float


@dataclass(frozen=True)
class Report:
    """`unsent` counts an open loop's requests that were still waiting when it gave up."""

    settings: Settings
    shards: int
    route: str
    mode: str
    elapsed_s: float
    unsent: int
    total: Measurement
    operations: dict[str, Measurement]
    verified: bool
    differences: list[str]


class Latencies:
    """Safe to share between threads."""

    def __init__(self) -> None:
        self._all = _histogram()
        self._by_operation: defaultdict[str, HdrHistogram] = defaultdict(_histogram)
        self._lock = threading.Lock()

    def record(self, operation: str, seconds: float) -> None:
        microseconds = min(max(1, round(seconds * 1e6)), _LONGEST_US)
        with self._lock:
            self._all.record_value(microseconds)
            self._by_operation[operation].record_value(microseconds)

    def total(self, batch: int, elapsed_s: float) -> Measurement:
        return _measure(self._all, batch, elapsed_s)

    def by_operation(self, batch: int, elapsed_s: float) -> dict[str, Measurement]:
        names = sorted(self._by_operation)
        return {name: _measure(self._by_operation[name], batch, elapsed_s) for name in names}


def _histogram() -> HdrHistogram:
    return HdrHistogram(1, _LONGEST_US, _SIGNIFICANT_DIGITS)


def _measure(histogram: HdrHistogram, batch: int, elapsed_s: float) -> Measurement:
    requests = histogram.get_total_count()
    rows = requests * batch
    latencies_ms = [histogram.get_value_at_percentile(p) / 1000 for p in (50, 99, 99.9, 100)]
    return Measurement(requests, rows, requests / elapsed_s, rows / elapsed_s, *latencies_ms)
