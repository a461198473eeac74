import random

import pytest

from embedserve.core.errors import OutcomeUnknown, OutOfOrder
from embedserve.engine.ordering.dedup import DedupTable
from tests.engine.helpers import ticket


def test_a_push_counts_as_applied_up_to_its_writers_last_part():
    dedup = DedupTable()
    dedup.record(ticket("a", 5, part=1, last_part=False))
    asked = [(4, 9), (5, 0), (5, 1), (5, 2), (6, 0)]
    applied = [dedup.has_applied(ticket("a", sequence, part=part)) for sequence, part in asked]
    assert applied == [True, True, True, False, False]
    assert not dedup.has_applied(ticket("b", 1))


@pytest.mark.parametrize(("last_part", "follower"), [(True, (6, 0)), (False, (5, 2))])
def test_a_push_that_follows_another_is_taken_only_directly_after_it(last_part, follower):
    dedup = DedupTable()
    dedup.record(ticket("a", 5, part=1, last_part=last_part))
    dedup.check_turn(ticket("a", follower[0], part=follower[1], follows_unacknowledged=True))
    for sequence, part in {(5, 2), (5, 3), (6, 0), (6, 1), (7, 0)} - {follower}:
        with pytest.raises(OutOfOrder):
            dedup.check_turn(ticket("a", sequence, part=part, follows_unacknowledged=True))
    with pytest.raises(OutOfOrder):
        dedup.check_turn(ticket("unknown", 2, follows_unacknowledged=True))
    dedup.check_turn(ticket("a", 9))  # the pushes between had no keys for this shard


def test_the_writer_silent_for_longest_is_forgotten_first():
    dedup = DedupTable(capacity=2)
    for writer, sequence, sent_ms in [("a", 1, 10), ("b", 1, 20), ("a", 2, 30), ("c", 1, 40)]:
        dedup.record(ticket(writer, sequence, first_sent_ms=sent_ms))
    assert dedup.has_applied(ticket("a", 2))
    with pytest.raises(OutcomeUnknown):
        dedup.check_turn(ticket("b", 1, first_sent_ms=20, retry=True))
    dedup.check_turn(ticket("b", 2, first_sent_ms=21, retry=True))
    dedup.check_turn(ticket("slow clock", 1, first_sent_ms=5))


def test_no_retry_is_applied_twice_whatever_the_clocks_and_however_many_are_forgotten():
    rng, dedup, latest, refusals = random.Random(0), DedupTable(capacity=3), {}, 0
    for _ in range(3000):
        writer = rng.choice("abcdefgh")
        if writer in latest and rng.random() < 0.5:
            latest[writer].retry = True
            if not dedup.has_applied(latest[writer]):
                with pytest.raises(OutcomeUnknown):
                    dedup.check_turn(latest[writer])
                refusals += 1
        else:
            sequence = latest[writer].sequence + 1 if writer in latest else 1
            latest[writer] = ticket(writer, sequence, first_sent_ms=rng.randint(1, 10_000))
            dedup.check_turn(latest[writer])
            dedup.record(latest[writer])
        assert len(dedup.positions) <= 3
    assert refusals
