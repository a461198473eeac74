"""What every scenario is given: the size of the run, its keys, and the report."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import TypeAlias

import numpy as np

from embedserve.core.dtypes import Keys
from loadtests.bench.race import Rounds, family, race
from loadtests.bench.turns import Turn
from loadtests.keys import Shape, uniform, zipf
from loadtests.release import RELEASED_COMMIT, Release
from loadtests.report import Report, Row

ROWS, DIM = 4_096, 64
WINDOW = 8
OURS, REDIS, ACTOR, STOCK = "embedserve", "Redis", "Ray actor", "stock grpcio"
RELEASED = RELEASED_COMMIT

Distribution: TypeAlias = Callable[[np.random.Generator, int, Shape], Keys]
DISTRIBUTIONS: dict[str, Distribution] = {"uniform": uniform, "Zipf": zipf}


@dataclass(frozen=True)
class Size:
    """`batches` make a turn. Scenarios whose turns take seconds have `long_rounds`."""

    keys: int
    batches: int
    rounds: int
    long_rounds: int


FULL = Size(keys=5_000_000, batches=128, rounds=9, long_rounds=5)
QUICK = Size(keys=200_000, batches=48, rounds=3, long_rounds=2)


@dataclass(frozen=True)
class Comparison:
    """One race for each distribution of keys."""

    report: Report
    title: str
    rounds: Mapping[str, Rounds]

    def show(self, rows_per_call: int | None) -> "Comparison":
        """Without `rows_per_call` there are no rates, as befits a tail latency."""
        rows = [
            {"keys": keys, **_describe(rounds, side, rows_per_call)}
            for keys, rounds in self.rounds.items()
            for side in rounds.seconds
        ]
        self.report.table(self.title, rows)
        return self

    def speed_at_least(
        self, on_uniform: float, on_zipf: float | None = None, *, over: str, side: str = OURS
    ) -> None:
        """With one bound, it holds for both distributions. Any further distribution has none."""
        for keys, bound in zip(DISTRIBUTIONS, (on_uniform, on_zipf or on_uniform), strict=True):
            what = f"{self.title}, {keys}: speed of {side} over {over}"
            self.report.at_least(what, self.rounds[keys].speedup(side, over), bound)

    def time_at_most(self, bound: float, over: str, side: str = OURS) -> None:
        for keys, rounds in self.rounds.items():
            what = f"{self.title}, {keys}: time of {side} over {over}"
            self.report.at_most(what, rounds.speedup(over, side), bound)


@dataclass(frozen=True)
class Bench:
    report: Report
    size: Size
    folder: Path
    loop: asyncio.Runner
    random: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))

    @cached_property
    def release(self) -> Release:
        return Release.extract(self.folder / "release")

    def draw(self, keys: str, batches: int, rows: int = ROWS) -> Keys:
        return DISTRIBUTIONS[keys](self.random, self.size.keys, (batches, rows))

    def compare(
        self,
        title: str,
        turns: Mapping[str, Turn],
        *,
        rows: int = ROWS,
        length: int = 1,
        rounds: int | None = None,
    ) -> Comparison:
        """Race on each distribution and print the table. A turn has `length` times the batches."""
        batches, rounds = length * self.size.batches, rounds or self.size.rounds
        results = {
            keys: race(turns, partial(self.draw, keys, batches, rows), rounds)
            for keys in DISTRIBUTIONS
        }
        return Comparison(self.report, title, results).show(rows)


def _describe(rounds: Rounds, side: str, rows_per_call: int | None) -> Row:
    first, seconds = family(next(iter(rounds.seconds))), rounds.median_s(side)
    row = {"side": side, "µs a call": 1e6 * seconds}
    if rows_per_call:
        row["million rows/s"] = rows_per_call / seconds / 1e6
    if family(side) == first:
        return row
    speedups = rounds.speedups(first, side)
    spread = {"lowest": min(speedups), "highest": max(speedups)}
    return row | {f"speed of {first} over it": rounds.speedup(first, side), **spread}
