"""Runs the cores of a launch one after another, in shuffled order, through at most one barrier."""

import random

_order = random.Random(0)


class Deadlock(Exception):
    pass


class Cores:
    """A core that reaches the barrier runs all that have yet to start, and only then goes on."""

    def __init__(self, count, run_core, all_arrived=lambda: None):
        self._count, self._run_core, self._all_arrived = count, run_core, all_arrived
        self._unstarted, self._arrivals = _order.sample(range(count), count), 0

    def run(self):
        self._start_the_rest()
        if self._arrivals not in (0, self._count):
            raise Deadlock(f"{self._count} cores came to a barrier {self._arrivals} times")

    def barrier(self):
        self._arrivals += 1
        if self._arrivals == self._count:
            self._all_arrived()
        self._start_the_rest()

    def _start_the_rest(self):
        while self._unstarted:
            self._run_core(self._unstarted.pop())
