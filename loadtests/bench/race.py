"""Sides take turns on the same input, so that a noisy moment costs a round and not a side."""

import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")


def family(side: str) -> str:
    """A side is named "Redis, Lua" if it is one of several ways to use Redis."""
    return side.partition(", ")[0]


@dataclass(frozen=True)
class Rounds:
    """Each side's seconds in each round. A family's name stands for its fastest side."""

    seconds: Mapping[str, list[float]]

    def of(self, name: str) -> list[float]:
        sides = (times for side, times in self.seconds.items() if name in (side, family(side)))
        return min(sides, key=statistics.median)

    def median_s(self, name: str) -> float:
        return statistics.median(self.of(name))

    def speedups(self, name: str, over: str) -> list[float]:
        return [other / own for own, other in zip(self.of(name), self.of(over), strict=True)]

    def speedup(self, name: str, over: str) -> float:
        return statistics.median(self.speedups(name, over))


def slopes(rounds: Rounds, name: str, few: int, many: int) -> list[float]:
    """Each round's seconds for one more of something, from sides named like "ours, 2"."""
    pairs = zip(rounds.of(f"{name}, {few}"), rounds.of(f"{name}, {many}"), strict=True)
    return [(with_many - with_few) / (many - few) for with_few, with_many in pairs]


def race(turns: Mapping[str, Callable[[T], float]], draw: Callable[[], T], rounds: int) -> Rounds:
    """After a round to warm up. Each round has new input, and the next side goes first."""
    sides = list(turns)
    seconds: dict[str, list[float]] = {side: [] for side in sides}
    for number in range(1 + rounds):
        drawn, first = draw(), number % len(sides)
        for side in sides[first:] + sides[:first]:
            seconds[side].append(turns[side](drawn))
    return Rounds({side: times[1:] for side, times in seconds.items()})
