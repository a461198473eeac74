"""Takes a read to one server after another, and has those reviewed on which it fails or is slow.

Slowness alone is no fault, since a large read takes long on any server. So an attempt has all of
the call's time, and a background task interrupts it only if its server fails a review.
"""

import time
from collections.abc import Awaitable, Callable, Collection, Iterator
from dataclasses import dataclass
from typing import TypeVar

from embedserve.client.failover.replica import Replica
from embedserve.client.failover.selector import Selector, as_one
from embedserve.core.deadline import Backoff, Deadline
from embedserve.core.definition import TableRef
from embedserve.core.errors import (
    DataLoss,
    DeadlineExceeded,
    Error,
    MissingKey,
    NotFound,
    Unavailable,
)

T = TypeVar("T")

# A step is a share of the call's time, which must hold a slow attempt, a review and a new attempt.
_STEPS_PER_CALL = 5
_SHORTEST_STEP_S, _LONGEST_STEP_S = 0.1, 0.5
# The least time between two probes of a server that no read has failed on.
_PROBE_PERIOD_S = 1.0
_TICK_S = 0.02
_CLOSE_S = 0.5  # the longest wait for background tasks to end
_IDLE_S = 5.0  # after which the background task ends


@dataclass(slots=True, eq=False)
class _Attempt:
    replica: Replica
    step_s: float
    slow_at: float


class Reader:
    """Threads may share it."""

    def __init__(self, selector: Selector, wait_for_server: bool) -> None:
        self._selector, self._runtime = selector, selector.runtime
        self._waits_for_server = wait_for_server
        self._attempts: set[_Attempt] = set()
        self._step_s, self._begun_at = _LONGEST_STEP_S, 0.0  # of the last attempt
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
        selector, backoff = self._selector, Backoff()
        step_s = max(_SHORTEST_STEP_S, min(_LONGEST_STEP_S, deadline.timeout_s / _STEPS_PER_CALL))
        failures: dict[Replica, Error] = {}
        failing_since: dict[Replica, float] = {}
        while True:
            if selector.paused_until:
                await selector.wait_out_pause(min(step_s, deadline.left_s / 2))
            current, lacking = selector.current, []
            for replica in self._in_turn(first or current, tables):
                try:
                    result = await self._attempt(replica, work, deadline, step_s)
                except (NotFound, DataLoss) as error:
                    if await _is_final(error, replica, min(step_s, deadline.left_s)):
                        raise
                    lacking.append(error)
                    continue
                except Unavailable as error:
                    failures[replica] = error
                except DeadlineExceeded as error:  # which says less
                    failures.setdefault(replica, error)
                else:
                    self._waits_for_server = True
                    if selector.accepts_answer(current):
                        return result
                    break
                replica.session.is_ready = False
                # A first failure may be no more than a route or a catalog that is out of date.
                is_first = replica not in failing_since
                failing_s = time.monotonic() - failing_since.setdefault(replica, time.monotonic())
                if is_first or selector.current is not current or not deadline.left_s:
                    break
                review = selector.review(replica, step_s, is_hopeless=failing_s > step_s)
                if await review.wait(deadline.at) is not False or selector.current is not current:
                    break
                # So that a server that is only slow has time to answer a probe in the end.
                step_s = max(step_s, min(1.5 * step_s, deadline.left_s / _STEPS_PER_CALL))
            else:
                if len(lacking) == len(selector.replicas):
                    raise lacking[-1]
                if not self._waits_for_server:
                    raise as_one(failures.values())
            if selector.current is current or not deadline.left_s:
                pause_s = backoff.next_pause_s(deadline.left_s)
                if pause_s is None:
                    raise as_one(failures.values())
                await self._runtime.sleep(pause_s)

    async def close(self) -> None:
        self._is_closed = True
        for replica in self._selector.replicas:
            await replica.session.close()
        # With the connections closed, all tasks end soon. An event loop must not be left with one.
        await self._selector.wait_until_idle(Deadline(_CLOSE_S))

    def _in_turn(self, best: Replica, tables: Collection[TableRef]) -> Iterator[Replica]:
        rest, current = self._selector.replicas, self._selector.current
        if best is not current and best.is_avoided:
            best = current
        if not best.lacks(tables):
            yield best
            rest = [replica for replica in rest if replica is not best]
        yield from sorted(rest, key=lambda each: (each.lacks(tables), each.is_avoided))

    async def _attempt(
        self,
        replica: Replica,
        work: Callable[[Replica], Awaitable[T]],
        deadline: Deadline,
        step_s: float,
    ) -> T:
        self._step_s, self._begun_at = step_s, time.monotonic()
        attempt = _Attempt(replica, step_s, self._begun_at + step_s / 2)
        try:
            self._attempts.add(attempt)
            if not self._is_watching:
                self._start_watching()
            if not replica.session.is_ready:  # its search for the shards cannot be interrupted
                await replica.session.refresh(Deadline(min(deadline.left_s, 4 * step_s)))
            return await work(replica)
        finally:
            self._attempts.discard(attempt)

    def _start_watching(self) -> None:
        with self._runtime.lock:
            if not (self._is_watching or self._is_closed):
                self._selector.spawn(self._watch())
                self._is_watching = True

    async def _watch(self) -> None:
        selector, next_return_at = self._selector, 0.0
        try:
            while not self._is_closed and (
                self._attempts or time.monotonic() < self._begun_at + _IDLE_S
            ):
                await self._runtime.sleep(_TICK_S)
                now = time.monotonic()
                if slow := [each for each in list(self._attempts) if each.slow_at < now]:
                    await self._review_slow(slow[0].replica, min(each.step_s for each in slow))
                elif selector.current is not selector.replicas[0] and now > next_return_at:
                    next_return_at = now + _PROBE_PERIOD_S
                    selector.spawn(selector.go_back(min(self._step_s, _LONGEST_STEP_S)))
        finally:
            self._is_watching = False
        if self._attempts:  # one has begun just as this ended
            self._start_watching()

    async def _review_slow(self, replica: Replica, step_s: float) -> None:
        await self._selector.review(replica, step_s).wait(None)
        for attempt in list(self._attempts):
            if attempt.replica is replica:
                attempt.slow_at = time.monotonic() + _PROBE_PERIOD_S


async def _is_final(error: Error, replica: Replica, timeout_s: float) -> bool:
    """A follower may not have a table yet, or not follow it, or have lost its copy."""
    if isinstance(error, MissingKey):
        return True
    if replica.is_primary is None:
        await replica.probe(timeout_s)
    if not replica.is_primary:
        replica.note_lacking()
    return bool(replica.is_primary)
