"""The parts of the benchmark that its figures rest on, without servers or clocks."""

from functools import partial
from itertools import count

import numpy as np
import pytest

from loadtests.bench.bench import OURS, Comparison
from loadtests.bench.race import Rounds, race, slopes
from loadtests.bench.reference import WrongResult
from loadtests.bench.subject import Subject
from loadtests.bench.turns import in_flight, latency, one_at_a_time
from loadtests.keys import zipf
from loadtests.peers.pipelining import pipelined
from loadtests.report import Report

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


def test_a_slope_is_the_cost_of_one_more_in_each_round():
    rounds = Rounds({"ours, 2": [10, 30], "ours, 6": [18, 42], "other, 2": [1, 1]})
    assert slopes(rounds, "ours", few=2, many=6) == [2, 3]


@pytest.mark.parametrize(
    ("bounds", "status"), [((20, 12), 0), ((21, 12), 1), ((20, 13), 1), ((12,), 0), ((13,), 1)]
)
def test_each_distribution_is_held_to_its_own_bound(tmp_path, monkeypatch, bounds, status):
    monkeypatch.setattr("loadtests.report.RESULTS", tmp_path)
    speedups = {"uniform": 20, "Zipf": 12, "Zipf 1.25": 1}
    rounds = {keys: Rounds({OURS: [1], "peer": [times]}) for keys, times in speedups.items()}
    report = Report("bench")
    Comparison(report, "push", rounds).speed_at_least(*bounds, over="peer")
    assert report.finish() == status
