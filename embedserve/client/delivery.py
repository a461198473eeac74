"""One writer's unacknowledged pushes, and what must happen to them next. It does no I/O.

    SENDING ── a failure that may pass ──▶ BACKING_OFF ── `resend` ──▶ SENDING
    either ── out of time, a refusal that stands for now, or `stall` ──▶ STALLED
    STALLED ── `resume` ──▶ BACKING_OFF
    any ── a refusal that no retry can mend ──▶ ENDED

Invariants:
- The window holds whole batches, in order, from the oldest unacknowledged part to the last.
- Sequence numbers and a member's steps are derived from the last part. So a batch is taken in one
  operation, whole or not at all, wherever an exception strikes.
- Every event may be reported twice.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto

from embedserve.core.deadline import Backoff
from embedserve.core.definition import TableDefinition, TableRef
from embedserve.core.errors import (
    RETRYABLE,
    DeadlineExceeded,
    Error,
    Internal,
    NotFound,
    OutcomeUnknown,
    ResourceExhausted,
)
from embedserve.core.tickets import Membership, Push, Ticket
from embedserve.core.updates import Update

# Sending again at once would not help, but the caller may ask for it later.
_STALLING = (ResourceExhausted, DeadlineExceeded, Internal)


class State(Enum):
    SENDING = auto()
    BACKING_OFF = auto()
    STALLED = auto()
    ENDED = auto()


SENDING, BACKING_OFF, STALLED, ENDED = State


@dataclass(slots=True, eq=False)
class Part:
    """One message's worth of a batch. `end_bytes` counts the writer's bytes up to its end."""

    sequence: int
    number: int
    is_last: bool
    first_sent_ms: int
    member: Membership | None
    updates: list[Update]
    end_bytes: int
    attempt: int = 0
    in_doubt: set[int] = field(default_factory=set)  # the attempts that were not clearly refused
    acknowledged: bool = False


_START = Part(0, 0, True, 0, None, [], 0)


class Delivery:
    """It keeps trying for `timeout_s` from a failure that no acknowledgement has followed."""

    def __init__(self, writer: bytes, timeout_s: float, *, pipelined: bool) -> None:
        self.state = SENDING
        self.window: deque[Part] = deque()
        self.timeout_s = timeout_s
        self.pause_s = 0.0  # until the `resend`, when backing off
        self.failure: Error | None = None  # the latest, unless an acknowledgement has followed it
        self.pipelined = pipelined
        self.follows_names = False  # whether the call named its tables, and had no handles
        self._writer = writer
        self._before_window = _START
        self._backoff: Backoff | None = None
        self._gives_up_at = 0.0
        self._dropped_batches = 0

    @property
    def last(self) -> Part:
        """The last part that it has taken."""
        try:
            return self.window[-1]
        except IndexError:  # not a test beforehand, since another thread may empty the window
            return self._before_window

    @property
    def has_left(self) -> bool:
        member = self.last.member
        return member is not None and member.action == "leave"

    @property
    def maybe_applied(self) -> bool:
        """Whether any unacknowledged push may have been applied. Shards apply the oldest first."""
        return bool(self.window) and bool(self.window[0].number or self.window[0].in_doubt)

    @property
    def unacknowledged(self) -> int:
        """How many batches are unacknowledged, or were when it ended."""
        if self.window:
            return self.window[-1].sequence - self.window[0].sequence + 1
        return self._dropped_batches

    def next_step(self, member: Membership) -> int:
        last = self.last.member
        return member.start_step if last is None else last.step + (last.action == "step")

    def fits(self, batch_count: int, size_bytes: int) -> bool:
        """Whether the unacknowledged pushes are within both of these limits."""
        window_bytes = self.last.end_bytes - self._before_window.end_bytes
        return self.unacknowledged <= batch_count and window_bytes <= size_bytes

    def has_acknowledged(self, sequence: int) -> bool:
        return not self.window or self.window[0].sequence > sequence

    # Events. The caller makes an `attempt` at each part that one of these returns.

    def add(
        self, batch: Sequence[list[Update]], member: Membership | None, now_ms: int
    ) -> Sequence[Part]:
        """Take the next batch, in parts. A member's `step` is filled in."""
        last, parts = self.last, []
        member = member and replace(member, step=self.next_step(member))
        end_bytes = last.end_bytes
        for number, updates in enumerate(batch):
            for update in updates:
                end_bytes += update.size_bytes
            is_last = number == len(batch) - 1
            parts.append(
                Part(last.sequence + 1, number, is_last, now_ms, member, updates, end_bytes)
            )
        self.window.extend(parts)
        return parts if self.state is SENDING else ()

    def attempt(self, part: Part, client: int, epoch: int) -> Push:
        """What to send for a part. Its answer is for attempt number `part.attempt`."""
        is_retry = bool(part.in_doubt)
        part.attempt += 1
        part.in_doubt.add(part.attempt)
        ticket = Ticket(
            self._writer,
            part.sequence,
            part.number,
            part.is_last,
            self.pipelined or part.number > 0 or not part.is_last,
            part is not self.window[0],
            is_retry,
            part.first_sent_ms,
            part.member,
            client,
            epoch,
        )
        return Push(part.updates, ticket)

    def answered(self, part: Part, attempt: int, error: Error | None, now_s: float) -> None:
        if error is None or part.acknowledged:
            part.acknowledged = True
            while self.window and self.window[0].acknowledged:
                self._retire(self.window[0])
                self.window.popleft()
            if error is None and self.state in (SENDING, BACKING_OFF):
                self.failure = self._backoff = None
            return
        if not error.maybe_applied:
            part.in_doubt.discard(attempt)
        if attempt == part.attempt:
            self.failed(error, now_s)

    def failed(self, error: Error, now_s: float) -> None:
        """An attempt has failed, or the preparation for one."""
        if self.state in (STALLED, ENDED):
            return
        if isinstance(error, RETRYABLE):
            if self.state is SENDING:
                self._back_off(error, now_s)
        elif isinstance(error, _STALLING):
            self.failure, self.state = error, STALLED
        else:
            error.maybe_applied = self.maybe_applied
            self.failure, self.state = error, ENDED
            self._dropped_batches = self.unacknowledged
            self._retire(self.last)
            self.window.clear()

    def resend(self, resolve: Callable[[TableRef], TableDefinition]) -> Sequence[Part]:
        """The pause is over. Tables may have new versions, which `resolve` gives, or raises."""
        if self.state is not BACKING_OFF:
            return ()

        def current(earlier: TableDefinition) -> TableDefinition:
            table = resolve(TableRef(earlier.name, earlier.id))
            if table.restored_version > earlier.version and (self.pipelined or self.maybe_applied):
                raise shut_out(table)
            if self.follows_names and table.name != earlier.name:
                return self._follow_name(earlier, resolve(TableRef(earlier.name)))
            return table

        parts = [part for part in self.window if not part.acknowledged]
        for part in parts:
            part.updates = [replace(each, table=current(each.table)) for each in part.updates]
            part.member = part.member and part.member.on(list(map(current, part.member.tables)))
        self.state = SENDING
        return parts

    def interrupted(self) -> None:
        """Some attempt may never be answered, so all are made again."""
        if self.state is SENDING and self.window:
            self.pause_s, self.state = 0, BACKING_OFF

    def stall(self) -> None:
        """Resend nothing until `resume`. What has been sent may still be applied."""
        if self.state is not ENDED:
            self.state = STALLED

    def resume(self) -> None:
        if self.state is STALLED:
            self.failure = self._backoff = None
            self.pause_s, self.state = 0, BACKING_OFF if self.window else SENDING

    def _follow_name(self, renamed: TableDefinition, table: TableDefinition) -> TableDefinition:
        """A push by name goes on to the `table` that has the name now, if its rows fit.

        It keeps its ticket, so a shard that applied it before the rename does not apply it again.
        """
        if not self.maybe_applied:
            raise NotFound(f"{renamed} was renamed")  # the call begins anew
        if (table.dim, table.dtype) != (renamed.dim, renamed.dtype):
            raise OutcomeUnknown(f"{renamed} was renamed, and one of another shape has its name")
        return table

    def _back_off(self, error: Error, now_s: float) -> None:
        if self._backoff is None:
            self._backoff, self._gives_up_at = Backoff(), now_s + self.timeout_s
        pause_s = self._backoff.next_pause_s(self._gives_up_at - now_s, error.retry_after_s)
        self.failure, self.pause_s = error, pause_s or 0
        self.state = STALLED if pause_s is None else BACKING_OFF

    def _retire(self, part: Part) -> None:
        """Keep it, without its rows, as the last part before the window."""
        self._before_window, part.updates = part, []


def shut_out(table: TableDefinition) -> OutcomeUnknown:
    return OutcomeUnknown(f"{table} was restored or replaced; pushes from before are shut out")
