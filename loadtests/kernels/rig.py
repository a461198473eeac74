"""What all kernel benchmarks share: memory, keys and the clock."""

import itertools
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from embedserve_kernels.cpu.memory import HugePages
from loadtests.keys import uniform, zipf

TABLE_BYTES = 512 << 20
LARGE_BATCH = 131_072

# One way to do an operator's work, given a batch of indices.
Route = Callable[[Tensor], object]

_TURN_S = 0.012
_DRAWN_AHEAD = 16
_LARGE_CALLS = 3  # in one turn
_HOPELESS = 4  # a route this many times slower than the best of its side is timed only once


@dataclass
class Rig:
    device: torch.device
    rounds: int
    random: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))
    _tables: dict[str, Tensor] = field(default_factory=dict)

    def table(self, name: str, dtype: torch.dtype, rows: int, width: int) -> Tensor:
        """Random rows at the start of the buffer called `name`, which every route is given."""
        if name not in self._tables:
            self._tables[name] = torch.from_numpy(HugePages(TABLE_BYTES).array).to(self.device)
        buffer = self._tables[name]
        if buffer.dtype != dtype:
            buffer = self._tables[name] = buffer.view(dtype)
            buffer.view(-1, 1 << 20).copy_(self.numbers(dtype, 1 << 20))
        return buffer[: rows * width].view(rows, width)

    def numbers(self, dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.from_numpy(self.random.standard_normal(shape)).to(dtype).to(self.device)

    def keys(self, pattern: str, rows: int, count: int) -> Tensor:
        """`count` indices: "uniform", "distinct", or "zipf" with the hot rows spread out."""
        if pattern == "distinct":
            keys = self.random.choice(rows, count, replace=False)
        else:
            keys = (uniform if pattern == "uniform" else zipf)(self.random, rows, count)
        return torch.from_numpy(keys).to(self.device)

    def race(
        self, ours: Mapping[str, Route], theirs: Mapping[str, Route], draw: Callable[[], Tensor]
    ) -> tuple[dict[str, float], str]:
        """Median seconds per call by route, and which of `theirs` was the fastest.

        Every call gets new indices, so none finds its rows in cache. Routes take turns of many
        calls: call by call, each side's idle threads would still be spinning on the other's cores.
        """
        routes = {**ours, **theirs}
        times: dict[str, list[float]] = {name: [] for name in routes}
        for _ in range(self.rounds):
            for name, route in routes.items():
                times[name] += self._turn(route, draw)
            best = min(min(times[name]) for name in theirs)
            hopeless = [name for name in theirs if min(times[name]) > _HOPELESS * best]
            routes = {name: route for name, route in routes.items() if name not in hopeless}
        medians = {name: statistics.median(samples) for name, samples in times.items()}
        return medians, min(theirs, key=medians.__getitem__)

    def race_threads(
        self, routes: Mapping[str, Route], draw: Callable[[], Tensor], threads: Sequence[int]
    ) -> dict[int, dict[str, float]]:
        """Median seconds per call, by number of threads and by route."""
        times: dict[tuple[int, str], list[float]] = defaultdict(list)
        for _, name, count in itertools.product(range(self.rounds), routes, threads):
            torch.set_num_threads(count)
            times[count, name] += [self._time(routes[name], draw()) for _ in range(_LARGE_CALLS)]
        return {
            count: {name: statistics.median(times[count, name]) for name in routes}
            for count in threads
        }

    def _turn(self, route: Route, draw: Callable[[], Tensor]) -> list[float]:
        times: list[float] = []
        while sum(times) < _TURN_S:
            # Drawn ahead, since drawing between two calls would empty the caches for the second.
            for indices in [draw() for _ in range(_DRAWN_AHEAD)]:
                if sum(times) < _TURN_S:
                    times.append(self._time(route, indices))
        return times

    def _time(self, route: Route, argument: Tensor) -> float:
        module = torch.get_device_module(self.device)
        module.synchronize()
        start = time.perf_counter()
        route(argument)
        module.synchronize()
        return time.perf_counter() - start


def short(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
