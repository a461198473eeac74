"""The latencies of a trial, by operation."""

import threading
from collections import Counter, defaultdict

from hdrh.histogram import HdrHistogram

from embedserve.loadtest.report import Measurement

_LONGEST_US = 86_400 * 10**6
_SIGNIFICANT_DIGITS = 3
_CURVE_PERCENTILES = (50, 75, 90, 95, 99, 99.5, 99.9, 99.99, 100)


class Latencies:
    """Safe to share between threads, and to send to another process."""

    def __init__(self) -> None:
        self._by_operation: defaultdict[str, HdrHistogram] = defaultdict(_histogram)
        self._rows = Counter[str]()
        self._lock = threading.Lock()

    def __getstate__(self) -> tuple[dict[str, bytes], Counter[str]]:
        return {name: each.encode() for name, each in self._by_operation.items()}, self._rows

    def __setstate__(self, state: tuple[dict[str, bytes], Counter[str]]) -> None:
        Latencies.__init__(self)
        encoded, self._rows = state
        for name, data in encoded.items():
            self._by_operation[name].decode_and_add(data)

    def record(self, operation: str, seconds: float, rows: int) -> None:
        microseconds = min(max(1, round(seconds * 1e6)), _LONGEST_US)
        with self._lock:
            self._by_operation[operation].record_value(microseconds)
            self._rows[operation] += rows

    def add(self, other: "Latencies") -> None:
        for name, histogram in other._by_operation.items():
            self._by_operation[name].add(histogram)
        self._rows += other._rows

    def total(self, elapsed_s: float) -> Measurement:
        together = _histogram()
        for histogram in self._by_operation.values():
            together.add(histogram)
        return _measure(together, self._rows.total(), elapsed_s)

    def by_operation(self, elapsed_s: float) -> dict[str, Measurement]:
        names = sorted(self._by_operation)
        return {
            name: _measure(self._by_operation[name], self._rows[name], elapsed_s) for name in names
        }


def _histogram() -> HdrHistogram:
    return HdrHistogram(1, _LONGEST_US, _SIGNIFICANT_DIGITS)


def _measure(histogram: HdrHistogram, rows: int, elapsed_s: float) -> Measurement:
    requests = histogram.get_total_count()
    us = histogram.get_percentile_to_value_dict(_CURVE_PERCENTILES)
    ms = {f"{percentile:g}": us.get(percentile, 0) / 1000 for percentile in _CURVE_PERCENTILES}
    rates = requests / elapsed_s, rows / elapsed_s
    return Measurement(requests, rows, *rates, ms["50"], ms["99"], ms["99.9"], ms["100"], ms)
