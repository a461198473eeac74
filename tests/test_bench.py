"""The parts of the benchmark that its figures rest on, without servers or clocks."""

from dataclasses import replace
from functools import partial
from itertools import count

import numpy as np
import pytest

from loadtests.bench.race import Rounds, race
from loadtests.bench.reference import WrongResult
from loadtests.bench.sizing import EMPTY_SHARD_BYTES, ROW_BYTES, Cost, Deployment, Usage, size
from loadtests.bench.subject import Subject
from loadtests.bench.turns import in_flight, latency, one_at_a_time
from loadtests.keys import zipf
from loadtests.peers.pipelining import pipelined

KEY_COUNT, DIM = 10_000, 8
BATCHES = zipf(np.random.default_rng(0), KEY_COUNT, (20, 256))


class ArrayStore:
    def __init__(self):
        self.rows = np.zeros((KEY_COUNT, DIM), np.float32)

    def get(self, keys):
        return self.rows[keys]

    def set(self, keys, rows):
        self.rows[keys] = rows

    def add_all(self, batches, values):
        for keys in batches:
            np.add.at(self.rows, keys, values)

    def add_all_but_duplicates(self, batches, values):
        for keys in batches:
            self.rows[keys] += values


@pytest.fixture
def subject():
    return Subject(ArrayStore(), KEY_COUNT, DIM)


def test_a_right_store_passes(subject):
    store = subject.store
    subject.pushing(store.add_all)(BATCHES)
    subject.reading(in_flight(lambda keys: partial(store.get, keys), 8))(BATCHES)
    latency(store.get, subject.reference.check_whole)(BATCHES)


def test_no_two_keys_begin_with_one_row(subject):
    assert len(np.unique(subject.store.rows, axis=0)) == KEY_COUNT


@pytest.mark.parametrize(
    "push",
    [
        lambda store, batches, values: store.add_all(batches[1:], values),
        lambda store, batches, values: store.add_all([*batches, batches[7]], values),
        ArrayStore.add_all_but_duplicates,
    ],
    ids=["lost", "doubled", "duplicates dropped"],
)
def test_a_wrong_push_is_caught(subject, push):
    with pytest.raises(WrongResult):
        subject.pushing(partial(push, subject.store))(BATCHES)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda rows: rows + np.eye(*rows.shape, k=3 - len(rows), dtype=np.float32),
        lambda rows: rows[::-1],
        lambda rows: rows[1:],
        lambda rows: rows.astype(np.float64),
        lambda rows: rows * np.nan,
    ],
    ids=["elements", "order", "short", "type", "nan"],
)
def test_a_wrong_reply_is_caught(subject, spoil):
    with pytest.raises(WrongResult):
        subject.reading(one_at_a_time(lambda keys: spoil(subject.store.get(keys))))(BATCHES)


def test_under_pushes_a_row_may_be_ahead_but_not_torn(subject):
    keys, values = np.arange(4), subject.reference.values(4)
    rows = subject.store.get(keys) + values
    subject.reference.check_whole(keys, rows)
    rows[2, :4] += values[2, :4]
    with pytest.raises(WrongResult, match="1 wrong rows; 2 has"):
        subject.reference.check_whole(keys, rows)


def test_sides_share_each_round_take_turns_to_go_first_and_warm_up():
    calls = []

    def turn(side, drawn):
        calls.append(f"{side}{drawn}")
        return drawn

    rounds = race({side: partial(turn, side) for side in "abc"}, count().__next__, rounds=2)
    assert " ".join(calls) == "a0 b0 c0 b1 c1 a1 c2 a2 b2"
    assert rounds.seconds == {side: [1, 2] for side in "abc"}


def test_a_ratio_is_the_median_by_round_against_the_peers_fastest_way():
    rounds = Rounds({"ours": [1, 2, 10], "peer, slow": [50, 50, 50], "peer, fast": [3, 20, 20]})
    assert rounds.speedup("ours", over="peer") == 3  # the medians' ratio would be 10
    assert rounds.speedup("ours", over="peer, slow") == 25


def test_a_pipeline_keeps_its_window_full():
    sent = []

    def send(number):
        sent.append(number)
        return lambda: len(sent) - number

    assert list(pipelined(map(send, range(5)), window=3)) == [3, 3, 3, 2, 1]


def test_a_fit_tells_a_messages_cost_from_a_rows():
    usages = [Usage(n, rows, n * 2e-4 + rows * 1e-7) for n in (2, 4, 8) for rows in (512, 4_096)]
    cost = Cost.fit(usages)
    assert (cost.message_s, cost.row_s) == pytest.approx((2e-4, 1e-7))
    assert cost.worst_error([*usages, Usage(1, 0, 4e-4)]) == pytest.approx(0.5)


def test_sizing_takes_the_larger_of_memory_and_traffic():
    # 1,000 calls a second: 0.2 of each shard's core for messages, and 1 core in all for rows.
    shard, client = {"push": Cost(2e-4, 1e-6)}, {"push": Cost(1e-4, 0)}
    room = {"shard_bytes": 2 * (EMPTY_SHARD_BYTES + 1_000 * ROW_BYTES), "most_memory_used": 0.5}
    deployment = Deployment(2_000, {"push": 1e6}, 1_000, most_core_used=0.6, **room)
    sized = size(deployment, client, shard)
    assert (sized["shards for memory"], sized["shards for traffic"], sized["shards"]) == (2, 3, 3)
    assert sized["cores a shard"] == pytest.approx(0.2 + 1 / 3)
    assert sized["cores in clients"] == pytest.approx(0.3)
    assert sized["most M rows/s"] == pytest.approx(1.125)
    assert size(replace(deployment, rows=9_001), client, shard)["shards"] == 10
    assert replace(deployment, rows_per_call=250).shards_for_traffic(shard) is None
