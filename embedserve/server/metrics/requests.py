"""Requests by method and status. The gateway and each shard count their own."""

import time
from collections import Counter, defaultdict
from dataclasses import fields

from embedserve.core.errors import Error
from embedserve.core.histogram import Histogram
from embedserve.core.limits import Limits
from embedserve.server.metrics.families import Families


class RequestMetrics:
    """A request on a stream counts as one."""

    def __init__(self) -> None:
        self.unanswered = 0
        self.seconds = defaultdict[str, Histogram](Histogram)  # by method, of all answers
        self.worker_busy_s = 0.0
        self._failures: Counter[tuple[str, ...]] = Counter()
        self._refusals = dict.fromkeys((field.name for field in fields(Limits)), 0)
        self._loop_busy_before_s = time.thread_time()

    def failed(self, method: str, failure: BaseException) -> None:
        """Give an answer that `seconds` counts another status than OK."""
        if not isinstance(failure, Error):
            self._failures[method, "CANCELLED"] += 1
            return
        self._failures[method, failure.status_name] += 1
        if failure.limit in self._refusals:
            self._refusals[failure.limit] += 1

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
        )
        families.counters(
            "limit_refusals",
            "Requests refused because a setting was reached.",
            ["limit"],
            {(limit,): count for limit, count in self._refusals.items()},
        )
        # Requests that queue in a socket or inside grpcio have not arrived yet, so no duration and
        # no depth can show them. They queue only while this rises by a second a second.
        busy_s = time.thread_time() - self._loop_busy_before_s + self.worker_busy_s
        families.counters("busy_seconds", "Time spent serving requests.", [], {(): busy_s})
