"""Exactly once, and writer groups: a step is applied in rank order once everyone has sent it."""

import random
from contextlib import suppress
from dataclasses import replace

import pytest

from embedserve import SGD
from embedserve.core.errors import (
    FailedPrecondition,
    InvalidArgument,
    OutcomeUnknown,
    OutOfOrder,
    ResourceExhausted,
    StaleTable,
)
from embedserve.core.gradients import checked_gradients
from embedserve.core.limits import MAX_GROUPS, MAX_STEPS_AHEAD
from embedserve.core.tickets import Membership, Push
from embedserve.engine.changes import DropGroup, Install
from embedserve.engine.ordering.groups import GroupKey
from embedserve.engine.ordering.sequencer import Sequencer
from embedserve.engine.ordering.waiting import WaitingRoom
from tests.engine.helpers import defined, read, store_with, ticket, update


class Shard:
    """Each push adds to one key, so `applied` lists the keys to show what came in which order."""

    def __init__(self, deterministic=True):
        self.store = store_with(defined(dim=1, deterministic=deterministic), defined("other", 1))
        self.sequencer = Sequencer(self.store, self.commit)
        self.table = self.store.catalog.by_name["items"]
        self.applied, self.failure = [], None

    def commit(self, change):
        if self.failure:
            raise self.failure
        self.store.apply(change)
        self.applied += [int(key) for each in getattr(change, "updates", ()) for key in each.keys]

    def push(self, key, its_ticket=None, table="items"):
        table = self.store.catalog.by_name[table]
        updates = [] if key is None else [update(table, "add", [key], [[1]])]
        push = Push(updates, its_ticket)
        push.check()
        return self.sequencer.submit(push)

    def status(self):
        (status,) = self.sequencer.statuses(self.table.id)
        return status


class Member:
    """Its batch for a step has the key 100 * step + 10 * rank + part."""

    def __init__(self, shard, rank, world_size, start_step=0, writer="", group="job", epoch=0):
        self.shard, self.writer = shard, f"{writer}{group}-{rank}"
        self.joining = Membership(
            shard.table, group, rank, world_size, "join", start_step, start_step, epoch
        )

    def join(self):
        return self._send(None, self.joining, 1)

    def step(self, step, *, empty=False, **fields):
        key = 100 * step + 10 * self.joining.rank + fields.get("part", 0)
        member = replace(self.joining, action="step", step=step)
        return self._send(None if empty else key, member, step + 2, **fields)

    def leave(self, step):
        return self._send(None, replace(self.joining, action="leave", step=step), step + 2)

    def _send(self, key, member, sequence, **fields):
        its_ticket = ticket(self.writer, sequence, pipelined=True, membership=member, **fields)
        return self.shard.push(key, its_ticket)


def group_of(world_size, deterministic=True):
    shard = Shard(deterministic)
    return shard, *(Member(shard, rank, world_size) for rank in range(world_size))


def acknowledged(answer):
    return answer is None or (answer.done() and answer.exception() is None)


def test_a_push_is_applied_once_with_a_ticket_and_each_time_without():
    shard = Shard()
    for retry in (False, True):
        assert shard.push(1, ticket("a", 1, retry=retry)) is None
        assert shard.push(2) is None
    assert shard.applied == [1, 2, 2]


def test_a_push_that_could_not_be_logged_is_applied_by_its_retry():
    shard = Shard()
    shard.failure = ResourceExhausted("the disk is full")
    with pytest.raises(ResourceExhausted):
        shard.push(1, ticket("a", 1))
    shard.failure = None
    with pytest.raises(OutOfOrder):
        shard.push(2, ticket("a", 2, pipelined=True, follows_unacknowledged=True))
    shard.push(1, ticket("a", 1, retry=True))
    assert shard.applied == [1]


@pytest.mark.parametrize("seed", range(20))
def test_steps_are_applied_in_one_order_through_delays_resends_and_restarts(seed):
    rng, (shard, *members) = random.Random(seed), group_of(3)
    answers = {}
    messages = [(step, rank, part) for step in range(4) for rank in range(3) for part in range(2)]
    while unanswered := [m for m in messages if m not in answers or not acknowledged(answers[m])]:
        step, rank, part = message = rng.choice(unanswered if rng.random() < 0.8 else messages)
        if rng.random() < 0.01:
            shard.sequencer = Sequencer(shard.store, shard.commit)
        members[rank].join()
        answers[message] = members[rank].step(step, part=part, last_part=part == 1)
        assert acknowledged(answers[message]) == (100 * step in shard.applied)
    assert shard.applied == [100 * step + 10 * rank + part for step, rank, part in messages]
    assert shard.sequencer.waiting.size_bytes == 0


def test_a_missing_member_is_named_and_holds_up_nothing_else():
    shard, first, second, third = group_of(3)
    waiting = [first.step(0), third.step(0)]
    shard.push(7, ticket("outsider", 1))
    shard.push(8, ticket("outsider", 2), table="other")
    assert (shard.applied, shard.status().missing) == ([7, 8], [1])
    assert not any(answer.done() or answer.cancel() for answer in waiting)

    second.step(0, empty=True)
    assert all(map(acknowledged, waiting))
    assert (shard.applied, shard.status().next_steps) == ([7, 8, 0, 20], [1, 1, 1])


def test_in_fast_mode_batches_go_as_they_arrive_but_each_members_in_order():
    shard, first, second = group_of(2, deterministic=False)
    assert acknowledged(second.step(0))
    early = second.step(2)
    assert not early.done()
    second.step(1)
    first.step(0)
    assert shard.applied == [10, 110, 210, 0]


def test_leaving_releases_the_others_and_the_last_to_leave_closes_the_group():
    shard, first, second = group_of(2)
    first.step(0), second.step(0)
    waiting = [first.step(1), first.step(2)]
    with pytest.raises(OutOfOrder, match="cannot leave"):
        first.leave(3)
    second.leave(1), second.leave(1)
    assert all(map(acknowledged, waiting))
    assert (shard.applied, shard.status().left) == ([0, 10, 100, 200], [1])

    with pytest.raises(OutOfOrder, match=r"once ranks \[0\] have too"):
        Member(shard, 1, 2, writer="next run").step(0)
    first.leave(3), first.leave(3)
    assert not shard.store.groups
    assert not Member(shard, 1, 2, writer="next run").step(0).done()


def test_a_member_that_rejoins_replaces_what_it_had_waiting_and_repeats_nothing():
    shard, first, second = group_of(2)
    first.step(0), second.step(0)
    abandoned = second.step(1, part=1, last_part=True)
    rejoined = Member(shard, 1, 2, start_step=0, writer="again")
    rejoined.join()
    assert isinstance(abandoned.exception(0), FailedPrecondition)
    assert acknowledged(rejoined.step(0))
    rejoined.step(1), first.step(1)
    assert shard.applied == [0, 10, 100, 110]


def test_an_earlier_writer_of_a_rank_stays_shut_out_when_the_shard_restarts():
    shard, earlier = group_of(1)
    earlier.join()
    later = Member(shard, 0, 1, writer="later")
    later.join()
    shard.sequencer = Sequencer(shard.store, shard.commit)
    later.step(0)
    with pytest.raises(FailedPrecondition, match="another writer has taken"):
        earlier.step(1)
    assert acknowledged(later.step(1))
    assert shard.applied == [0, 100]


@pytest.mark.parametrize("epochs", [(1, 2), (1, 1)])
@pytest.mark.parametrize("order", [1, -1])
def test_one_writer_holds_a_rank_in_whichever_order_two_joins_arrive(epochs, order):
    shard = Shard()
    loser, winner = (
        Member(shard, 0, 1, writer=w, epoch=e) for w, e in zip("ab", epochs, strict=True)
    )
    for member in (loser, winner)[::order]:
        with suppress(FailedPrecondition):
            member.join()
    with pytest.raises(FailedPrecondition, match="another writer has taken"):
        loser.step(0)
    assert acknowledged(winner.step(0))
    assert shard.status().epoch == epochs[1]


def test_a_member_of_a_dropped_group_takes_no_rank_of_the_next_one():
    shard = Shard()
    zombie, fresh = Member(shard, 0, 1, writer="old", epoch=5), Member(shard, 0, 1, epoch=1)
    zombie.step(0)
    shard.sequencer.drop_group(GroupKey(shard.table.id, "job"))
    fresh.step(0)
    with pytest.raises(FailedPrecondition, match="another writer has taken"):
        zombie.step(1)


def test_a_push_that_was_passed_over_is_refused_and_a_true_repeat_is_acknowledged():
    shard = Shard()
    for sequence in (1, 1000):
        shard.push(sequence, ticket("a", sequence))
    for sequence in (2, 3, 999):
        with pytest.raises(FailedPrecondition, match=f"push {sequence} was passed over"):
            shard.push(sequence, ticket("a", sequence))
    for sequence in (1, 1000):
        assert shard.push(sequence, ticket("a", sequence, retry=True)) is None
    assert shard.applied == [1, 1000]


def test_a_members_step_under_a_number_that_was_passed_over_is_refused():
    _, only = group_of(1)
    only._send(0, replace(only.joining, action="step"), 1000)
    assert acknowledged(only.join()) and acknowledged(only.step(0))
    with pytest.raises(FailedPrecondition, match="passed over"):
        only.step(1)


def test_a_member_that_does_not_fit_the_group_is_refused():
    shard = Shard()
    Member(shard, 0, 2, start_step=5).join()
    with pytest.raises(FailedPrecondition, match="world_size 2, not 3"):
        Member(shard, 1, 3, start_step=5).join()
    for start_step in (4, 6):
        with pytest.raises(FailedPrecondition, match="awaits this rank's step 5"):
            Member(shard, 1, 2, start_step).join()


@pytest.mark.parametrize("drop", ["group", "table"])
def test_dropping_answers_those_who_wait(drop):
    shard, first, second = group_of(2)
    waiting = first.step(0)
    if drop == "group":
        shard.store.apply(DropGroup(GroupKey(shard.table.id, "job")))
        with pytest.raises(FailedPrecondition, match="no longer open"):
            second.step(1)
    else:
        shard.store.apply(Install(shard.store.catalog.drop(shard.table), {}))
    shard.sequencer.release_orphans()
    assert isinstance(waiting.exception(0), StaleTable)
    assert (shard.applied, shard.sequencer.waiting.size_bytes) == ([], 0)


def test_a_step_that_cannot_be_logged_fails_for_all_and_can_be_sent_again():
    shard, first, second = group_of(2)
    second.join()
    waiting = first.step(0)
    shard.failure = ResourceExhausted("the disk is full")
    assert second.step(0).exception(0) is waiting.exception(0) is shard.failure
    shard.failure = None
    second.step(0), first.step(0)
    assert shard.applied == [0, 10]


def test_a_torn_group_applies_nothing():
    shard, only = group_of(1)
    only.join()
    shard.store.groups[GroupKey(shard.table.id, "job")].torn = True
    with pytest.raises(OutcomeUnknown, match="drop the group"):
        only.step(0)


def test_groups_and_steps_ahead_are_bounded():
    shard, first, _ = group_of(2)
    first.join()
    assert not first.step(MAX_STEPS_AHEAD - 1).done()
    with pytest.raises(OutOfOrder, match="too far ahead"):
        first.step(MAX_STEPS_AHEAD)
    with pytest.raises(ResourceExhausted, match=f"{MAX_GROUPS} writer groups"):
        for group in range(MAX_GROUPS):
            Member(shard, 0, 1, group=str(group)).join()


def test_steps_ahead_cannot_crowd_out_the_step_that_would_free_the_room():
    shard, first, second = group_of(2)
    shard.sequencer.waiting = WaitingRoom(capacity_bytes=13_000)
    with pytest.raises(OutOfOrder, match="at their limit"):
        for step in range(10):
            first.step(step)
    assert acknowledged(second.step(0))
    with pytest.raises(ResourceExhausted, match="at their limit"):
        for part in range(10):
            second.step(1, part=part, last_part=False)
    assert shard.sequencer.waiting.size_bytes <= 13_000


def test_a_clock_may_be_wrong_by_years_but_must_count_milliseconds():
    shard = Shard()
    shard.push(1, ticket("a", 1, first_sent_ms=4 * 10**12))
    with pytest.raises(InvalidArgument, match="not in milliseconds"):
        shard.push(2, ticket("a", 2, first_sent_ms=2 * 10**15))
    assert shard.applied == [1]


class Trainer:
    """Two ranks on three tables. A step gives key 1 a gradient of 1 on each table that it names."""

    def __init__(self):
        definitions = (defined(name, 1, deterministic=True, optimizer=SGD(1)) for name in "abc")
        self.store = store_with(*definitions)
        self.sequencer = Sequencer(self.store, self.store.apply)
        self.tables = self.store.catalog.tables

    def send(self, rank, action="step", step=0, tables=None, lr=None, writer="w"):
        tables = tables or self.tables
        member = Membership(tables[0], "job", rank, 2, action, step, 0).on(tables)
        updates = [checked_gradients(t, [1], [[1]], lr=lr) for t in tables if action == "step"]
        sequence = 1 if action == "join" else step + 2
        push = Push(updates, ticket(f"{writer}{rank}", sequence, pipelined=True, membership=member))
        push.check()
        return self.sequencer.submit(push)

    def rows(self):
        return [read(table, [1]).item() for table in self.store.tables.values()]

    def statuses(self):
        return [each for table in self.tables for each in self.sequencer.statuses(table.id)]


def test_a_step_on_several_tables_is_one_commit_and_counts_on_each():
    trainer = Trainer()
    first = trainer.send(0, lr=1.0)
    assert [each.missing for each in trainer.statuses()] == [[1]] * 3
    commits = trainer.store.commit_count
    assert acknowledged(trainer.send(1)) and acknowledged(first)
    assert (trainer.rows(), trainer.store.commit_count) == ([-2] * 3, commits + 1)
    assert trainer.send(1) is None
    assert [each.next_steps for each in trainer.statuses()] == [[1, 1]] * 3
    last = trainer.send(0, step=1)
    trainer.send(1, "leave", 1)
    assert acknowledged(last)
    trainer.send(0, "leave", 2)
    assert (trainer.rows(), trainer.statuses()) == ([-3] * 3, [])


@pytest.mark.parametrize("differs", ["lr", "tables"])
def test_ranks_that_disagree_are_all_refused(differs):
    trainer = Trainer()
    other = {"lr": 0.5} if differs == "lr" else {"tables": trainer.tables[:2]}
    for answer in [trainer.send(0), trainer.send(1, **other)]:
        assert f"has {'lr 0.5' if differs == 'lr' else 'other tables'}" in str(answer.exception(0))
    assert trainer.rows() == [0] * 3


@pytest.mark.parametrize("how", ["table dropped", "group dropped", "rank taken"])
def test_what_ends_a_waiting_step_on_one_table_ends_it_on_all(how):
    trainer = Trainer()
    waiting, last = trainer.send(0), trainer.tables[-1]
    if how == "table dropped":
        trainer.store.apply(Install(trainer.store.catalog.drop(last), {}))
        trainer.sequencer.release_orphans()
    elif how == "group dropped":
        trainer.sequencer.drop_group(GroupKey(last.id, "job"))
    else:
        trainer.send(0, "join", tables=[last], writer="later")
    assert waiting.exception(0)
    assert trainer.sequencer.waiting.size_bytes == 0


def test_a_members_tables_must_be_in_order_in_one_mode_and_at_one_step():
    trainer = Trainer()
    first, second, third = trainer.tables
    for tables in ([second, first], [first, first], [first, replace(second, deterministic=False)]):
        with pytest.raises(InvalidArgument, match=r"order of their ids|same mode"):
            trainer.send(0, tables=tables)
    for rank in range(2):
        trainer.send(rank, tables=[third])
    with pytest.raises(FailedPrecondition, match="at different steps"):
        trainer.send(0, "join", writer="later")
