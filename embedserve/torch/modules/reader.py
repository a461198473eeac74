"""A module's reads: made when they are needed, or ahead of time."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from embedserve.client.many_tables import Joined, get_joined, pool
from embedserve.core.bags import Bags
from embedserve.core.dtypes import Array, Keys, Positions
from embedserve.core.reads import Result
from embedserve.torch.job import Job
from embedserve.torch.training.gradients import DistinctKeys, Gradients

if TYPE_CHECKING:
    from embedserve.torch.modules.base import TableModule

MAX_PREFETCHES = 16
MAX_STALE_STEPS = 2


@dataclass(frozen=True, eq=False)
class Request:
    """One float32 row for each of the flat `keys`, or each bag's sum. It owns its arrays.

    `modules` have distinct tables of one dim, and `owners` says whose each key is. Without
    `owners` there is one module.
    """

    modules: Sequence["TableModule"]
    keys: Keys
    bags: Bags | None = None
    owners: Positions | None = None

    @cached_property
    def distinct(self) -> DistinctKeys:
        return DistinctKeys(self.keys, self.owners, len(self.modules))

    def matches(self, other: "Request") -> bool:
        mine, theirs = self._arrays, other._arrays
        return all(
            a is b if a is None or b is None else np.array_equal(a, b)
            for a, b in zip(mine, theirs, strict=True)
        )

    def joined(self) -> Joined:
        return Joined(
            [each.table for each in self.modules], self.distinct.keys, self.distinct.bounds
        )

    def result(self, distinct: Result) -> Array:
        """From the rows of the distinct keys."""
        rows, places = distinct.rows, self.distinct.places
        if distinct.places is not None:
            places = distinct.places.take(places)
        if (bags := self.bags) is None:
            return rows.take(places, axis=0)
        weights = None if bags.weights is None else torch.from_numpy(bags.weights)
        table, indices, offsets = map(torch.from_numpy, (rows, places, bags.offsets[:-1]))
        return torch.embedding_bag(table, indices, offsets, per_sample_weights=weights)[0].numpy()

    def gradients(self, of_result: Array) -> list[Gradients]:
        """For each table."""
        if (bags := self.bags) is None:
            return self.distinct.gradients(of_result)
        return self.distinct.gradients(of_result, bags.of_keys(), bags.weights)

    @property
    def _arrays(self) -> tuple[Array | None, ...]:
        of_bags = (None, None) if self.bags is None else (self.bags.offsets, self.bags.weights)
        return self.keys, self.owners, *of_bags


class _Prefetch(NamedTuple):
    requests: Sequence[Request]
    step: int
    tables: list[object]  # a resume replaces them
    results: Future[list[Array]]


class Reader:
    """A read is one round trip, and sees every step that the job took before it was asked for."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._ahead: deque[_Prefetch] = deque()
        self._thread = ThreadPoolExecutor(1, "embedserve-prefetch")

    def __deepcopy__(self, _: Any) -> "Reader":
        return Reader(self._job)

    def read(self, requests: Sequence[Request]) -> list[Array]:
        flush = self._flusher(requests)
        prefetched = self._take(requests)
        results = prefetched.result() if prefetched else _read(flush, requests)
        trained = self._job._trained if torch.is_grad_enabled() else ()
        for module in _modules(requests):
            if module._table_name not in trained:  # a publish shuts out the others' next step
                module._check_still_fits()
        return results

    def prefetch(self, requests: Sequence[Request]) -> None:
        if any(module.table.definition.deterministic for module in _modules(requests)):
            return  # which steps the read saw would depend on timing
        flush = self._flusher(requests)
        if len(self._ahead) == MAX_PREFETCHES:
            self._ahead.popleft().results.cancel()
        results = self._thread.submit(_read, flush, requests)
        self._ahead.append(_Prefetch(requests, self._job.next_step, _tables(requests), results))

    def _flusher(self, requests: Sequence[Request]) -> Callable[[], None]:
        return self._job.flusher(*[module._table_name for module in _modules(requests)])

    def _take(self, requests: Sequence[Request]) -> Future[list[Array]] | None:
        while self._ahead and self._job.next_step - self._ahead[0].step > MAX_STALE_STEPS:
            self._ahead.popleft().results.cancel()
        for index, prefetch in enumerate(self._ahead):
            is_current = prefetch.tables == _tables(requests)
            if is_current and all(map(Request.matches, prefetch.requests, requests)):
                del self._ahead[index]
                return prefetch.results
        return None


def _read(flush: Callable[[], None], requests: Sequence[Request]) -> list[Array]:
    first = requests[0]
    fresh = bool(first.modules[0].job._trained)
    if first.owners is None and (bags := first.bags) is not None:
        flush()
        return [pool(first.modules[0].table, first.keys, bags, fresh=fresh)]
    rows = get_joined([request.joined() for request in requests], flush, fresh=fresh)
    return list(map(Request.result, requests, rows))


def _modules(requests: Sequence[Request]) -> list["TableModule"]:
    return [module for request in requests for module in request.modules]


def _tables(requests: Sequence[Request]) -> list[object]:
    return [module.table for module in _modules(requests)]
