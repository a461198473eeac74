"""Decides when a push is applied: now, never (it has been), or with its group's step.

A push without a ticket is applied as it comes. One with a ticket is applied at most once, and never
before a push that it follows. A group member's push is a step: it is held until its rank's earlier
steps are applied and, on a deterministic table, until every remaining rank has sent that step too.

A member of several tables is in a group on each. Its steps are ordered by the group on the first,
and one commit applies a step to all of them. So a rank's next step is the same on all its tables.
"""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace

from embedserve.core.errors import (
    Error,
    FailedPrecondition,
    InvalidArgument,
    OutcomeUnknown,
    OutOfOrder,
    ResourceExhausted,
    StaleTable,
    Unavailable,
)
from embedserve.core.gradients import with_gradients_merged
from embedserve.core.limits import MAX_GROUPS, MAX_STEPS_AHEAD
from embedserve.core.reports import GroupStatus
from embedserve.core.tickets import Membership, Push, Ticket
from embedserve.engine.changes import Change, Commit, DropGroup, TakeRank
from embedserve.engine.ordering.agreement import agreed_updates
from embedserve.engine.ordering.groups import Group, GroupKey, Holder
from embedserve.engine.ordering.waiting import Held, WaitingRoom
from embedserve.engine.store import Store

_LATEST_MS = 2**43  # in the year 2248


class Sequencer:
    """`commit` must log a change and apply it to the store, or raise and do neither."""

    def __init__(self, store: Store, commit: Callable[[Change], None]) -> None:
        self._store = store
        self._commit = commit
        self.waiting = WaitingRoom()
        # Ids of the tables that are about to switch mode, and so take no new group.
        self.switching: frozenset[int] = frozenset()

    def submit(self, push: Push) -> "Future[None] | None":
        """Returns nothing once the push is applied, or a future if it has to wait for others."""
        ticket, time_ms, dedup = push.ticket, self._store.clock.now_ms(), self._store.dedup
        if ticket is None:
            self._commit(Commit(time_ms, push.updates))
            return None
        if dedup.is_past(ticket):
            if not (ticket.membership and self._is_repeat(ticket.membership)):
                dedup.check_applied(ticket)
            return None
        # Such a time would spoil the bounds of `ForgottenWriters` for good.
        if ticket.first_sent_ms > _LATEST_MS:
            raise InvalidArgument(f"first_sent_ms, {ticket.first_sent_ms}, is not in milliseconds")
        self._store.fences.check(ticket)
        if ticket.membership:
            return self._submit_for_member(push, ticket, ticket.membership)
        dedup.check_turn(ticket, time_ms)
        self._commit(Commit(time_ms, push.updates, [ticket]))
        return None

    def drop_group(self, key: GroupKey) -> None:
        self._commit(DropGroup(key))
        for group, first in self.waiting.groups():
            if group == key:
                self.waiting.fail(first, FailedPrecondition(f"group {key.name!r} was dropped"))

    def release_orphans(self) -> None:
        """Answer the batches that wait on a table that was dropped or restored."""
        for key, first in self.waiting.groups():
            if key not in self._store.groups:
                error = StaleTable(f"group {key.name!r} was ended while this batch waited")
                self.waiting.fail(first, error)

    def statuses(self, table_id: int) -> list[GroupStatus]:
        waiting = dict(self.waiting.groups())
        return [
            GroupStatus(
                key.name,
                group.world_size,
                list(group.next_steps),
                sorted(group.left),
                self._missing(waiting[key], group) if key in waiting else [],
                max((holder.epoch for holder in group.holders.values()), default=0),
            )
            for key, group in self._store.groups.items()
            if key.table_id == table_id
        ]

    def _is_repeat(self, member: Membership) -> bool:
        """Whether it repeats a join, or a step of this rank's earlier writer.

        The dedup table cannot tell, since it has no ticket for either.
        """
        group = self._store.groups.get(GroupKey.of(member))
        if group is None or member.rank >= group.world_size or member.action == "leave":
            return False
        return member.action == "join" or member.step < group.next_steps[member.rank]

    def _submit_for_member(
        self, push: Push, ticket: Ticket, member: Membership
    ) -> "Future[None] | None":
        groups = self._store.groups
        for table in member.tables:
            self._store.table(table)
        if member.action == "leave" and member.step > member.start_step:
            still_open = [t for t in member.tables if GroupKey(t.id, member.group) in groups]
            if not still_open:
                return None  # the group has closed, or was dropped
            member = member.on(still_open)
        keys = GroupKey.all_of(member)
        key = keys[0]
        for table, each in zip(member.tables, keys, strict=True):
            if each not in groups:
                self._open(ticket, member.on([table]))
            self._check_member(key, groups[each], member)
            self._take_rank(each, groups[each], ticket.writer, member)
        if len({groups[each].next_steps[member.rank] for each in keys}) > 1:
            raise FailedPrecondition(
                f"{member}: its tables are at different steps; restore them, or drop the group"
            )
        if member.action == "join":
            for first in {first for each, first in self.waiting.groups() if each in keys}:
                self.waiting.forget(first, member.rank, member.start_step, but_for=ticket.writer)
            return None
        if member.action == "step":
            held = self._hold(groups[key], push, ticket, member)
            self._apply_ready_steps(key, member)
            return held
        self._leave(key, groups[key], ticket, member)
        for each in keys:
            self._apply_ready_steps(each, member)
        return None

    def _open(self, ticket: Ticket, member: Membership) -> None:
        if member.step > member.start_step:
            if ticket.follows_unacknowledged:
                raise OutOfOrder(f"{member}: step {member.step} came before the group opened")
            raise FailedPrecondition(f"{member}: the group is no longer open")
        if len(self._store.groups) >= MAX_GROUPS:
            raise ResourceExhausted(
                f"{MAX_GROUPS} writer groups are open, the limit", limit="groups", retry_after_s=30
            )
        if member.table.id in self.switching:
            raise Unavailable(f"{member}: the table is switching its mode")
        self._commit(Commit(self._store.clock.now_ms(), members=[replace(member, action="join")]))

    def _take_rank(self, key: GroupKey, group: Group, writer: bytes, member: Membership) -> None:
        """Make `writer` the rank's only writer. Two would drop each other's steps as repeats."""
        holder = group.holders.get(member.rank, Holder())
        if holder.writers[-1:] == (writer,):
            return
        if holder.writers and (
            writer in holder.writers
            # Epochs order two joins alike on all shards, whichever of them comes first.
            or (member.epoch and (member.epoch, writer) < holder.precedence())
            # It was a member of an earlier group of this name.
            or (member.action != "join" and writer in self._store.dedup.positions)
        ):
            raise FailedPrecondition(f"{member}: another writer has taken this rank")
        self._commit(TakeRank(key, member.rank, holder.succeeded_by(writer, member.epoch)))

    def _check_member(self, key: GroupKey, group: Group, member: Membership) -> None:
        if group.torn:
            raise OutcomeUnknown(
                f"{member}: the data was repartitioned in the middle of a step; drop the group"
            )
        if member.world_size != group.world_size:
            raise FailedPrecondition(
                f"{member}: the group has world_size {group.world_size}, not {member.world_size}"
            )
        if member.rank in group.left:
            return
        awaited = self.waiting.first_unsent(key, member.rank, group.next_steps[member.rank])
        if not group.first_step <= member.start_step <= awaited:
            raise FailedPrecondition(
                f"{member}: start_step is {member.start_step}, but the group began at step "
                f"{group.first_step} and awaits this rank's step {awaited}"
            )

    def _hold(
        self, group: Group, push: Push, ticket: Ticket, member: Membership
    ) -> "Future[None] | None":
        next_step = group.next_steps[member.rank]
        if member.rank in group.left:
            raise _reopened_early(group, member)
        if member.step < next_step:
            for table in member.tables:
                self._store.meter.rows[table.id].repeated_steps += ticket.last_part
            return None  # sent again by a member that rejoined
        if member.step >= next_step + MAX_STEPS_AHEAD:
            message = f"{member}: step {member.step} is too far ahead of step {next_step}"
            raise OutOfOrder(message, limit="steps_ahead")
        return self.waiting.hold(Held(push, ticket, member), urgent=member.step == next_step)

    def _leave(self, key: GroupKey, group: Group, ticket: Ticket, member: Membership) -> None:
        next_step = group.next_steps[member.rank]
        if member.rank in group.left:
            if member.step != next_step:
                raise _reopened_early(group, member)
            return
        if member.step > next_step:
            raise OutOfOrder(f"{member}: cannot leave before its step {next_step} is applied")
        self._commit(Commit(self._store.clock.now_ms(), (), [ticket], member.per_table()))
        self.waiting.forget(key, member.rank, 0, but_for=b"")

    def _apply_ready_steps(self, key: GroupKey, member: Membership) -> None:
        while group := self._store.groups.get(key):
            ranks = _due(group) if member.table.deterministic else [member.rank]
            if not all(self._has_sent(key, group, rank) for rank in ranks):
                return
            self._apply_step(
                [held for r in ranks for held in self.waiting.take(key, r, group.next_steps[r])]
            )

    def _apply_step(self, step: list[Held]) -> None:
        tickets = [held.ticket for held in step]
        members = [m for held in step if held.ticket.last_part for m in held.member.per_table()]
        failure = None
        try:
            updates = with_gradients_merged(agreed_updates(step, self._store.catalog))
            self._commit(Commit(self._store.clock.now_ms(), updates, tickets, members))
        except Error as error:
            failure = error
        for held in step:
            held.answer(failure)

    def _has_sent(self, key: GroupKey, group: Group, rank: int) -> bool:
        return self.waiting.is_complete(key, rank, group.next_steps[rank])

    def _missing(self, key: GroupKey, group: Group) -> list[int]:
        return [rank for rank in _due(group) if not self._has_sent(key, group, rank)]


def _due(group: Group) -> list[int]:
    """The ranks whose batches make the group's next step."""
    remaining = group.remaining
    step = min(group.next_steps[rank] for rank in remaining)
    return [rank for rank in remaining if group.next_steps[rank] == step]


def _reopened_early(group: Group, member: Membership) -> OutOfOrder:
    return OutOfOrder(
        f"{member} has left, and can start anew once ranks {group.remaining} have too"
    )
