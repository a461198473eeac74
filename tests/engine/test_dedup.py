import random

import pytest

from embedserve.core.errors import Error, OutcomeUnknown, OutOfOrder, Overloaded
from embedserve.engine.ordering.dedup import DedupTable
from tests.engine.helpers import ticket

LATER_MS = 10**9
HOUR_MS = 3_600_000


def test_a_push_is_past_up_to_its_writers_last_part():
    dedup = DedupTable()
    dedup.record(ticket("a", 5, part=1, last_part=False), 0)
    asked = [(4, 9), (5, 0), (5, 1), (5, 2), (6, 0)]
    past = [dedup.is_past(ticket("a", sequence, part=part)) for sequence, part in asked]
    assert past == [True, True, True, False, False]
    assert not dedup.is_past(ticket("b", 1))


@pytest.mark.parametrize(("last_part", "follower"), [(True, (6, 0)), (False, (5, 2))])
def test_a_push_that_follows_another_is_taken_only_directly_after_it(last_part, follower):
    dedup = DedupTable()
    dedup.record(ticket("a", 5, part=1, last_part=last_part), 0)
    dedup.check_turn(ticket("a", follower[0], part=follower[1], follows_unacknowledged=True), 0)
    for sequence, part in {(5, 2), (5, 3), (6, 0), (6, 1), (7, 0)} - {follower}:
        with pytest.raises(OutOfOrder):
            dedup.check_turn(ticket("a", sequence, part=part, follows_unacknowledged=True), 0)
    with pytest.raises(OutOfOrder):
        dedup.check_turn(ticket("unknown", 2, follows_unacknowledged=True), 0)
    dedup.check_turn(ticket("a", 9), 0)  # the pushes between had no keys for this shard


def test_the_writer_silent_for_longest_is_forgotten_first():
    dedup = DedupTable(capacity=2)
    for writer, sequence, sent_ms in [("a", 1, 10), ("b", 1, 20), ("a", 2, 30), ("c", 1, 40)]:
        dedup.record(ticket(writer, sequence, first_sent_ms=sent_ms), 0)
    assert dedup.is_past(ticket("a", 2))
    with pytest.raises(OutcomeUnknown):
        dedup.check_turn(ticket("b", 1, first_sent_ms=20, retry=True), LATER_MS)
    dedup.check_turn(ticket("b", 2, first_sent_ms=21, retry=True), LATER_MS)


def test_forgotten_writers_whose_clocks_ran_ahead_affect_no_other():
    dedup = DedupTable(capacity=1)
    for number in range(100):
        dedup.record(ticket(f"ahead {number}", 1, first_sent_ms=8 * HOUR_MS), 0)
    for number in range(1000):
        dedup.check_turn(ticket(f"other {number}", 1, first_sent_ms=5, retry=True), LATER_MS)


@pytest.mark.parametrize("sent_ms", [1, LATER_MS, LATER_MS + 8 * HOUR_MS])
def test_a_writer_keeps_its_place_for_a_minute_of_the_shards_own_clock(sent_ms):
    dedup = DedupTable(capacity=1)
    dedup.record(ticket("a", 1, first_sent_ms=sent_ms), LATER_MS)
    with pytest.raises(Overloaded):
        dedup.check_turn(ticket("b", 1), LATER_MS + 59_000)
    for idle_ms in (61_000, 8 * HOUR_MS):
        dedup.check_turn(ticket("b", 1), LATER_MS + idle_ms)


@pytest.mark.parametrize("capacity", [2, 8])
def test_acknowledged_means_applied_once_whatever_the_order_the_clocks_and_the_forgetting(capacity):
    rng, dedup = random.Random(0), DedupTable(capacity)
    first_sent, applied, outcomes = {}, set(), set()
    for turn in range(20_000):
        number = rng.choice("abcd"), turn // 20 + rng.randint(1, 40)
        its = ticket(*number, retry=number in first_sent)
        its.first_sent_ms = first_sent.setdefault(number, turn + rng.randint(1, 100))
        try:
            if dedup.is_past(its):
                dedup.check_applied(its)
                assert number in applied
                outcomes.add("repeat")
            else:
                dedup.check_turn(its, LATER_MS)
                dedup.record(its, 0)
                assert number not in applied
                applied.add(number)
        except Error as error:
            assert isinstance(error, OutcomeUnknown) or number not in applied
            outcomes.add(error.reason)
    assert outcomes == {"repeat", "OUTCOME_UNKNOWN", "FAILED_PRECONDITION"}
