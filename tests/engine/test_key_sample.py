import random

import numpy as np
import pytest

from embedserve.engine import key_sample
from embedserve.engine import meter as meter_module
from embedserve.engine.key_sample import KeySample
from embedserve.engine.meter import Meter


@pytest.fixture(autouse=True)
def seeded(monkeypatch):
    monkeypatch.setattr(key_sample, "_random", random.Random(0))
    monkeypatch.setattr(key_sample, "_generator", np.random.default_rng(0))


def holding(key_count):
    sample = KeySample()
    sample.most_bytes = 8 * key_count
    return sample


def show(sample, *batches):
    for keys in batches:
        sample.seen += len(keys)
        if sample.seen > sample.due:
            sample.take(keys)


def shares(sample):
    sampled = sample.copy()
    keys, amounts = sampled.hottest(10)
    return dict(zip(keys.tolist(), amounts / sampled.total, strict=True))


def test_light_traffic_is_counted_exactly():
    sample = KeySample()
    show(sample, np.array([5, -1, 5]), np.array([5, 0, 7, 0])[::2])
    assert shares(sample) == pytest.approx({5: 0.6, -1: 0.2, 7: 0.2})


@pytest.mark.parametrize(
    "sizes", [(1, 1, 1), (1, 7, 24), (16, 16, 32), (3, 100, 5000), (500, 1500, 10_000)]
)
def test_a_key_counts_the_same_in_a_batch_of_any_size(sizes):
    """Each size of batch has its own key, and they come in a fixed rhythm.

    One run can hit or miss all of a rare batch, so the test is of the mean of many samples.
    """
    batches, found = [np.full(size, key) for key, size in enumerate(sizes)], []
    for _ in range(min(sum(sizes) // 3, 100)):
        sample = holding(2**15)
        show(sample, *batches * max(200_000 // sum(sizes), 500))
        keys = sample.copy().keys
        assert 2**13 < len(keys) <= 2**15 + 1024
        found.append(np.bincount(keys, minlength=3) / len(keys))
    assert np.mean(found, axis=0) == pytest.approx(np.divide(sizes, sum(sizes)), rel=0.15)


@pytest.mark.parametrize("count", [16, 1024])
def test_a_keys_place_in_its_batch_does_not_matter(count):
    sample = KeySample()
    show(sample, *[np.arange(4).repeat(count)] * (80_000 // count))
    assert shares(sample) == pytest.approx(dict.fromkeys(range(4), 0.25), rel=0.15)


def test_any_mix_of_batches_and_fading_keeps_the_bound():
    sample, choose = holding(5000), random.Random(1)
    for _ in range(30_000):
        show(sample, np.zeros(choose.choice([0, 1, 256, 511, 512, 513, 1024, 9000]), np.int64))
        if choose.random() < 0.05:
            sample.fade()
        assert len(sample.copy().keys) < 5000 + 3000


def test_one_huge_batch_does_not_pass_the_bound():
    sample = holding(10_000)
    show(sample, np.arange(10**6))
    assert 4000 <= len(sample.copy().keys) <= 11_000


@pytest.mark.parametrize("count", [4000, 400_000])
def test_earlier_traffic_fades_by_half_and_then_goes(count):
    sample = KeySample()
    show(sample, np.full(count, 1))
    sample.fade()
    show(sample, np.full(count, 2))
    assert shares(sample) == pytest.approx({1: 1 / 3, 2: 2 / 3}, rel=0.1)
    assert sample.copy().total == 1.5 * count
    for _ in range(50):
        sample.fade()
    assert (len(sample.copy().keys), sample.copy().total) == (0, 0)


def test_a_meter_fades_its_samples_on_time_and_shares_its_room_between_tables(monkeypatch):
    monkeypatch.setattr(meter_module, "_second", lambda: 27)
    meter = Meter()
    samples = [meter.rows[table_id].read_keys for table_id in range(1024)]
    for sample in samples[:32]:
        show(sample, np.arange(1))
    monkeypatch.setattr(meter_module, "_second", lambda: 29)
    meter.count_histograms()
    show(samples[0], np.arange(99_999))
    show(samples[1], *np.arange(9_999).reshape(-1, 1))
    assert len(meter.sampled_keys(0, pushed=False).keys) * 8 * 2 * 1024 <= 80 * 2**20
    assert len(meter.sampled_keys(1, pushed=False).keys) < 1.3 * 2**15 / 32
    assert meter.sampled_keys(0, pushed=False).total == 100_000
    monkeypatch.setattr(meter_module, "_second", lambda: 30)
    assert meter.sampled_keys(0, pushed=False).total == 50_000
