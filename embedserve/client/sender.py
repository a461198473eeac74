"""Does what a `Delivery` asks for: it sends, resends from the background, and wakes callers."""

import atexit
import multiprocessing.util
import os
import time
import warnings
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from copy import copy
from functools import cache, partial

from embedserve.client.delivery import BACKING_OFF, ENDED, SENDING, STALLED, Delivery, Part
from embedserve.client.forks import forked_after_connecting
from embedserve.client.session import Session
from embedserve.core.clock import now_ms
from embedserve.core.deadline import Deadline
from embedserve.core.errors import (
    DeadlineExceeded,
    Error,
    Incomplete,
    Internal,
    Overloaded,
    ResourceExhausted,
)
from embedserve.core.tickets import WRITER_BYTES, Membership
from embedserve.core.updates import Update
from embedserve.routing.pushes import send_push, split_into_parts
from embedserve.wire.runtime.interface import Promise
from embedserve.wire.runtime.threads import ThreadRuntime

_REFRESH_TIMEOUT_S = 5.0

# The writers' senders that have pushes on their way, or a failure that no caller has been told of.
_unsettled: set["Sender"] = set()


class Sender:
    """With `table_ids` it is a writer's, and pipelined. Without, it serves one call at a time.

    It resends from the background, since other members of a group may need a push while this
    writer's caller is busy elsewhere.
    """

    def __init__(self, session: Session, table_ids: Collection[int] = ()) -> None:
        self.session, self.table_ids = session, table_ids
        writer = os.urandom(WRITER_BYTES)
        self.delivery = Delivery(writer, session.timeout_s, pipelined=bool(table_ids))
        self.must_copy = True  # unless its caller never changes an array that it has sent
        self._runtime = session.runtime
        self._waiters: list[Promise[bool]] = []
        self._is_resending = False
        if table_ids:
            _settle_when_child_ends(os.getpid())

    @property
    def is_underway(self) -> bool:
        """Whether it has pushes on their way."""
        return bool(self.delivery.window) and self.delivery.state is not STALLED

    def send(
        self,
        updates: Sequence[Update],
        member: Membership | None = None,
        deadline: float | None = None,
    ) -> bool:
        """Put one batch on its way, without waiting. False if it is no step and has no keys.

        After an `Error` it was not taken. After any other exception it was taken whole, and will be
        sent, or was not taken at all.
        """
        delivery = self.delivery
        batch = split_into_parts(
            updates, len(self.session.shard_map.endpoints), may_change=self.must_copy
        )
        if not (batch[0] or member):
            return False
        with self._runtime.lock:
            if delivery.state is ENDED:
                raise self._report()
            try:
                if delivery.pipelined:
                    _unsettled.add(self)
                    self._runtime.keep_polling(self._needs_polling)
                self._transmit(delivery.add(batch, member, now_ms()), deadline)
            except BaseException:
                delivery.interrupted()
                self._act()
                raise
        return True

    async def wait(self, deadline: Deadline, until: Callable[[], bool] | None = None) -> None:
        """Wait `until`, by default until all that has been sent so far is acknowledged."""
        delivery, runtime = self.delivery, self._runtime
        delivery.timeout_s = max(deadline.timeout_s, self.session.timeout_s)
        sequence, is_late = None, False
        while True:
            with runtime.lock:
                sequence = sequence or delivery.last.sequence
                if delivery.state is ENDED:
                    raise self._report()
                if delivery.has_acknowledged(sequence):
                    return
                if until and delivery.state is not STALLED and until():
                    return
                if is_late or delivery.state is STALLED:
                    raise self._give_up(deadline)
                changed = runtime.promise()
                self._waiters.append(changed)
            is_late = not await changed.wait(deadline.at)

    def resume(self) -> None:
        if self.delivery.state is not SENDING:
            with self._runtime.lock:
                self.delivery.resume()
                if self.delivery.pipelined and self.delivery.window:
                    _unsettled.add(self)
                self._act()

    def abandon(self) -> None:
        """Stop resending. What is on its way may be applied, but not after a later push."""
        with self._runtime.lock:
            self.delivery.stall()
            if any(part.in_doubt for part in self.delivery.window):
                self.session.epoch += 1
            _unsettled.discard(self)

    def warn_of_losses(self, why: str) -> None:
        """For pushes that no caller is left to be told of."""
        if count := self.delivery.unacknowledged:
            cause = self.delivery.failure or why
            warnings.warn(
                f"{count} pushes of a writer were not acknowledged, and may be lost: {cause}",
                RuntimeWarning,
                stacklevel=1,
            )
        _unsettled.discard(self)

    async def finish(self) -> None:
        deadline = self.session.deadline(None)
        self.resume()
        await self.wait(deadline)

    def _transmit(self, parts: Sequence[Part], deadline: float | None = None) -> None:
        session, delivery = self.session, self.delivery
        for part in parts:
            if delivery.state is not SENDING:  # the last attempt failed on the spot
                return
            push = delivery.attempt(part, session.client_id, session.epoch)
            send_push(
                session.shard_map, push, deadline, partial(self._answered, part, part.attempt)
            )

    def _answered(self, part: Part, attempt: int, error: Error | None) -> None:
        self.delivery.answered(part, attempt, error, time.monotonic())
        self._act()

    def _act(self) -> None:
        """Do what the present state calls for. To do so twice is harmless."""
        delivery = self.delivery
        if delivery.state is BACKING_OFF and not self._is_resending:
            self._runtime.spawn(self._resend(delivery.pause_s))
            self._is_resending = True
        if not delivery.window and delivery.state is not ENDED:
            _unsettled.discard(self)
        for waiter in self._waiters:
            waiter.set(True)
        self._waiters.clear()

    async def _resend(self, pause_s: float) -> None:
        await self._runtime.sleep(pause_s)
        delivery, failure = self.delivery, None
        try:
            if not isinstance(delivery.failure, Overloaded):
                await self.session.refresh(Deadline(_REFRESH_TIMEOUT_S))
        except DeadlineExceeded:
            pass  # the shards may still answer
        except Error as error:
            failure = error
        except Exception as fault:
            failure = Internal(f"a push could not be sent again: {fault!r}")
        with self._runtime.lock:
            self._is_resending = False
            try:
                self.session.check_open()
                parts = delivery.resend(self.session.current)
                if failure:  # now that it is sending again, this counts as that attempt's failure
                    raise failure
                if parts and delivery.pipelined:
                    self._runtime.keep_polling(self._needs_polling)
                self._transmit(parts)
            except Error as error:
                delivery.failed(error, time.monotonic())
            self._act()

    def _needs_polling(self) -> bool:
        return self.is_underway

    def _report(self) -> Error:
        """The error that ended it."""
        assert self.delivery.failure
        if self.delivery.failure.maybe_applied:
            self.session.epoch += 1
        _unsettled.discard(self)
        return copy(self.delivery.failure)

    def _give_up(self, deadline: Deadline) -> Error:
        delivery = self.delivery
        self.abandon()
        cause = delivery.failure or DeadlineExceeded(
            f"a push was not acknowledged within {deadline.timeout_s:g} s"
        )
        if isinstance(cause, ResourceExhausted) and not (
            delivery.pipelined or delivery.maybe_applied
        ):
            return cause
        return Incomplete(cause, lambda: self._runtime.expose(self.finish()))


def unsettled_of(session: Session) -> list[Sender]:
    return [sender for sender in list(_unsettled) if sender.session is session]


@atexit.register
def _settle_at_exit() -> None:
    """A script that ends without closing its writers would lose their last pushes."""
    for sender in () if forked_after_connecting() else list(_unsettled):
        runtime = sender.session.runtime
        if isinstance(runtime, ThreadRuntime):  # an event loop has stopped by now
            with suppress(Error, RuntimeError):  # Python may refuse new threads at this point
                runtime.expose(sender.finish())
        sender.warn_of_losses("the program ended first; flush or close the writer")


@cache
def _settle_when_child_ends(_pid: int) -> None:
    """A process of `multiprocessing` may end without running `atexit`. Once for each process."""
    if multiprocessing.parent_process():
        multiprocessing.util.Finalize(None, _settle_at_exit, exitpriority=0)
