"""Gets one writer's pushes applied exactly once and in order, whatever fails on the way."""

import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, field
from functools import partial

from embedserve.client.session import Session
from embedserve.core.catalog import TableRef
from embedserve.core.clock import now_ms
from embedserve.core.deadline import Deadline
from embedserve.core.definition import TableDefinition
from embedserve.core.errors import (
    DeadlineExceeded,
    Error,
    Incomplete,
    Internal,
    OutcomeUnknown,
    ResourceExhausted,
)
from embedserve.core.tickets import WRITER_BYTES, Membership, Push, Ticket
from embedserve.core.updates import Update
from embedserve.routing.pushes import send_push, split_into_parts
from embedserve.routing.route import RETRYABLE
from embedserve.v1 import rows_pb2
from embedserve.wire.messages.payload import parse
from embedserve.wire.messages.pushes import decode_push
from embedserve.wire.runtime.interface import Signal

# Sending again at once would not help, but the caller may ask for it later.
_STALLING = (ResourceExhausted, DeadlineExceeded, Internal)
_REFRESH_TIMEOUT_S = 5.0


@dataclass(slots=True)
class _Part:
    """The messages are the only copy of the updates: the caller's arrays may have changed since."""

    ticket: Ticket
    messages: list[bytes] = field(default_factory=list)
    size_bytes: int = 0
    attempt: int = 0
    unrefused_attempts: int = 0
    acknowledged: bool = False


class Delivery:
    """Callers only send and wait. After a failure, all that is unacknowledged is resent from the
    background, since other members of a group may need it while this caller is busy elsewhere.

    Out of patience, it stalls until `resume`. A refusal that no retry can mend ends it.
    """

    def __init__(
        self, session: Session, *, pipelined: bool, unreported: set["Delivery"] | None = None
    ) -> None:
        self._session = session
        self._pipelined = pipelined
        self._writer = os.urandom(WRITER_BYTES)
        self._sequence = 0
        self._lock = threading.Lock()
        self._window: deque[_Part] = deque()
        self._window_bytes = 0
        self._waiters: list[Signal] = []
        self._timeout_s = session.timeout_s
        self._patience: Deadline | None = None  # since the first failure without an ack after it
        self._last_error: Error | None = None
        self._resending = self._stalled = False
        self._ended: Error | None = None
        # It is in this set from a failure in the background until a caller has been told.
        self._unreported = set() if unreported is None else unreported

    def fits(self, batch_count: int, size_bytes: int) -> bool:
        """Whether no more than this is unacknowledged."""
        window = self._window
        return not window or (
            self._sequence - window[0].ticket.sequence < batch_count
            and self._window_bytes <= size_bytes
        )

    @property
    def is_underway(self) -> bool:
        """Whether it has pushes on their way."""
        return bool(self._window) and not self._stalled

    def send(
        self,
        updates: Sequence[Update],
        member: Membership | None = None,
        deadline: float | None = None,
    ) -> None:
        """Put one batch on its way, without waiting. If this raises, nothing was sent."""
        parts = split_into_parts(updates, len(self._session.route))
        pipelined, sent_ms = self._pipelined or len(parts) > 1, now_ms()
        with self._lock:
            if self._ended:
                raise self._reported(copy(self._ended))
            self._session.check_usable()
            self._sequence += 1
            for number, part_updates in enumerate(parts):
                place = (self._writer, self._sequence, number, number == len(parts) - 1)
                ticket = Ticket(*place, pipelined, first_sent_ms=sent_ms, membership=member)
                self._window.append(_Part(ticket))
                self._transmit(self._window[-1], part_updates, deadline)

    async def wait(self, patience: Deadline, until: Callable[[], bool] | None = None) -> None:
        """Wait `until`, by default until all that has been sent so far is acknowledged."""
        last = self._sequence
        self._timeout_s = max(patience.timeout_s, self._session.timeout_s)
        while True:
            with self._lock:
                if self._ended:
                    raise self._reported(copy(self._ended))
                if not self._window or self._window[0].ticket.sequence > last:
                    return
                if until and not self._stalled and until():
                    return
                if self._stalled or not patience.left_s:
                    raise self._reported(self._give_up(patience))
                signal = self._session.runtime.signal()
                self._waiters.append(signal)
            await signal.wait(patience.left_s)

    def resume(self) -> None:
        with self._lock:
            if self._stalled:
                self._stalled, self._patience, self._last_error = False, None, None
                self._unreported.discard(self)
                self._schedule_resend(0)

    def abandon(self) -> None:
        """Stop resending. What has been sent may still be applied."""
        with self._lock:
            self._stalled = True
            self._unreported.discard(self)

    async def finish(self) -> None:
        patience = self._session.patience(None)
        self.resume()
        await self.wait(patience)

    @property
    def _maybe_applied(self) -> bool:
        """The oldest part decides, since no shard applies another before it."""
        oldest = self._window[0] if self._window else None
        return oldest is not None and bool(oldest.ticket.part or oldest.unrefused_attempts)

    def _reported(self, error: Error) -> Error:
        self._unreported.discard(self)
        return error

    def _give_up(self, patience: Deadline) -> Error:
        self._stalled = True
        cause = self._last_error or DeadlineExceeded(
            f"a push was not acknowledged within {patience.timeout_s:g} s"
        )
        if isinstance(cause, ResourceExhausted) and not (self._pipelined or self._maybe_applied):
            return cause
        return Incomplete(cause, lambda: self._session.runtime.expose(self.finish()))

    def _transmit(self, part: _Part, updates: list[Update], deadline: float | None = None) -> None:
        part.ticket.follows_unacknowledged = part is not self._window[0]
        part.ticket.retry = part.unrefused_attempts > 0
        part.attempt += 1
        part.unrefused_attempts += 1
        answered = partial(self._on_answer, part, part.attempt)
        part.messages = send_push(
            self._session.route, Push(updates, part.ticket), answered, deadline
        )
        size_bytes = sum(map(len, part.messages))
        self._window_bytes += size_bytes - part.size_bytes
        part.size_bytes = size_bytes

    def _on_answer(self, part: _Part, attempt: int, error: Error | None) -> None:
        with self._lock:
            if error is None:
                part.acknowledged = True
                while self._window and self._window[0].acknowledged:
                    self._window_bytes -= self._window.popleft().size_bytes
                if not self._stalled:
                    self._patience = self._last_error = None
                self._wake()
                return
            part.unrefused_attempts -= not error.maybe_applied
            if attempt == part.attempt and not part.acknowledged:
                self._on_failure(error)

    def _on_failure(self, error: Error) -> None:
        if self._ended or self._stalled:
            return
        if not isinstance(error, RETRYABLE + _STALLING):
            error.maybe_applied = self._maybe_applied
            self._end(error)
        elif not isinstance(error, RETRYABLE) or not self._resending:
            self._last_error = error
            self._patience = self._patience or Deadline(self._timeout_s)
            pause_s = self._patience.next_pause_s(error.retry_after_s)
            if pause_s is None or not isinstance(error, RETRYABLE):
                self._stalled = True
                self._unreported.add(self)
                self._wake()
            else:
                self._schedule_resend(pause_s)

    def _schedule_resend(self, pause_s: float) -> None:
        if not self._resending:
            self._resending = True
            self._session.runtime.spawn(self._resend(pause_s))

    async def _resend(self, pause_s: float) -> None:
        await self._session.runtime.sleep(pause_s)
        failure = None
        try:
            await self._session.refresh(Deadline(_REFRESH_TIMEOUT_S))
        except DeadlineExceeded:
            pass  # the shards may still answer
        except Error as error:
            failure = error
        with self._lock:
            self._resending = False
            try:
                if failure:
                    raise failure
                self._session.check_usable()
                if not (self._stalled or self._ended):
                    self._retransmit()
            except Error as error:
                self._on_failure(error)

    def _retransmit(self) -> None:
        """The route and the tables' versions may have changed, so each part is routed anew."""
        for part in self._window:
            if not part.acknowledged:
                pushes = [
                    decode_push(*parse(rows_pb2.PushRequest, message), self._resolve_again)
                    for message in part.messages
                ]
                part.ticket = pushes[0].ticket or part.ticket
                self._transmit(part, [update for push in pushes for update in push.updates])

    def _resolve_again(self, ref: TableRef) -> TableDefinition:
        table = self._session.current(TableRef(ref.name, ref.id))
        if table.restored_version > ref.version and (self._pipelined or self._maybe_applied):
            raise shut_out(table)
        return table

    def _end(self, error: Error) -> None:
        self._ended = self._ended or error
        self._unreported.add(self)
        self._window.clear()
        self._wake()

    def _wake(self) -> None:
        while self._waiters:
            self._waiters.pop().set()


def shut_out(table: TableDefinition) -> OutcomeUnknown:
    return OutcomeUnknown(f"{table} was restored or replaced; pushes from before are shut out")
