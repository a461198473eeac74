"""Chooses the server that reads go to.

That is the `current` one, which is the first address to begin with. It changes in two ways:

- **It is left** when it fails a review, and another server passes a probe. Its reads are
  interrupted, and made again.
- **An earlier address takes over** once it is no longer avoided, and passes a probe.

Before either, reads pause until the new server has all that the primary had at the last answer, so
that no row goes back in time. If it does not get there, an earlier address waits for another
chance. A failed server is left all the same, for the server that is least behind.

A `step_s` is the longest wait for a probe, or for a server to catch up.
"""

import math
import time
from collections.abc import Collection, Coroutine, Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import copy
from typing import Any

from embedserve.client.failover.replica import Replica
from embedserve.core.deadline import Deadline
from embedserve.core.errors import DeadlineExceeded, Error, FailedPrecondition, Unavailable
from embedserve.wire.runtime.interface import Promise, Runtime

_POLL_S = 0.005
_SEARCH_S = 3.0  # for the primary, whose status takes 2 s if a shard is frozen
# Callers that can do without the primary wait that long only once per period.
_BRIEF_SEARCH_S, _SEARCH_PERIOD_S = 0.25, 15.0
_RETURN_PROBE_S = 0.5
_STEPS_PER_REVIEW = 3  # it probes the suspect, probes the others, and waits for one to catch up


class Selector:
    """`replicas` are in the order of preference. Threads may share it."""

    def __init__(self, runtime: Runtime, replicas: Sequence[Replica]) -> None:
        self.runtime, self.replicas, self.current = runtime, replicas, replicas[0]
        self._answered_at = self._searched_at = -math.inf
        # Times, so that no interrupt can leave them set for good. 0 is not at all.
        self.paused_until = self._choosing_until = 0.0
        self._running: set[object] = set()

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        """Run it in the background, where `wait_until_idle` knows of it."""

        async def run() -> None:
            try:
                await work
            finally:
                self._running.discard(work)

        self._running.add(work)
        self.runtime.spawn(run())

    async def wait_until_idle(self, deadline: Deadline) -> None:
        while self._running and deadline.left_s:
            await self.runtime.sleep(_POLL_S)

    def accepts_answer(self, was_current: Replica) -> bool:
        """An answer that comes after a move may be newer than what the new server has."""
        with self.runtime.lock:
            if self.current is not was_current:
                return False
            self._answered_at = time.monotonic()
            return True

    async def wait_out_pause(self, longest_s: float) -> None:
        until = time.monotonic() + longest_s
        while time.monotonic() < min(until, self.paused_until):
            await self.runtime.sleep(_POLL_S)

    def review(self, suspect: Replica, step_s: float, is_hopeless: bool = False) -> Promise[bool]:
        """Whether it is healthy. If it is not, and another server is, its reads go there.

        One that `is_hopeless` has failed for so long that its status is not asked for.
        """
        return self._in_background(self._review(suspect, step_s, is_hopeless))

    async def go_back(self, step_s: float) -> None:
        """Move to an earlier address, if one has recovered."""
        earlier = self.replicas[: self.replicas.index(self.current)]
        earlier = [replica for replica in earlier if not replica.is_avoided]
        for replica, probe in zip(earlier, self._probes(earlier, _RETURN_PROBE_S), strict=True):
            if await probe.wait(None) is True and self._begin_choosing(step_s):
                with self._choosing():
                    is_earlier = self.replicas.index(replica) < self.replicas.index(self.current)
                    if not is_earlier or await self._move_if_caught_up(replica, Deadline(step_s)):
                        return

    async def find_primary(self, timeout_s: float, probe_s: float = _SEARCH_S) -> Replica:
        """The last address that answers and is no follower."""
        replicas, problems = self.replicas[::-1], []
        probes = self._probes(replicas, min(timeout_s / 2, probe_s))
        for replica, probe in zip(replicas, probes, strict=True):
            outcome = await probe.wait(None)
            if replica.is_primary:
                return replica
            if replica.is_primary is None and isinstance(outcome, Error):
                is_silent = isinstance(outcome, DeadlineExceeded)
                problems.append(Unavailable(str(outcome)) if is_silent else outcome)
        if problems:
            raise as_one(problems)
        raise FailedPrecondition(
            "every address of this client is a follower, which takes no changes; "
            f"add that of the primary, {replicas[0].primary_address}"
        )

    async def likely_primary(self, timeout_s: float) -> Replica | None:
        """As the probes last found. Most searches are brief, since an address may be frozen."""
        is_due = time.monotonic() > self._searched_at + _SEARCH_PERIOD_S
        is_patient = is_due and not any(replica.is_primary for replica in self.replicas)
        with suppress(Error):
            await self.find_primary(timeout_s, _SEARCH_S if is_patient else _BRIEF_SEARCH_S)
        if is_patient:
            self._searched_at = time.monotonic()
        return next((replica for replica in self.replicas[::-1] if replica.is_primary), None)

    async def _review(self, suspect: Replica, step_s: float, is_hopeless: bool) -> bool:
        current, waiting = self.current, Deadline(_STEPS_PER_REVIEW * step_s)
        while not self._begin_choosing(waiting.timeout_s):
            await self.runtime.sleep(_POLL_S)
            if self.current is not current or not waiting.left_s:
                return False
            if suspect.is_avoided and not self._choosing_until:
                return False  # as another review has just found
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
        others.sort(key=lambda replica: replica.is_avoided)
        behind, waiting = [], None
        for replica, probe in zip(others, self._probes(others, step_s), strict=True):
            if await probe.wait(None) is not True:
                replica.avoid()
                continue
            waiting = waiting or Deadline(step_s)
            if suspect is not self.current or await self._move_if_caught_up(replica, waiting):
                return True
            behind.append(replica)
        if not (behind or suspect.is_reachable):  # one that answers at all may have the rows
            behind = [replica for replica in others if replica.is_reachable]
        if behind and suspect is self.current:
            self.current = max(behind, key=lambda replica: replica.complete_until)
        return bool(behind)

    async def _move_if_caught_up(self, replica: Replica, waiting: Deadline) -> bool:
        """Reads pause meanwhile, or it would always be a little behind the last of them."""
        while True:
            with self.runtime.lock:
                if replica.complete_until >= self._answered_at:
                    self.current = replica
                    return True
            if not self.paused_until and replica.lag_s > waiting.left_s:
                return False
            self.paused_until = waiting.at
            await self.runtime.sleep(_POLL_S)
            if not waiting.left_s or await replica.probe(waiting.left_s):
                replica.avoid()  # so that reads do not pause for it again and again
                return False

    def _begin_choosing(self, duration_s: float) -> bool:
        """One at a time."""
        with self.runtime.lock:
            if time.monotonic() < self._choosing_until:
                return False
            self._choosing_until = time.monotonic() + duration_s
            return True

    @contextmanager
    def _choosing(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._choosing_until = self.paused_until = 0.0

    def _probes(self, replicas: Sequence[Replica], timeout_s: float) -> list[Promise[Any]]:
        """All at once. Each gives its problem, or else True."""

        async def probe(replica: Replica) -> Error | bool:
            return await replica.probe(timeout_s) or True

        return [self._in_background(probe(replica)) for replica in replicas]

    def _in_background(self, work: Coroutine[Any, Any, Error | bool]) -> Promise[Any]:
        """Its result, or False if it raises. It goes on when its caller stops waiting."""
        outcome = self.runtime.promise()

        async def run() -> None:
            result: Error | bool = False
            try:
                result = await work
            finally:
                with self.runtime.lock:
                    outcome.set(result)

        self.spawn(run())
        return outcome


def as_one(failures: Collection[Error]) -> Error:
    """The first, with the words of all."""
    error = copy(next(iter(failures), DeadlineExceeded("a read was not answered in time")))
    if len(failures) > 1:
        error.args = ("; ".join(map(str, failures)),)
    return error
