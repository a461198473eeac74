from statistics import NormalDist

import numpy as np
import pytest

from embedserve.core.initializers import Normal, Uniform
from embedserve.engine.table.initial import initial_rows
from tests.support.model import initial_row, uniform_draw

KEYS = np.array([0, 1, -1, 2**63 - 1, -(2**63), *range(2, 60)])


@pytest.mark.parametrize(
    "initializer",
    [Normal(seed=0), Normal(mean=-3, std=0.1, seed=2**64 - 1), Uniform(-0.05, 0.3, seed=7)],
)
def test_rows_have_the_bits_of_the_documented_generator(initializer):
    expected = np.array([initial_row(initializer, int(key), 131) for key in KEYS])
    assert initial_rows(initializer, KEYS, 131).tobytes() == expected.tobytes()


def test_normal_values_are_the_quantiles_of_their_draws():
    draws = [[uniform_draw(9, int(key), column) for column in range(200)] for key in KEYS]
    expected = np.vectorize(NormalDist().inv_cdf)(draws)
    assert expected.min() < -3 and expected.max() > 3, "both tails are reached"
    np.testing.assert_allclose(initial_rows(Normal(seed=9), KEYS, 200), expected, rtol=2e-7)


def test_neighbouring_keys_columns_and_seeds_are_unrelated():
    keys = np.arange(20_000)
    rows, reseeded = (initial_rows(Normal(seed=seed), keys, 4) for seed in (0, 1))
    series = np.hstack([rows, np.roll(rows, 1, axis=0), reseeded])
    assert np.abs(series.mean(axis=0)).max() < 0.03
    assert np.abs(np.cov(series.T) - np.eye(12)).max() < 0.04


def test_a_value_does_not_depend_on_the_batch_or_the_dim():
    initializer = Normal(seed=3)
    whole = initial_rows(initializer, KEYS, 40)
    assert (initial_rows(initializer, KEYS[7:8], 3) == whole[7:8, :3]).all()
