"""Chooses the server that answers each read.

Reads go to the `current` server, which is the first address to begin with. It changes in two ways:

- **It is left** when a read has failed or is slow there, it then fails a probe, and another server
  passes one. Its reads are interrupted, and made again. Slowness alone is no fault, since a large
  read takes long on any server.
- **An earlier address takes over** once it is no longer avoided, and passes a probe.

Before either, reads pause until the new server has all that the primary had at the last answer, so
that no row goes back in time. If it does not get there, an earlier address waits for another
chance. A failed server is left all the same, for the server that is least behind.
"""

import math
import time
from collections.abc import Awaitable, Callable, Collection, Coroutine, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass
from typing import Any, TypeVar

from embedserve.client.failover.replica import Replica
from embedserve.core.deadline import Backoff, Deadline
from embedserve.core.definition import TableRef
from embedserve.core.errors import (
    DataLoss,
    DeadlineExceeded,
    Error,
    FailedPrecondition,
    MissingKey,
    NotFound,
    Unavailable,
)
from embedserve.wire.runtime.interface import Promise, Runtime

T = TypeVar("T")

# The longest wait for a probe, or for a server to catch up. A call may need four such waits.
_STEP_S, _STEPS_PER_CALL = 0.5, 5
_SHORTEST_STEP_S = 0.1  # in which a healthy server can answer a probe
_SEARCH_S = 3.0  # for the primary, whose status takes 2 s if a shard is frozen
# The least time between two probes of a server that no read has failed on.
_PROBE_PERIOD_S = 1.0
_TICK_S, _POLL_S = 0.02, 0.005
_IDLE_S = 5.0  # after which the background task ends


@dataclass(slots=True, eq=False)
class _Attempt:
    replica: Replica
    step_s: float
    slow_at: float


class Selector:
    """`replicas` are in the order of preference. Threads may share it."""

    def __init__(self, runtime: Runtime, replicas: Sequence[Replica], waits: bool) -> None:
        self.replicas, self.current = replicas, replicas[0]
        self._runtime, self._waits_for_server = runtime, waits
        self._attempts: set[_Attempt] = set()
        self._answered_at = -math.inf
        self._step_s = _STEP_S  # of the last call
        self._begun_at = self._next_return_at = 0.0
        # Times, so that no interrupt can leave them set for good.
        self._choosing_until = self._paused_until = 0.0
        self._is_watching = self._is_closed = False

    async def read(
        self,
        work: Callable[[Replica], Awaitable[T]],
        deadline: Deadline,
        tables: Collection[TableRef] = (),
        first: Replica | None = None,
    ) -> T:
        """Do `work` with one server after another, until one answers or the deadline passes.

        Those known to lack any of `tables` are asked last, and `first` before the current one.
        """
        backoff = Backoff()
        self._step_s = step_s = _step_within(deadline.timeout_s)
        failures: dict[Replica, Error] = {}
        failing_since: dict[Replica, float] = {}
        while True:
            if self._paused_until:
                await self._wait_out_pause(min(step_s, deadline.left_s / 2))
            current, lacking = self.current, []
            for replica in self._in_turn(tables, first):
                try:
                    result = await self._attempt(replica, work, deadline, step_s)
                except (NotFound, DataLoss) as error:
                    if await self._is_final(error, replica, min(step_s, deadline.left_s)):
                        raise
                    lacking.append(error)
                    continue
                except Unavailable as error:
                    failures[replica] = error
                except DeadlineExceeded as error:  # which says less
                    failures.setdefault(replica, error)
                else:
                    if self._accepts(current):
                        return result
                    break
                replica.session.is_ready = False
                # A first failure may be no more than a route or a catalog that is out of date.
                is_first = replica not in failing_since
                failing_s = time.monotonic() - failing_since.setdefault(replica, time.monotonic())
                if is_first or self.current is not current or not deadline.left_s:
                    break
                review = self._in_background(self._review(replica, step_s, failing_s > step_s))
                if await review.wait(deadline.at) is not False or self.current is not current:
                    break
                # So that a server that is only slow has time to answer a probe in the end.
                step_s = max(step_s, min(1.5 * step_s, deadline.left_s / _STEPS_PER_CALL))
            else:
                if len(lacking) == len(self.replicas):
                    raise lacking[-1]
                if not self._waits_for_server:
                    raise _as_one(failures.values())
            if self.current is current or not deadline.left_s:
                pause_s = backoff.next_pause_s(deadline.left_s)
                if pause_s is None:
                    raise _as_one(failures.values())
                await self._runtime.sleep(pause_s)

    async def find_primary(self, timeout_s: float) -> Replica:
        """The last address that answers and is no follower."""
        replicas, problems = self.replicas[::-1], []
        probes = self._probes(replicas, min(timeout_s / 2, _SEARCH_S))
        for replica, probe in zip(replicas, probes, strict=True):
            outcome = await probe.wait(None)
            if replica.is_primary:
                return replica
            if replica.is_primary is None and isinstance(outcome, Error):
                is_silent = isinstance(outcome, DeadlineExceeded)
                problems.append(Unavailable(str(outcome)) if is_silent else outcome)
        if problems:
            raise _as_one(problems)
        raise FailedPrecondition(
            "every address of this client is a follower, which takes no changes; "
            f"add that of the primary, {replicas[0].primary_address}"
        )

    async def close(self) -> None:
        self._is_closed = True
        for replica in self.replicas:
            await replica.session.close()
        deadline = Deadline(_STEP_S)  # an event loop must not be left with the background task
        while self._is_watching and deadline.left_s:
            await self._runtime.sleep(_POLL_S)

    # One read.

    def _in_turn(self, tables: Collection[TableRef], first: Replica | None) -> Iterator[Replica]:
        now, best = time.monotonic(), self.current
        if first and first.avoided_until < now:
            best = first
        rest = self.replicas
        if not best.lacks(tables):
            yield best
            rest = [replica for replica in rest if replica is not best]
        yield from sorted(rest, key=lambda each: (each.lacks(tables), each.avoided_until > now))

    async def _attempt(
        self,
        replica: Replica,
        work: Callable[[Replica], Awaitable[T]],
        deadline: Deadline,
        step_s: float,
    ) -> T:
        now = self._begun_at = time.monotonic()
        attempt = _Attempt(replica, step_s, now + step_s / 2)
        try:
            self._attempts.add(attempt)
            if not self._is_watching:
                self._start_watching()
            if not replica.session.is_ready:  # its search for the shards cannot be interrupted
                await replica.session.refresh(Deadline(min(deadline.left_s, 4 * step_s)))
            return await work(replica)
        finally:
            self._attempts.discard(attempt)

    async def _is_final(self, error: Error, replica: Replica, step_s: float) -> bool:
        """A follower may not have a table yet, or not follow it, or have lost its copy."""
        if isinstance(error, MissingKey):
            return True
        if replica.is_primary is None:
            await replica.probe(step_s)
        if not replica.is_primary:
            replica.note_lacking()
        return bool(replica.is_primary)

    def _accepts(self, current: Replica) -> bool:
        """An answer that comes after a move may be newer than what the new server has."""
        with self._runtime.lock:
            self._waits_for_server = True
            if self.current is not current:
                return False
            self._answered_at = time.monotonic()
            return True

    async def _wait_out_pause(self, longest_s: float) -> None:
        until = time.monotonic() + longest_s
        while time.monotonic() < min(until, self._paused_until):
            await self._runtime.sleep(_POLL_S)

    # Choosing.

    async def _review(self, suspect: Replica, step_s: float, is_hopeless: bool = False) -> bool:
        """Whether it is healthy. If not, and another server is, its reads go there."""
        current, until = self.current, time.monotonic() + 3 * step_s
        while not self._begin_choosing(3 * step_s):
            await self._runtime.sleep(_POLL_S)
            if self.current is not current or time.monotonic() > until:
                return False
            if suspect.avoided_until > time.monotonic() and not self._choosing_until:
                return False  # as another caller has just found
        with self._choosing():
            if not (is_hopeless or await suspect.probe(step_s)):
                return True
            suspect.avoid()
            if await self._leave(suspect, step_s):
                await suspect.connector.interrupt()
        return False

    async def _leave(self, suspect: Replica, step_s: float) -> bool:
        """False if there is nowhere to go."""
        others = [replica for replica in self.replicas if replica is not suspect]
        others.sort(key=lambda replica: replica.avoided_until > time.monotonic())
        healthy, waiting = [], None
        for replica, probe in zip(others, self._probes(others, step_s), strict=True):
            if await probe.wait(None) is not True:
                replica.avoid()
                continue
            waiting = waiting or Deadline(step_s)
            if suspect is not self.current or await self._move_if_caught_up(replica, waiting):
                return True
            healthy.append(replica)
        if not (healthy or suspect.is_reachable):  # one that answers at all may have the rows
            healthy = [replica for replica in others if replica.is_reachable]
        if healthy and suspect is self.current:
            self.current = max(healthy, key=lambda replica: replica.complete_until)
        return bool(healthy)

    async def _go_back(self, step_s: float) -> None:
        earlier = self.replicas[: self.replicas.index(self.current)]
        earlier = [replica for replica in earlier if replica.avoided_until < time.monotonic()]
        for replica, probe in zip(earlier, self._probes(earlier, _STEP_S), strict=True):
            is_healthy = await probe.wait(None) is True
            if is_healthy and self._begin_choosing(step_s):
                with self._choosing():
                    is_earlier = self.replicas.index(replica) < self.replicas.index(self.current)
                    if not is_earlier or await self._move_if_caught_up(replica, Deadline(step_s)):
                        return

    async def _move_if_caught_up(self, replica: Replica, waiting: Deadline) -> bool:
        """Reads pause meanwhile, or it would always be a little behind the last of them."""
        while True:
            with self._runtime.lock:
                if replica.complete_until >= self._answered_at:
                    self.current = replica
                    return True
            if not self._paused_until and replica.lag_s > waiting.left_s:
                return False
            self._paused_until = waiting.at
            await self._runtime.sleep(_POLL_S)
            if not waiting.left_s or await replica.probe(waiting.left_s):
                replica.avoid()  # so that reads do not pause for it again and again
                return False

    def _begin_choosing(self, duration_s: float) -> bool:
        """One at a time."""
        with self._runtime.lock:
            if time.monotonic() < self._choosing_until:
                return False
            self._choosing_until = time.monotonic() + duration_s
            return True

    @contextmanager
    def _choosing(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._choosing_until = self._paused_until = 0.0

    def _probes(self, replicas: Sequence[Replica], timeout_s: float) -> list[Promise[Any]]:
        """All at once. Each gives its problem, or else True."""

        async def probe(replica: Replica) -> Error | bool:
            return await replica.probe(timeout_s) or True

        return [self._in_background(probe(replica)) for replica in replicas]

    def _in_background(self, work: Coroutine[Any, Any, Error | bool]) -> Promise[Any]:
        """Its result, or False if it raises. It goes on when its caller stops waiting."""
        outcome = self._runtime.promise()

        async def run() -> None:
            result: Error | bool = False
            try:
                result = await work
            finally:
                with self._runtime.lock:
                    outcome.set(result)

        self._runtime.spawn(run())
        return outcome

    # Watching, for as long as there are calls.

    def _start_watching(self) -> None:
        with self._runtime.lock:
            if not (self._is_watching or self._is_closed):
                self._runtime.spawn(self._watch())
                self._is_watching = True

    async def _watch(self) -> None:
        try:
            while not self._is_closed and (
                self._attempts or time.monotonic() < self._begun_at + _IDLE_S
            ):
                await self._runtime.sleep(_TICK_S)
                now = time.monotonic()
                if slow := [each for each in list(self._attempts) if each.slow_at < now]:
                    await self._review_slow(slow[0].replica, min(each.step_s for each in slow))
                elif self.current is not self.replicas[0] and now > self._next_return_at:
                    self._next_return_at = now + _PROBE_PERIOD_S
                    self._runtime.spawn(self._go_back(self._step_s))
        finally:
            self._is_watching = False
        if self._attempts:  # one has begun just as this ended
            self._start_watching()

    async def _review_slow(self, replica: Replica, step_s: float) -> None:
        await self._review(replica, step_s)
        for attempt in list(self._attempts):
            if attempt.replica is replica:
                attempt.slow_at = time.monotonic() + _PROBE_PERIOD_S


def _step_within(timeout_s: float) -> float:
    return max(_SHORTEST_STEP_S, min(_STEP_S, timeout_s / _STEPS_PER_CALL))


def _as_one(failures: Collection[Error]) -> Error:
    """The first, with the words of all."""
    error = copy(next(iter(failures), DeadlineExceeded("a read was not answered in time")))
    if len(failures) > 1:
        error.args = ("; ".join(map(str, failures)),)
    return error
