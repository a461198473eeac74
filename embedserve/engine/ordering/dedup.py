"""How far each writer has got, so that a retry is applied exactly once."""

from collections import OrderedDict
from typing import NamedTuple

from embedserve.core.errors import OutcomeUnknown, OutOfOrder, Overloaded
from embedserve.core.limits import MAX_REMEMBERED_WRITERS
from embedserve.core.tickets import Ticket

_KEPT_MS = 60_000


class Position(NamedTuple):
    """A writer's last applied push. `sent_ms` is the latest `first_sent_ms` of all its pushes."""

    sequence: int
    part: int
    last_part: bool
    sent_ms: int

    @property
    def next(self) -> tuple[int, int]:
        return (self.sequence + 1, 0) if self.last_part else (self.sequence, self.part + 1)


class DedupTable:
    """Remembers the most recent writers, oldest first.

    Of the others it keeps one number: nothing that they had applied was first sent after
    `forgotten_ms`. A later push by an unknown writer is therefore new, however clocks differ.
    """

    def __init__(self, capacity: int = MAX_REMEMBERED_WRITERS) -> None:
        self.positions: OrderedDict[bytes, Position] = OrderedDict()
        self.forgotten_ms = 0
        self.capacity = capacity

    def has_applied(self, ticket: Ticket) -> bool:
        last = self.positions.get(ticket.writer)
        return last is not None and (ticket.sequence, ticket.part) <= (last.sequence, last.part)

    def check_turn(self, ticket: Ticket) -> None:
        """Refuse a push, not known to be applied, that cannot safely be applied now."""
        last = self.positions.get(ticket.writer)
        if ticket.follows_unacknowledged and (
            last is None or last.next != (ticket.sequence, ticket.part)
        ):
            raise OutOfOrder(f"push {ticket.sequence} came before the one that it follows")
        if last is None and ticket.retry and ticket.first_sent_ms <= self.forgotten_ms:
            raise OutcomeUnknown(
                f"push {ticket.sequence} may or may not have been applied: its writer's retry "
                "state has aged out, or the data was repartitioned"
            )

    def check_room(self, ticket: Ticket, now_ms: int) -> None:
        """Refuse a new writer that would push out one who may be about to retry."""
        if len(self.positions) >= self.capacity and ticket.writer not in self.positions:
            idle_ms = now_ms - next(iter(self.positions.values())).sent_ms
            if abs(idle_ms) < _KEPT_MS:  # a clock that is far ahead keeps no place
                raise Overloaded(
                    f"a shard is at its max_writers of {self.capacity}, all of them recent",
                    limit="max_writers",
                    retry_after_s=1.0,
                )

    def record(self, ticket: Ticket) -> None:
        last, sent_ms = self.positions.pop(ticket.writer, None), ticket.first_sent_ms
        if last and last.sent_ms > sent_ms:
            sent_ms = last.sent_ms
        self.positions[ticket.writer] = Position(
            ticket.sequence, ticket.part, ticket.last_part, sent_ms
        )
        while len(self.positions) > self.capacity:
            _, oldest = self.positions.popitem(last=False)
            self.forgotten_ms = max(self.forgotten_ms, oldest.sent_ms)
