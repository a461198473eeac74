"""A module's reads: made when they are needed, or ahead of time."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from embedserve import Table
from embedserve.core.bags import Bags
from embedserve.core.dtypes import FLOAT32, Array, Keys
from embedserve.torch.job import Job

MAX_PREFETCHES = 16
MAX_STALE_STEPS = 2


@dataclass(frozen=True, eq=False)
class Request:
    """One float32 row for each of the flat `keys`, or each bag's sum. It owns its arrays."""

    keys: Keys
    bags: Bags | None = None

    def matches(self, other: "Request") -> bool:
        mine, theirs = self._arrays, other._arrays
        return len(mine) == len(theirs) and all(map(np.array_equal, mine, theirs))

    def read_from(self, table: Table) -> Array:
        if (bags := self.bags) is not None:
            return table.pool(self.keys, bags.offsets, "sum", bags.weights, True)
        distinct, places = np.unique(self.keys, return_inverse=True)
        rows: Array = table.get(distinct).astype(FLOAT32, copy=False)
        return rows.take(places, axis=0)

    @property
    def _arrays(self) -> list[Array]:
        of_bags = [] if self.bags is None else [self.bags.offsets, self.bags.weights]
        return [self.keys, *(array for array in of_bags if array is not None)]


class _Prefetch(NamedTuple):
    request: Request
    step: int
    rows: Future[Array]


class Reader:
    """A read sees every step that the job took before the read was asked for."""

    def __init__(self, table: Table, job: Job) -> None:
        self._table, self._table_name, self._job = table, table.name, job
        self._ahead: deque[_Prefetch] = deque()
        self._thread = ThreadPoolExecutor(1, "embedserve-prefetch")

    def read(self, request: Request) -> Array:
        flush = self._job.flusher(self._table_name)
        prefetched = self._take(request)
        return prefetched.result() if prefetched else self._read(flush, request)

    def prefetch(self, request: Request) -> None:
        if self._table.definition.deterministic:
            return  # which steps the read saw would depend on timing
        flush = self._job.flusher(self._table_name)
        if len(self._ahead) == MAX_PREFETCHES:
            self._ahead.popleft().rows.cancel()
        rows = self._thread.submit(self._read, flush, request)
        self._ahead.append(_Prefetch(request, self._job.next_step, rows))

    def _read(self, flush: Callable[[], None], request: Request) -> Array:
        flush()
        return request.read_from(self._table)

    def _take(self, request: Request) -> Future[Array] | None:
        while self._ahead and self._job.next_step - self._ahead[0].step > MAX_STALE_STEPS:
            self._ahead.popleft().rows.cancel()
        for index, prefetch in enumerate(self._ahead):
            if prefetch.request.matches(request):
                del self._ahead[index]
                return prefetch.rows
        return None
