"""Keeps a push that its sender gave up from landing after that sender's later pushes.

A client raises its epoch each time it gives a push up. Such a push may still be on its way, on a
connection that broke, so a shard refuses every epoch below the latest that it has seen. Epochs are
stored, since that connection may be the gateway's, which outlasts the shard.
"""

from collections import OrderedDict

from embedserve.core.errors import OutOfOrder
from embedserve.core.limits import MAX_REMEMBERED_WRITERS
from embedserve.core.tickets import Ticket


class Fences:
    """Remembers the `capacity` clients that last raised their epochs."""

    def __init__(self, capacity: int = MAX_REMEMBERED_WRITERS) -> None:
        self.epochs: OrderedDict[int, int] = OrderedDict()
        self.capacity = capacity

    def check(self, ticket: Ticket) -> None:
        """Refuse a ticket of an earlier epoch, and take note of a later one."""
        latest = self.epochs.get(ticket.client, 0)
        if ticket.epoch < latest:
            raise OutOfOrder(f"push {ticket.sequence} is of epoch {ticket.epoch}, not {latest}")
        if ticket.epoch > latest:
            self.record(ticket)

    def record(self, ticket: Ticket) -> None:
        if ticket.client and ticket.epoch > self.epochs.get(ticket.client, 0):
            self.epochs[ticket.client] = ticket.epoch
            self.epochs.move_to_end(ticket.client)
            if len(self.epochs) > self.capacity:
                self.epochs.popitem(last=False)
