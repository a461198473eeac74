"""Requests by method and status. The gateway and each shard count their own."""

from collections.abc import Callable
from dataclasses import fields
from functools import cache
from time import perf_counter

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, disable_created_metrics

from embedserve.core.errors import Error
from embedserve.core.limits import Limits

SECONDS_BUCKETS = [float(f"{step}e{power}") for power in range(-5, 2) for step in (1, 2.5, 5)]

disable_created_metrics()  # type: ignore[no-untyped-call]


class RequestMetrics:
    """`shard` is a shard's id, or "gateway". A request on a stream counts as one."""

    def __init__(self, registry: CollectorRegistry, shard: str) -> None:
        requests = Counter(
            "embedserve_requests",
            "Requests answered.",
            ["shard", "method", "status"],
            registry=registry,
        )
        seconds = Histogram(
            "embedserve_request_duration_seconds",
            "Time from a request's arrival to its answer.",
            ["shard", "method"],
            buckets=SECONDS_BUCKETS,
            registry=registry,
        )
        depth = Gauge(
            "embedserve_queue_depth",
            "Requests that have arrived and are not yet answered.",
            ["shard"],
            registry=registry,
        )
        refusals = Counter(
            "embedserve_limit_refusals",
            "Requests refused because a setting was reached.",
            ["shard", "limit"],
            registry=registry,
        )
        self._refusals = {f.name: refusals.labels(shard, f.name) for f in fields(Limits)}
        self._streams, self._bytes = (
            Gauge(f"embedserve_{name}", text, ["shard"], registry=registry).labels(shard)
            for name, text in (
                ("open_streams", "Streams and unary calls that are open."),
                ("in_flight_bytes", "Requests and replies that are held in memory."),
            )
        )
        self._depth = 0
        depth.labels(shard).set_function(lambda: self._depth)
        self._requests = cache(lambda method, status: requests.labels(shard, method, status))
        self._seconds = cache(lambda method: seconds.labels(shard, method))

    def watch(self, open_streams: Callable[[], int], bytes_in_flight: Callable[[], int]) -> None:
        self._streams.set_function(open_streams)
        self._bytes.set_function(bytes_in_flight)

    def arrived(self) -> float:
        self._depth += 1
        return perf_counter()

    def answered(self, method: str, arrival: float, failure: BaseException | None) -> None:
        self._depth -= 1
        status = "OK" if failure is None else "CANCELLED"
        self._requests(method, failure.status_name if isinstance(failure, Error) else status).inc()
        self._seconds(method).observe(perf_counter() - arrival)
        if isinstance(failure, Error) and failure.limit in self._refusals:
            self._refusals[failure.limit].inc()
