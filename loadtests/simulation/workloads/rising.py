"""One caller that sets rows to ever higher numbers, for the workloads that check copies of them.

Every element of a row is the number of the push that set it. Other keys come and go beside them.
"""

from contextlib import suppress

import numpy as np

from embedserve import AsyncTable
from embedserve.core.dtypes import Array
from embedserve.core.errors import OutcomeUnknown
from loadtests.simulation.machine.scheduler import Violation
from loadtests.simulation.workloads.calling import PASSING, attempt, timeout_s
from loadtests.simulation.world import World

DIM = 4
# Enough that a write which a copy has missed is not soon covered by the next.
KEYS = np.arange(256)
_PASSING_KEYS = range(300, 340)


class Rising:
    def __init__(self, world: World) -> None:
        self._world = world
        self._began_s = [-1.0]  # by number
        self._acknowledged: list[tuple[float, list[int], int]] = []  # when, which keys, what

    async def write(self, table: AsyncTable) -> None:
        """For as long as the storm lasts."""
        world, rng = self._world, self._world.rng
        while world.is_stormy:
            await world.pause(0.1)
            keys = rng.sample([*KEYS.tolist(), *_PASSING_KEYS], rng.randint(1, 12))
            number = len(self._began_s)
            self._began_s.append(world.now_s)
            with suppress(*PASSING, OutcomeUnknown):
                rows = np.full((len(keys), DIM), number, np.float32)
                await attempt(world, table.set(keys, rows, timeout_s=timeout_s(world)))
                self._acknowledged.append((world.now_s, keys, number))
                world.checks["pushes acknowledged"] += 1
                doomed = rng.sample(_PASSING_KEYS, 4)
                await attempt(world, table.delete(doomed, timeout_s=timeout_s(world)))

    def check(self, what: str, rows: Array, as_of_s: float, earlier: Array | None = None) -> None:
        """The rows of `KEYS` are whole, and have what was acknowledged by then, or read before.

        Only what was pushed before the last power cut may have gone.
        """
        least = np.zeros(len(KEYS)) if earlier is None else earlier[:, 0].copy()
        for when_s, keys, number in self._acknowledged:
            if when_s <= as_of_s:
                some = [key for key in keys if key < len(KEYS)]
                least[some] = np.maximum(least[some], number)
        self._world.checks["rows read"] += len(rows)
        for key, (row, number) in enumerate(zip(rows.tolist(), least.astype(int), strict=True)):
            if len(set(row)) > 1:
                raise Violation(f"{what} has half a row for key {key}: {row}")
            if row[0] < number and self._began_s[number] > self._world.power_cut_s:
                raise Violation(f"{what} has {row[0]} for key {key}, which is older than {number}")

    def check_not_ahead(self, what: str, rows: Array, as_of_s: float, later: Array) -> None:
        """A copy that was current as of then has nothing that the table lacks `later`."""
        if self._world.power_cut_s < as_of_s and (ahead := (rows > later).any(axis=1)).any():
            raise Violation(f"{what} keeps rows that the table has lost: keys {KEYS[ahead]}")
