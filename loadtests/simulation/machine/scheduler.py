"""Virtual time, and the one queue from which everything in a simulation runs."""

import hashlib
import heapq
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from random import Random
from typing import ClassVar, NamedTuple, TypeAlias

Action: TypeAlias = Callable[[], object]

_EVENT_S = 1e-6  # what each event takes, so that a busy loop cannot stop time
_LONGEST_BLOCK_S = 60.0


class Violation(Exception):
    """The product has broken a promise."""


class Killed(BaseException):
    """Unwinds the code of a process that has died."""


@dataclass
class Clock:
    """How far a host's clocks are from virtual time. Only the wall clock ever jumps."""

    wall_s: float
    monotonic_s: float
    was_set_back: bool = False

    def set(self, wall_s: float) -> None:
        self.was_set_back |= wall_s < self.wall_s
        self.wall_s = wall_s


@dataclass(eq=False)
class Process:
    """`name` is also its host's. A dead one never runs again, and a frozen one once it thaws."""

    name: str
    clock: Clock
    is_alive: bool = True
    is_frozen: bool = False
    on_death: dict[Action, None] = field(default_factory=dict)
    missed: list["Event"] = field(default_factory=list)


class Event(NamedTuple):
    at_s: float
    number: int
    process: Process
    action: Action
    is_thread: bool


class Scheduler:
    """Runs events one at a time, in order. `current` is the process whose code is running."""

    active: ClassVar["Scheduler"]

    def __init__(self, rng: Random) -> None:
        self.rng, self.now_s = rng, 0.0
        self.current = self.outside = Process("outside", Clock(0, 0))
        self.failure: BaseException | None = None
        self.trace = hashlib.sha256()
        self.lines: list[str] = []
        self._queue: list[Event] = []
        self._numbers = itertools.count()

    def after(
        self, delay_s: float, action: Action, process: Process | None = None, thread: bool = False
    ) -> None:
        event = Event(
            self.now_s + delay_s, next(self._numbers), process or self.outside, action, thread
        )
        heapq.heappush(self._queue, event)

    def run_until(self, is_done: Callable[[], bool]) -> None:
        """Raises the first failure."""
        while not (self.failure or is_done()):
            self._run(heapq.heappop(self._queue))
        if self.failure:
            raise self.failure

    def block_loop_until(self, is_done: Callable[[], bool]) -> None:
        """The current event loop waits for its own threads. All else is that much later."""
        process, began_s, others = self.current, self.now_s, []
        while process.is_alive and not is_done():
            if not self._queue or self.now_s - began_s > _LONGEST_BLOCK_S:
                self.fail(Violation(f"the event loop of {process.name} is blocked for good"))
                self.kill(process)
            elif (event := heapq.heappop(self._queue)).process is process and event.is_thread:
                self._run(event)
            else:
                others.append(event)
        for event in others:
            heapq.heappush(self._queue, event)
        if not process.is_alive:
            raise Killed

    def kill(self, process: Process) -> None:
        if process.is_alive:
            process.is_alive = False
            for action in list(process.on_death):
                action()

    def thaw(self, process: Process) -> None:
        process.is_frozen = False
        while process.missed:
            heapq.heappush(self._queue, process.missed.pop())

    def fail(self, failure: BaseException) -> None:
        if self.failure is None and self.current.is_alive:
            self.note(f"FAILED: {failure!r}")
            self.failure = failure

    def note(self, text: str) -> None:
        """Add a line to the trace."""
        self.lines.append(f"{self.now_s:11.6f} {self.current.name:<12} {text}")
        self.trace.update(self.lines[-1].encode())

    def _run(self, event: Event) -> None:
        process = event.process
        if not process.is_alive:
            return
        if process.is_frozen:
            process.missed.append(event)
            return
        self.now_s = max(self.now_s + _EVENT_S, event.at_s)
        earlier, self.current = self.current, process
        try:
            event.action()
        finally:
            self.current = earlier
