"""Group members' batches that wait for the rest of their step. Unacknowledged, so never logged."""

import time
from concurrent.futures import Future

from embedserve.core.errors import Error, FailedPrecondition, OutOfOrder, ResourceExhausted
from embedserve.core.limits import LONGEST_WAIT_S, MAX_WAITING_BYTES
from embedserve.core.tickets import Membership, Push, Ticket
from embedserve.engine.ordering.groups import GroupKey

# Python's memory for each held push. Counting it bounds the number of empty ones too.
_OVERHEAD_BYTES = 2_048


class Held:
    def __init__(self, push: Push, ticket: Ticket, member: Membership) -> None:
        self.push, self.ticket, self.member = push, ticket, member
        self.size_bytes = push.size_bytes + _OVERHEAD_BYTES
        self.since = time.monotonic()
        self.future: Future[None] = Future()
        self.future.set_running_or_notify_cancel()  # the step stands even if its caller has gone

    def answer(self, error: Error | None) -> None:
        if error:
            self.future.set_exception(error)
        else:
            self.future.set_result(None)


class WaitingRoom:
    def __init__(self, capacity_bytes: int = MAX_WAITING_BYTES) -> None:
        self.size_bytes = 0
        self._capacity_bytes = capacity_bytes
        # By the group on the member's first table, then by (rank, step), then by part.
        self._held: dict[GroupKey, dict[tuple[int, int], dict[int, Held]]] = {}

    def groups(self) -> list[tuple[GroupKey, GroupKey]]:
        """Each group that has batches waiting, and the key that they wait under."""
        pairs = {
            (each, key): None
            for key, steps in self._held.items()
            for parts in steps.values()
            for each in GroupKey.all_of(next(iter(parts.values())).member)
        }
        return list(pairs)

    def hold(self, held: Held, *, urgent: bool) -> "Future[None]":
        """Keep a batch until its step is complete.

        Batches of later steps may fill only half of the room. The other half is for `urgent` ones,
        which belong to the next step, so that the group can always make progress.
        """
        key, member = GroupKey.of(held.member), held.member
        earlier = self._parts(key, member.rank, member.step).get(held.ticket.part)
        if earlier and earlier.ticket.writer == held.ticket.writer:
            return earlier.future
        if self.size_bytes + held.size_bytes > self._capacity_bytes // (1 if urgent else 2):
            refusal = ResourceExhausted if urgent else OutOfOrder
            raise refusal(
                f"{member}: waiting batches are at their limit on this shard", limit="waiting_bytes"
            )
        others = self._parts(key, member.rank, member.step).values()
        if any(other.ticket.writer != held.ticket.writer for other in others):
            self._supersede(key, member.rank, member.step)
        steps = self._held.setdefault(key, {})
        steps.setdefault((member.rank, member.step), {})[held.ticket.part] = held
        self.size_bytes += held.size_bytes
        return held.future

    def is_complete(self, key: GroupKey, rank: int, step: int) -> bool:
        parts = self._parts(key, rank, step)
        last = parts.get(len(parts) - 1)
        return last is not None and last.ticket.last_part and max(parts) == last.ticket.part

    def first_unsent(self, key: GroupKey, rank: int, step: int) -> int:
        while self.is_complete(key, rank, step):
            step += 1
        return step

    def take(self, key: GroupKey, rank: int, step: int) -> list[Held]:
        """Remove one member's step, and return its parts in order."""
        parts = self._held[key].pop((rank, step))
        if not self._held[key]:
            del self._held[key]
        self.size_bytes -= sum(held.size_bytes for held in parts.values())
        return [parts[part] for part in sorted(parts)]

    def forget(self, key: GroupKey, rank: int, from_step: int, but_for: bytes) -> None:
        """Drop what earlier writers of this rank sent from `from_step` on."""
        for (held_rank, step), parts in list(self._held.get(key, {}).items()):
            writer = next(iter(parts.values())).ticket.writer
            if held_rank == rank and step >= from_step and writer != but_for:
                self._supersede(key, rank, step)

    def expire(self) -> None:
        """Free the room of groups that have stood still. A member that is alive sends again."""
        for key, steps in list(self._held.items()):
            oldest = next(iter(next(iter(steps.values())).values()))
            if time.monotonic() - oldest.since > LONGEST_WAIT_S:
                self.fail(key, OutOfOrder(f"group {key.name!r} has waited for {LONGEST_WAIT_S} s"))

    def fail(self, key: GroupKey, error: Error) -> None:
        for rank, step in list(self._held.get(key, ())):
            for held in self.take(key, rank, step):
                held.answer(error)

    def _parts(self, key: GroupKey, rank: int, step: int) -> dict[int, Held]:
        return self._held.get(key, {}).get((rank, step), {})

    def _supersede(self, key: GroupKey, rank: int, step: int) -> None:
        for held in self.take(key, rank, step):
            held.answer(FailedPrecondition(f"{held.member}: another writer has taken this rank"))
