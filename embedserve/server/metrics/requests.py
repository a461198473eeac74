"""Requests by method and status. The gateway and each shard count their own."""

import time
from collections import Counter, defaultdict
from dataclasses import fields, replace
from functools import partial

from embedserve.core.activity import LATENCY_BOUNDS_S, ProcessActivity
from embedserve.core.errors import Error, ResourceExhausted
from embedserve.core.histogram import SECONDS_BUCKETS, Histogram
from embedserve.core.limits import Limits
from embedserve.server.metrics.families import Families
from embedserve.server.metrics.process import add_process

# The limits that are no setting. Each series starts at 0, or Prometheus would miss its first rise.
_FIXED_LIMITS = (
    *("batches", "message_fields", "purged_keys", "projections", "rows_per_shard"),
    *("groups", "steps_ahead", "waiting_bytes", "scans", "top_k_size", "top_k_calls"),
    *("device_memory", "disk", "log_size", "connections", "http2", "other"),
)
_LOOKUPS, _PUSHES = ("Lookup", "LookupStream"), ("Push", "PushStream")


class RequestMetrics:
    """A request on a stream counts as one. Use it on the server's event loop."""

    def __init__(self) -> None:
        self.unanswered = 0
        # By method, of all answers.
        self.seconds = defaultdict[str, Histogram](partial(Histogram, LATENCY_BOUNDS_S))
        self.worker_busy_s = 0.0
        settings = (field.name for field in fields(Limits))
        self.refusals = Counter(dict.fromkeys((*settings, *_FIXED_LIMITS), 0))  # by limit
        self._failures: Counter[tuple[str, ...]] = Counter()
        self._loop_busy_before_s = time.thread_time()

    def failed(self, method: str, failure: BaseException) -> None:
        """Give an answer that `seconds` counts another status than OK."""
        if not isinstance(failure, Error):
            self._failures[method, "CANCELLED"] += 1
            return
        self._failures[method, failure.status_name] += 1
        if failure.limit or isinstance(failure, ResourceExhausted):
            self.refusals[failure.limit or "other"] += 1

    def add_to(self, families: Families) -> None:
        answers = Counter[tuple[str, ...]]()
        for method, seconds in self.seconds.items():
            answers[method, "OK"] = sum(seconds.counts)
        for (method, status), count in self._failures.items():
            answers[method, status] = count
            answers[method, "OK"] -= count
        families.counters("requests", "Requests answered.", ["method", "status"], +answers)
        families.histograms(
            "request_duration_seconds",
            "Time from a request's arrival to its answer.",
            ["method"],
            {(method,): seconds for method, seconds in self.seconds.items()},
            shown_bounds=SECONDS_BUCKETS,
        )
        families.refusals(self.refusals)
        families.counters("busy_seconds", "Time spent serving requests.", [], {(): self._busy_s})
        add_process(families)

    def added_to(self, process: ProcessActivity) -> ProcessActivity:
        return replace(
            process,
            busy_s=self._busy_s,
            refusals=process.refusals + self.refusals.total(),
            lookups=self._counts(_LOOKUPS),
            pushes=self._counts(_PUSHES),
        )

    @property
    def _busy_s(self) -> float:
        # Requests that queue in a socket or inside grpcio have not arrived yet, so no duration and
        # no depth can show them. They queue only while this rises by one second per second.
        return time.thread_time() - self._loop_busy_before_s + self.worker_busy_s

    def _counts(self, methods: tuple[str, ...]) -> list[int]:
        return list(map(sum, zip(*(self.seconds[name].counts for name in methods), strict=True)))
