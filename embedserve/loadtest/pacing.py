"""When requests are sent, and from when to when their latency counts."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from random import Random
from typing import NamedTuple, TypeAlias

Record: TypeAlias = Callable[[str, float, int], None]  # takes an operation, its seconds, its keys


class Request(NamedTuple):
    operation: str
    send: Callable[[], int]  # returns its number of keys


class Clock:
    """The time, and a sleep that `stop` cuts short."""

    def __init__(self) -> None:
        self.stopped = threading.Event()

    def now(self) -> float:
        return time.perf_counter()

    def sleep(self, seconds: float) -> None:
        self.stopped.wait(seconds)

    def stop(self) -> None:
        self.stopped.set()


class Schedule:
    """Hands out turns to all workers, from the moment that the first asks.

    Without a `rate` the loop is closed: a worker's turn is whenever it is free. With one it is
    open: turns fall at set times, and one that finds every worker busy is late, not skipped. Those
    times are evenly spaced, or with `random` they are Poisson arrivals.
    """

    def __init__(
        self, clock: Clock, duration_s: float, rate: float | None, random: Random | None = None
    ) -> None:
        self.clock, self._duration_s, self._rate, self._random = clock, duration_s, rate, random
        self.unsent = max(1, round(duration_s * rate)) if rate else 0
        self.idle_s = 0.0  # of all workers, waiting for their turns
        self._turns, self._turn_s = 0, 0.0
        self._start: float | None = None
        self._lock = threading.Lock()

    @property
    def elapsed_s(self) -> float:
        return 0.0 if self._start is None else self.clock.now() - self._start

    def await_turn(self) -> float | None:
        """The time at which the next request is meant to be sent, or None if the test is over."""
        with self._lock:
            now = self.clock.now()
            if self._start is None:
                self._start = now
            if not self._rate:
                intended = now if now - self._start < self._duration_s else None
            # A server that is too slow gets as long again to catch up.
            elif self.unsent and now - self._start < 2 * self._duration_s:
                intended = self._start + self._take_turn(self._rate)
                self.idle_s += max(0.0, intended - now)
            else:
                intended = None
        if intended is not None and intended > now:
            self.clock.sleep(intended - now)
        return None if self.clock.stopped.is_set() else intended

    def _take_turn(self, rate: float) -> float:
        """Its time after the start."""
        if self._random:  # the earliest of the unsent, which fall anywhere in the time that is left
            left_s = self._duration_s - self._turn_s
            self._turn_s += left_s * self._random.betavariate(1, self.unsent)
        else:
            self._turn_s = self._turns / rate
        self._turns, self.unsent = self._turns + 1, self.unsent - 1
        return self._turn_s


def drive(
    schedule: Schedule,
    requests: Iterator[Request],
    record: Record,
    window: int = 1,
    flush: Callable[[], None] = lambda: None,
) -> None:
    """Send one worker's requests. A latency runs from the intended time to the known answer.

    A send returns with fewer than `window` requests unanswered, and answers come in order. That is
    all that a pipelined writer tells, so its latencies may be too long, but never too short.
    """
    unanswered: deque[tuple[str, float, int]] = deque()

    def settle(leaving: int) -> None:
        now = schedule.clock.now()
        while len(unanswered) > leaving:
            operation, intended, keys = unanswered.popleft()
            if keys:  # a trace's request without keys is not sent
                record(operation, now - intended, keys)

    while (intended := schedule.await_turn()) is not None:
        request = next(requests)
        unanswered.append((request.operation, intended, request.send()))
        settle(window - 1)
    flush()
    settle(0)
