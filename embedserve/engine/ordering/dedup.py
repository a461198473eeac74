"""How far each writer has got, so that a retry is applied exactly once.

A push's number is its (sequence, part). A shard sees gaps in a writer's numbers, since most pushes
go only to the shards that own their keys. It notes the gaps, so that it never takes a push that
was passed over for one that it has applied.
"""

from collections import OrderedDict
from typing import NamedTuple, TypeAlias

from embedserve.core.errors import FailedPrecondition, OutcomeUnknown, OutOfOrder, Overloaded
from embedserve.core.limits import MAX_REMEMBERED_WRITERS
from embedserve.core.tickets import Ticket
from embedserve.engine.ordering.forgotten import ForgottenWriters

# From one number up to, but not including, another: (sequence, part, sequence, part).
Gap: TypeAlias = tuple[int, int, int, int]

_KEPT_MS = 60_000
_KEPT_GAPS = 8


class Position(NamedTuple):
    """A writer's last applied push.

    `sent_ms` is the latest `first_sent_ms` of all its pushes, by the writer's clock. `applied_ms`
    is by the shard's. Of the sequences below `known_from`, the shard no longer knows which it has
    applied. From there on, it has applied all but the `gaps`.
    """

    sequence: int
    part: int
    last_part: bool
    sent_ms: int
    applied_ms: int = 0
    known_from: int = 0
    gaps: tuple[Gap, ...] = ()

    @property
    def next(self) -> tuple[int, int]:
        return (self.sequence + 1, 0) if self.last_part else (self.sequence, self.part + 1)


class DedupTable:
    """Remembers the `capacity` most recent writers, oldest first."""

    def __init__(self, capacity: int = MAX_REMEMBERED_WRITERS) -> None:
        self.positions: OrderedDict[bytes, Position] = OrderedDict()
        self.forgotten = ForgottenWriters()
        self.capacity = capacity

    def is_past(self, ticket: Ticket) -> bool:
        """Whether this push, or a later one of its writer, has been applied."""
        last = self.positions.get(ticket.writer)
        return last is not None and (ticket.sequence, ticket.part) <= (last.sequence, last.part)

    def check_applied(self, ticket: Ticket) -> None:
        """Refuse a push that `is_past`, unless it is known to have been applied."""
        last, number = self.positions[ticket.writer], (ticket.sequence, ticket.part)
        is_in_gap = any(gap[:2] <= number < gap[2:] for gap in last.gaps)
        if ticket.sequence < last.known_from or (
            is_in_gap and self._may_be_forgotten(ticket, last)
        ):
            raise _unknown(ticket)
        if is_in_gap:
            raise FailedPrecondition(
                f"push {ticket.sequence} was passed over, and is not applied: its writer has got "
                f"to push {last.sequence}. Give each thread a writer of its own"
            )

    def check_turn(self, ticket: Ticket, now_ms: int) -> None:
        """Refuse a push, not past, that cannot safely be applied now."""
        last = self.positions.get(ticket.writer)
        if ticket.follows_unacknowledged and (
            last is None or last.next != (ticket.sequence, ticket.part)
        ):
            raise OutOfOrder(f"push {ticket.sequence} came before the one that it follows")
        if ticket.retry and self._may_be_forgotten(ticket, last):
            raise _unknown(ticket)
        if last is None and len(self.positions) >= self.capacity:
            self._check_room(now_ms)

    def record(self, ticket: Ticket, time_ms: int) -> None:
        writer, sequence, part = ticket.writer, ticket.sequence, ticket.part
        last = self.positions.pop(writer, None) or self._before_first(ticket)
        known_from, gaps, expected = last.known_from, last.gaps, last.next
        if expected < (sequence, part):
            gaps = (*gaps, (*expected, sequence, part))
            if len(gaps) > _KEPT_GAPS:
                known_from, gaps = gaps[0][2] + bool(gaps[0][3]), gaps[1:]
        sent_ms = max(ticket.first_sent_ms, last.sent_ms)
        self.positions[writer] = Position(
            sequence, part, ticket.last_part, sent_ms, time_ms, known_from, gaps
        )
        while len(self.positions) > self.capacity:
            oldest, position = self.positions.popitem(last=False)
            self.forgotten.add(oldest, position.sent_ms)

    def _may_be_forgotten(self, ticket: Ticket, last: Position | None) -> bool:
        """Whether the shard may have applied this push, and then forgotten its writer.

        That is possible even if the writer has a position, which a later push may have made anew.
        """
        if last is None:
            bound_ms = max(self.forgotten.floor_ms, self.forgotten.latest_ms(ticket.writer))
        else:
            bound_ms = self.forgotten.latest_ms(ticket.writer) if last.known_from else 0
        return ticket.first_sent_ms <= bound_ms

    def _check_room(self, now_ms: int) -> None:
        """Refuse a new writer if making room would forget one that may still retry."""
        if abs(now_ms - next(iter(self.positions.values())).applied_ms) < _KEPT_MS:
            raise Overloaded(
                f"a shard is at its max_writers of {self.capacity}, all of them recent",
                limit="max_writers",
                retry_after_s=1.0,
            )

    def _before_first(self, ticket: Ticket) -> Position:
        """Where a writer without a position stands. If it was forgotten, its past is unknown."""
        if self.forgotten.floor_ms or self.forgotten.latest_ms(ticket.writer):
            return Position(ticket.sequence - 1, 0, True, 0, known_from=ticket.sequence)
        return Position(0, 0, True, 0)


def _unknown(ticket: Ticket) -> OutcomeUnknown:
    return OutcomeUnknown(
        f"push {ticket.sequence} may or may not have been applied: its retry state has aged out, "
        "or the data was repartitioned"
    )
