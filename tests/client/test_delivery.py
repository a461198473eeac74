"""`Delivery` alone: events in, and what it asks to be sent out."""

import random
from dataclasses import replace

import numpy as np
import pytest

from embedserve import NotFound, OutcomeUnknown, Overloaded, ResourceExhausted, Unavailable
from embedserve.client.delivery import Delivery, State
from embedserve.core.definition import TableDefinition
from embedserve.core.errors import OutOfOrder, StaleTable
from embedserve.core.tickets import Membership
from embedserve.core.updates import Operation, Update

TABLE = TableDefinition("t", 1, id=1, version=1)


def batch(*keys):
    """A part for each key."""
    return [[Update(TABLE, Operation.DELETE, np.array([key]))] for key in keys]


def cut_off():
    error = Unavailable("the connection broke")
    error.maybe_applied = True
    return error


def attempts(delivery, parts):
    return [(part, delivery.attempt(part, 7, 0), part.attempt) for part in parts]


def writer(*batches, pipelined=True):
    delivery = Delivery(bytes(16), timeout_s=10, pipelined=pipelined)
    sent = [attempts(delivery, delivery.add(each, None, now_ms=1)) for each in batches]
    return delivery, [attempt for some in sent for attempt in some]


def answer(delivery, attempt, error=None, now_s=0):
    delivery.answered(attempt[0], attempt[2], error, now_s)


def test_tickets_number_batches_and_parts_and_say_what_they_follow():
    delivery, sent = writer(batch(1), batch(2, 3))
    tickets = [push.ticket for _, push, _ in sent]
    assert [(t.sequence, t.part, t.last_part, t.follows_unacknowledged) for t in tickets] == [
        (1, 0, True, False),
        (2, 0, False, True),
        (2, 1, True, True),
    ]
    assert (delivery.fits(2, 24), delivery.fits(1, 24), delivery.fits(2, 23)) == (
        True,
        False,
        False,
    )


def test_a_batch_is_acknowledged_only_with_all_before_it():
    delivery, (first, second, third) = writer(batch(1), batch(2), batch(3))
    answer(delivery, second), answer(delivery, second)
    assert not delivery.has_acknowledged(2)
    answer(delivery, first)
    assert delivery.has_acknowledged(2) and delivery.unacknowledged == 1
    answer(delivery, third)
    assert delivery.add(batch(4), None, 1)[0].sequence == 4


@pytest.mark.parametrize(("error", "is_retry"), [(cut_off(), True), (StaleTable("old"), False)])
def test_only_what_may_have_been_applied_is_resent_as_a_retry(error, is_retry):
    delivery, (first,) = writer(batch(1))
    answer(delivery, first, error)
    assert delivery.state is State.BACKING_OFF and not delivery.add(batch(2), None, 1)
    resent = attempts(delivery, delivery.resend(lambda _: replace(TABLE, version=2)))
    assert [(p.ticket.retry, p.updates[0].table.version) for _, p, _ in resent] == [
        (is_retry, 2),
        (False, 2),
    ]
    answer(delivery, first, error)  # late, and of an attempt that has been replaced
    assert delivery.state is State.SENDING


def test_it_keeps_to_hints_and_stalls_when_time_is_up_until_it_is_resumed():
    delivery, (attempt,) = writer(batch(1))
    now_s = 0
    while delivery.state is not State.STALLED:
        answer(delivery, attempt, Overloaded("busy", retry_after_s=2), now_s)
        if delivery.state is State.BACKING_OFF:
            assert delivery.pause_s >= 2
            now_s += delivery.pause_s
            (attempt,) = attempts(delivery, delivery.resend(lambda _: TABLE))
    assert 8 <= now_s <= 10 and not delivery.resend(lambda _: TABLE)
    delivery.resume()
    assert len(delivery.resend(lambda _: TABLE)) == 1


def test_a_full_shard_stalls_it_and_a_missing_table_ends_it():
    delivery, (first, second) = writer(batch(1), batch(2))
    answer(delivery, first, ResourceExhausted("full"))
    assert (delivery.state, delivery.maybe_applied) == (State.STALLED, False)
    delivery.resume()
    first, second = attempts(delivery, delivery.resend(lambda _: TABLE))
    answer(delivery, second, NotFound("gone"))
    assert (delivery.state, delivery.unacknowledged) == (State.ENDED, 2)
    assert delivery.failure.maybe_applied  # the first has had no answer


def test_a_restore_shuts_out_a_push_that_may_have_been_applied_before_it():
    restored = replace(TABLE, version=2, restored_version=2)
    delivery, (attempt,) = writer(batch(1), pipelined=False)
    answer(delivery, attempt, StaleTable("old"))
    assert delivery.resend(lambda _: restored)
    delivery, (attempt,) = writer(batch(1), pipelined=False)
    answer(delivery, attempt, cut_off())
    with pytest.raises(OutcomeUnknown):
        delivery.resend(lambda _: restored)


def test_a_members_step_rises_with_each_batch_that_is_taken():
    delivery, member = (
        Delivery(bytes(16), 10, pipelined=True),
        Membership(TABLE, "g", 0, 2, "join", 5, 5),
    )
    parts = [
        delivery.add([[]], replace(member, action=action), 1)[0]
        for action in ("join", "step", "step", "leave")
    ]
    assert [part.member.step for part in parts] == [5, 5, 6, 7]
    assert (delivery.next_step(member), delivery.has_left) == (7, True)


@pytest.mark.parametrize("seed", range(20))
def test_a_network_that_loses_repeats_and_reorders_leaves_each_part_applied_once_in_order(seed):
    """The shard here goes by the words of rows.proto."""
    chance, delivery = random.Random(seed), Delivery(bytes(16), 1e9, pipelined=True)
    applied, on_the_way, keys, position = [], [], iter(range(10**6)), None

    def shard(ticket, updates):
        nonlocal position
        place = (ticket.sequence, ticket.part)
        if position and place <= position[0]:
            return None
        if ticket.follows_unacknowledged and (not position or place != position[1]):
            return OutOfOrder("too early")
        position = place, (ticket.sequence + 1, 0) if ticket.last_part else (place[0], place[1] + 1)
        applied.extend(int(update.keys[0]) for update in updates)
        return None

    for turn in range(5_000):
        if turn < 300 and chance.random() < 0.2:
            added = batch(*(next(keys) for _ in range(chance.randint(1, 3))))
            on_the_way += attempts(delivery, delivery.add(added, None, 1))
        if chance.random() < 0.1:
            on_the_way += attempts(delivery, delivery.resend(lambda _: TABLE))
        if on_the_way:
            is_stormy = turn < 600 and chance.random() < 0.3
            attempt = on_the_way.pop(chance.randrange(len(on_the_way)) if is_stormy else 0)
            fate = chance.choice(["lost", "unanswered", "twice"]) if is_stormy else ""
            error = cut_off() if fate == "lost" else shard(attempt[1].ticket, attempt[1].updates)
            for _ in range(1 + (fate == "twice")):
                answer(delivery, attempt, cut_off() if fate == "unanswered" else error)
    assert not delivery.window
    assert applied == list(range(next(keys)))
