"""Requests by method and status. The gateway and each shard count their own."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import fields

from prometheus_client import CollectorRegistry, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from embedserve.core.errors import Error
from embedserve.core.limits import Limits
from embedserve.server.metrics.histograms import SECONDS_BUCKETS, Histograms


class RequestMetrics(Collector):
    """`shard` is a shard's id, or "gateway". A request on a stream counts as one."""

    def __init__(self, registry: CollectorRegistry, shard: str) -> None:
        self.unanswered = 0
        self._shard = shard
        self._answers: Counter[tuple[str, str]] = Counter()
        self._refusals = dict.fromkeys((field.name for field in fields(Limits)), 0)
        self._gauges: list[tuple[str, str, Callable[[], int]]] = []
        self._seconds = Histograms(
            registry,
            "embedserve_request_duration_seconds",
            "Time from a request's arrival to its answer.",
            shard,
            ["method"],
            SECONDS_BUCKETS,
        )
        text = "Requests that have arrived and are not yet answered."
        self.watch("queue_depth", text, lambda: self.unanswered)
        registry.register(self)

    def watch(self, name: str, text: str, read: Callable[[], int]) -> None:
        self._gauges.append((f"embedserve_{name}", text, read))

    def answered(self, method: str, seconds: float, failure: BaseException | None) -> None:
        status = "OK" if failure is None else "CANCELLED"
        if isinstance(failure, Error):
            status = failure.status_name
            if failure.limit in self._refusals:
                self._refusals[failure.limit] += 1
        self.unanswered -= 1
        self._answers[method, status] += 1
        self._seconds.observe(seconds, method)

    def collect(self) -> Iterator[Metric]:
        requests = CounterMetricFamily(
            "embedserve_requests", "Requests answered.", labels=["shard", "method", "status"]
        )
        for labels, count in self._answers.items():
            requests.add_metric([self._shard, *labels], count)
        refusals = CounterMetricFamily(
            "embedserve_limit_refusals",
            "Requests refused because a setting was reached.",
            labels=["shard", "limit"],
        )
        for limit, count in self._refusals.items():
            refusals.add_metric([self._shard, limit], count)
        yield from (requests, refusals)
        for name, text, read in self._gauges:
            gauge = GaugeMetricFamily(name, text, labels=["shard"])
            gauge.add_metric([self._shard], read())
            yield gauge
