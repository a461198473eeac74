"""The model of a table that is only added to. It shares no code with the product.

Push number n adds 1 to column n of its keys' rows, and to the nth column from the end. So a row
says which pushes it has had, and how often, and half a row does not read the same backwards.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from loadtests.simulation.machine.scheduler import Violation
from loadtests.simulation.world import World

Mask: TypeAlias = NDArray[np.bool_]  # by key and push

KEYS, PUSHES = 12, 128
DIM = 2 * PUSHES
ALL_KEYS = np.arange(KEYS)


@dataclass
class Entry:
    """One push. Its `era` is the ledger's when it began."""

    number: int
    keys: NDArray[np.int64]
    values: NDArray[np.float32]
    began_s: float
    era: int


class Bounds(NamedTuple):
    """What a moment's rows must hold, and what they may."""

    must: Mask
    may: Mask


class Reading(NamedTuple):
    must: Mask
    era: int


class Ledger:
    """An era ends when rows may have gone back: by a restore, or with the power.

    A table that `expires` has a `ttl_s` of a day, which is far longer than a run.
    """

    def __init__(self, world: World, name: str, *, expires: bool = False) -> None:
        self._world, self._name, self._expires = world, name, expires
        self._must, self._may = np.zeros((2, KEYS, PUSHES), bool)
        self._refused, self._open = np.zeros((2, PUSHES), bool)
        self._acknowledged_s = np.full(PUSHES, math.inf)
        self._count = self._push_era = self._read_era = 0
        self._during_restore: NDArray[np.bool_] | None = None  # the pushes that overlap one
        self.replaced_s = -1.0  # when the rows under its name last gave way to others
        self._known_s: dict[str, float] = {}  # by host, when its last acknowledged push began
        world.on_power_cut.append(self._lose_power)

    @property
    def is_full(self) -> bool:
        return self._count == PUSHES

    def is_news(self) -> bool:
        """Whether the rows may have been replaced since the current process last saw the table."""
        return self.replaced_s > self._known_s.get(self._world.scheduler.current.name, -1)

    def begin(self) -> Entry:
        rng, number = self._world.rng, self._count
        self._count += 1
        keys = np.array(rng.sample(range(KEYS), rng.choice([1, 2, 5, KEYS])))
        values = np.zeros((len(keys), DIM), np.float32)
        values[:, [number, -1 - number]] = 1
        entry = Entry(number, keys, values, self._world.now_s, self._push_era)
        self.reopen(entry)
        return entry

    def reopen(self, entry: Entry) -> None:
        """It is being sent."""
        self._note(entry, f"is sent to keys {entry.keys.tolist()}")
        self._may[entry.keys, entry.number] = self._open[entry.number] = True
        if self._during_restore is not None:
            self._during_restore[entry.number] = True

    def acknowledge(self, entry: Entry) -> None:
        self._end(entry, "acknowledged")
        self._known_s[self._world.scheduler.current.name] = entry.began_s
        if entry.era == self._push_era and self._during_restore is None:
            self._must[entry.keys, entry.number] = True
            self._acknowledged_s[entry.number] = self._world.now_s

    def refuse(self, entry: Entry) -> None:
        self._end(entry, "refused")
        self._refused[entry.number] = True
        self._forbid(self._must & self._refused, "was refused, after a read had shown it")

    def give_up(self, entry: Entry) -> None:
        self._end(entry, "in doubt")

    def begin_read(self) -> Reading:
        return Reading(self._must.copy(), self._read_era)

    def bounds(self, reading: Reading) -> Bounds:
        """For any moment since the reading began."""
        may_have_expired = self._expires and self._world.has_started_on_wrong_day
        if self._is_steady(reading) and not may_have_expired:
            return Bounds(reading.must, self._may.copy())
        return Bounds(np.zeros_like(self._must), np.ones_like(self._may))

    def check(self, reading: Reading, keys: Any, rows: Any) -> None:
        self._world.checks["rows read"] += len(keys)
        counts, mirrored, is_read = np.zeros((3, KEYS, PUSHES))
        counts[keys], mirrored[keys], is_read[keys] = (
            rows[:, :PUSHES],
            rows[:, : PUSHES - 1 : -1],
            1,
        )
        must, may = self.bounds(reading)
        seen = counts == 1
        self._forbid(counts != mirrored, "is in half of the row")
        self._forbid(~seen & (counts != 0), "was applied more than once")
        self._forbid(seen & self._refused, "was refused, and is applied")
        self._forbid(seen & ~may, "is applied, but was never sent there or was rolled back")
        self._forbid(must & ~seen & (is_read == 1), "was acknowledged or seen, and is missing")
        if self._is_steady(reading):
            self._must |= seen

    def begin_restore(self) -> None:
        self._during_restore, self.replaced_s = self._open.copy(), math.inf
        self._push_era += 1
        self._read_era += 1

    def end_restore(self, saved: Bounds | None) -> None:
        """The rows are those that were `saved`, or else the restore has not happened."""
        assert self._during_restore is not None
        if saved:
            self._must, self._may = saved.must.copy(), saved.may | self._may & self._during_restore
        self._during_restore, self.replaced_s = None, self._world.now_s
        self._push_era += 1
        self._read_era += 1

    def _lose_power(self, lost_from_s: float) -> None:
        self._must &= self._acknowledged_s < lost_from_s
        self._read_era += 1
        self._push_era += lost_from_s < math.inf  # a shard may have lost its share of an open push

    def _is_steady(self, reading: Reading) -> bool:
        return reading.era == self._read_era and self._during_restore is None

    def _end(self, entry: Entry, outcome: str) -> None:
        self._open[entry.number] = False
        self._world.checks[f"pushes {outcome}"] += 1
        self._note(entry, f"is {outcome}")

    def _note(self, entry: Entry, text: str) -> None:
        self._world.note(f"{self._name}: push {entry.number} {text}")

    def _forbid(self, wrong: Any, what: str) -> None:
        if wrong.any():
            key, number = np.argwhere(wrong)[0]
            raise Violation(f"{self._name}, key {key}: push {number} {what}")
