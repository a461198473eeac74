"""One shard's values, as Prometheus families. Every name gets its prefix here."""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from math import inf

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.utils import floatToGoString

from embedserve.core.histogram import Histogram

_bound_text: Callable[[float], str] = floatToGoString


class Families(list[Metric]):
    """Each series has the label `shard`, and `series` are by the values of the other `labels`."""

    def __init__(self, shard: str) -> None:
        self._shard = shard

    def gauge(self, name: str, text: str, value: float) -> None:
        self.gauges(name, text, [], {(): value})

    def gauges(
        self, name: str, text: str, labels: Sequence[str], series: Mapping[tuple[str, ...], float]
    ) -> None:
        family = GaugeMetricFamily(f"embedserve_{name}", text, labels=["shard", *labels])
        for values, value in series.items():
            family.add_metric([self._shard, *values], value)
        self.append(family)

    def counters(
        self, name: str, text: str, labels: Sequence[str], series: Mapping[tuple[str, ...], float]
    ) -> None:
        family = CounterMetricFamily(f"embedserve_{name}", text, labels=["shard", *labels])
        for values, value in series.items():
            family.add_metric([self._shard, *values], value)
        self.append(family)

    def refusals(self, by_limit: Mapping[str, int]) -> None:
        series: dict[tuple[str, ...], float] = {(name,): count for name, count in by_limit.items()}
        self.counters("limit_refusals", "Requests refused at a limit.", ["limit"], series)

    def histograms(
        self,
        name: str,
        text: str,
        labels: Sequence[str],
        series: Mapping[tuple[str, ...], Histogram],
        shown_bounds: Sequence[float] | None = None,
    ) -> None:
        """One that is still empty is left out. `shown_bounds` are some of each one's bounds."""
        family = HistogramMetricFamily(f"embedserve_{name}", text, labels=["shard", *labels])
        for values, histogram in series.items():
            if any(histogram.counts):
                counts = dict(
                    zip([*histogram.bounds, inf], accumulate(histogram.counts), strict=True)
                )
                bounds = [*(shown_bounds or histogram.bounds), inf]
                buckets = [(_bound_text(bound), counts[bound]) for bound in bounds]
                family.add_metric([self._shard, *values], buckets, histogram.total)
        self.append(family)
