from dataclasses import astuple

import numpy as np
import pytest

from embedserve.engine.index import key_index
from embedserve.engine.index.key_index import ABSENT, KeyIndex


class Checked:
    """An index beside the dict that it should equal."""

    def __init__(self, salt):
        self.index, self.slots = KeyIndex(), {}
        self.index._salt = salt

    def place(self, keys):
        slot_limit = self.index.reserve(len(keys))
        slots, distinct, created = astuple(self.index.place(keys))
        new = []
        for position, (key, slot) in enumerate(zip(keys.tolist(), slots.tolist(), strict=True)):
            if key not in self.slots:
                new.append(position)
            assert self.slots.setdefault(key, slot) == slot
            assert ABSENT < slot < slot_limit
        assert sorted(created) == new
        assert sorted(distinct) == sorted(set(slots))

    def remove(self, keys):
        expected = [self.slots.pop(key) for key in keys.tolist() if key in self.slots]
        assert sorted(self.index.remove(keys)) == sorted(expected)

    def check(self, keys):
        self.index.check_integrity()
        assert self.index.find(keys).tolist() == [self.slots.get(k, ABSENT) for k in keys.tolist()]
        assert len(self.index) == len(self.slots) == len(set(self.slots.values()))


@pytest.fixture(autouse=True)
def slow_growth(monkeypatch):
    monkeypatch.setattr(key_index, "_MOVED_AT_LEAST", 1)


@pytest.mark.parametrize("seed", range(8))
def test_the_index_equals_a_dict_through_growth_and_deletion(seed):
    rng, checked = np.random.default_rng(seed), Checked(seed)
    pool = np.array([0, -1, 2**63 - 1, -(2**63), *np.arange(1, 1500) << 8 * seed % 52])
    removals_in_growth = 0
    for step in range(400):
        keys = rng.choice(pool[: 4 * step + 4], rng.choice([0, 1, 2, 3, 8, 20]))
        if rng.random() < 0.3:
            removals_in_growth += checked.index._grown is not None
            checked.remove(keys)
        else:
            checked.place(keys)
        checked.check(pool)
    assert removals_in_growth


def test_a_batch_far_larger_than_the_index_can_come_in_mid_growth():
    checked, keys = Checked(1), np.arange(20_000)
    while checked.index._grown is None:
        checked.place(keys[len(checked.slots) :][:1])
    checked.place(keys)
    checked.check(keys)


def test_room_reserved_for_many_batches_at_once_is_enough():
    checked, keys = Checked(2), np.arange(3000)
    checked.place(keys[:40])
    checked.index.reserve(len(keys))
    for some in np.array_split(keys, 1500):
        checked.place(some)
    checked.check(keys)


def test_freed_slots_are_given_out_before_new_ones():
    checked = Checked(3)
    for start in range(0, 5000, 100):
        checked.place(np.arange(start, start + 100))
        checked.remove(np.arange(start, start + 100))
    assert checked.index.slot_count == 101


def test_a_stamp_from_before_the_wrap_does_not_hide_a_key():
    checked = Checked(4)
    checked.place(np.arange(10))
    checked.index._stamp = key_index._LAST_STAMP - 1
    checked.place(np.arange(10, 20))
    checked.place(np.arange(20).repeat(2))
    assert checked.index._stamp == 1
    checked.check(np.arange(30))
