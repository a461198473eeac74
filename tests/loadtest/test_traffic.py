import tracemalloc
from itertools import islice

import numpy as np
import pytest

from embedserve.loadtest import Settings
from embedserve.loadtest.traffic import _SCATTERING_PRIME, Traffic


@pytest.mark.parametrize("distribution", ["uniform", "zipf"])
@pytest.mark.parametrize("keys", [1, 50, 8000])
def test_a_long_run_stays_exact_in_bfloat16(keys, distribution):
    traffic = Traffic(
        Settings(
            keys=keys, distribution=distribution, dtype="bfloat16", dim=3, batch=32, concurrency=2
        )
    )
    table = traffic.first_rows(np.arange(keys)).astype(np.float32)
    for worker, push_count in enumerate([3000, 777]):
        for batch, alpha in islice(traffic.pushes(worker), push_count):
            np.add.at(table, batch, alpha * traffic.values.astype(np.float32))
            table[batch] = table[batch].astype(traffic.dtype)
    parts = np.split(np.arange(keys), range(301, keys, 301))
    expected = np.concatenate([rows for _, rows in traffic.expected_rows(parts)])
    assert np.array_equal(table, expected)


@pytest.mark.parametrize("in_bags", [False, True])
def test_no_order_of_batches_can_leave_the_exact_range(in_bags):
    settings = Settings(keys=50_000, distribution="zipf", dtype="bfloat16", dim=8, batch=256)
    traffic = Traffic(settings, in_bags=in_bags)
    reach = np.zeros((50_000, 8), np.int32)
    for batch in traffic.keys:
        keys, places = np.unique(batch, return_inverse=True)
        change = np.zeros((len(keys), 8), np.int32)
        np.add.at(change, places, traffic.values.astype(np.int32))
        reach[keys] += traffic.peak * np.abs(change)
    assert 0 < reach.max() < 256


def test_a_batch_that_was_sent_is_never_taken_out_altogether():
    traffic = Traffic(Settings(keys=1, dtype="bfloat16", batch=8, concurrency=1))
    times = [int(traffic.times_added[0]) for _ in islice(traffic.pushes(0), 1200)]
    assert (min(times), max(times), times.count(1)) == (1, 255, 3)


def test_keys_follow_their_distribution():
    def shares(**options):
        keys = Traffic(Settings(keys=100_000, **options)).keys.flat
        assert keys.min() >= 0 and keys.max() < 100_000
        return np.sort(np.unique(keys, return_counts=True)[1])[::-1] / len(keys)

    assert len(shares()) > 80_000
    weights = np.arange(1, 100_001) ** -1.1
    assert shares(distribution="zipf")[:3] == pytest.approx(weights[:3] / weights.sum(), rel=0.05)


@pytest.mark.parametrize("exponent", [0, 0.8, 1, 1.1])
def test_zipf_keys_of_a_huge_table_are_drawn_without_a_weight_for_each(exponent):
    settings = Settings(keys=10**9, distribution="zipf", zipf_exponent=exponent, dim=1)
    tracemalloc.start()
    try:
        keys = Traffic(settings, most_draws=2**17).keys.flat
        assert tracemalloc.get_traced_memory()[1] < 2**25
    finally:
        tracemalloc.stop()
    ranks = keys * pow(_SCATTERING_PRIME, -1, 10**9) % 10**9

    def weight_below(rank):
        """A sum for the first ranks, and an integral for the rest."""
        head, ends = (np.arange(1.0, 101) ** -exponent).sum(), np.array([100.5, rank + 0.5])
        integral = np.log(ends) if exponent == 1 else ends ** (1 - exponent) / (1 - exponent)
        return head + integral[1] - integral[0]

    for rank in (100, 10**5, 10**8):
        expected = weight_below(rank) / weight_below(10**9)
        assert (ranks < rank).mean() == pytest.approx(expected, abs=0.005)


def test_reads_repeat_no_sooner_in_a_type_whose_pushes_must():
    def batches_read(dtype):
        settings = Settings(keys=20_000, distribution="zipf", dtype=dtype, batch=32, concurrency=1)
        return {keys.tobytes() for keys, _ in islice(Traffic(settings).reads(0), 2000)}

    assert len(batches_read("bfloat16")) == len(batches_read("float32")) == 1250
