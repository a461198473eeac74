"""Keeps a push that its sender gave up from landing after that sender's later pushes.

A client raises its epoch each time it gives a push up. Such a push may still be on its way, on a
connection that broke, so a shard refuses every epoch below the latest that it has seen. Epochs are
not stored, since a shard's connections end with its process.
"""

from collections import OrderedDict

from embedserve.core.errors import OutOfOrder
from embedserve.core.tickets import Ticket


class Fences:
    """Remembers the `capacity` clients that last raised their epochs."""

    def __init__(self, capacity: int) -> None:
        self._epochs: OrderedDict[int, int] = OrderedDict()
        self._capacity = capacity

    def check(self, ticket: Ticket) -> None:
        """Refuse a ticket of an earlier epoch, and take note of a later one."""
        latest = self._epochs.get(ticket.client, 0)
        if ticket.epoch < latest:
            raise OutOfOrder(f"push {ticket.sequence} is of epoch {ticket.epoch}, not {latest}")
        if ticket.epoch > latest and ticket.client:
            self._epochs[ticket.client] = ticket.epoch
            self._epochs.move_to_end(ticket.client)
            if len(self._epochs) > self._capacity:
                self._epochs.popitem(last=False)
