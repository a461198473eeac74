"""Histograms for the hot path, where prometheus_client's locks and scans cost too much."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate

from prometheus_client import CollectorRegistry, Metric
from prometheus_client.core import HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

SECONDS_BUCKETS = [float(f"{step}e{power}") for power in range(-5, 2) for step in (1, 2.5, 5)]


class Histograms(Collector):
    """One family, of one shard. Its callers take turns, so it has no lock."""

    def __init__(
        self,
        registry: CollectorRegistry,
        name: str,
        text: str,
        shard: str,
        labels: Sequence[str],
        bounds: Sequence[float],
    ) -> None:
        self._name, self._text, self._shard = name, text, shard
        self._labels, self._bounds = ["shard", *labels], bounds
        # By the labels' values: each bucket's count, and then the sum.
        self._series: dict[tuple[str, ...], list[float]] = {}
        registry.register(self)

    def observe(self, value: float, *labels: str) -> None:
        series = self._series.get(labels)
        if series is None:
            series = self._series[labels] = [0] * (len(self._bounds) + 2)
        series[bisect_left(self._bounds, value)] += 1
        series[-1] += value

    def collect(self) -> Iterator[Metric]:
        family = HistogramMetricFamily(self._name, self._text, labels=self._labels)
        bounds = [*map(floatToGoString, self._bounds), "+Inf"]
        for labels, (*counts, total) in self._series.items():
            buckets = list(zip(bounds, accumulate(counts), strict=True))
            family.add_metric([self._shard, *map(str, labels)], buckets, total)
        yield family
