import numpy as np
import pytest
import torch
from torch.nn.functional import embedding_bag

from embedserve import Normal
from tests.support.checks import FLOATS, assert_same_bits, refused

pytestmark = pytest.mark.routes("embedded", "direct", "gateway")

ROWS = np.arange(30)
OFFSETS = [0, 0, 1, 9, 9, 40, 50]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("deterministic", [False, True], ids=["fast", "deterministic"])
@pytest.mark.parametrize("dtype", FLOATS)
def test_pooling_is_embedding_bag(new_table, rng, dtype, deterministic):
    table = new_table(5, dtype, initializer=Normal(seed=1), deterministic=deterministic)
    table.add(ROWS[:20], rng.normal(size=(20, 5)))
    dense = torch.tensor(table.get(ROWS).astype(np.float32))
    keys, weights = torch.tensor(rng.integers(0, 30, 50)), torch.randn(50)
    for given, offsets, mode, each, last in [
        (keys, OFFSETS, "sum", None, False),
        (keys, OFFSETS, "mean", None, True),
        (keys % 20, OFFSETS, "sum", weights, False),
        (keys.reshape(10, 5), None, "sum", weights.reshape(10, 5), False),
    ]:
        expected = embedding_bag(
            given,
            dense,
            offsets and torch.tensor(offsets),
            mode=mode,
            per_sample_weights=each,
            include_last_offset=last,
        )
        np.testing.assert_allclose(table.pool(given, offsets, mode, each, last), expected, 0, 1e-4)


def test_deterministic_pooling_adds_in_bag_order(new_table, rng):
    table = new_table(3, "float16", deterministic=True)
    table.set(ROWS, rng.normal(size=(30, 3)) * 10.0 ** rng.integers(-3, 4, (30, 1)))
    keys, weights = rng.integers(0, 30, 50), rng.normal(size=50).astype(np.float32)
    expected = np.zeros((6, 3), np.float32)
    for bag in range(6):
        for at in range(OFFSETS[bag], OFFSETS[bag + 1]):
            expected[bag] += weights[at] * table.get(keys[at]).astype(np.float32)
    assert_same_bits(table.pool(keys, OFFSETS, "sum", weights, include_last_offset=True), expected)


def test_many_tables_projections_and_empty_calls(client, new_table):
    narrow, wide = new_table(1), new_table(2, initializer=Normal(seed=1))
    narrow.set([1, 2, 3], [[1], [10], [100]])
    wide.set([1, 2], [[1, 2], [3, 4]])
    pooled = client.pool_many({narrow.name: ([1, 2, 3], [0, 1], [1, 2, 3]), wide.name: ([], [0])})
    assert [rows.tolist() for rows in pooled.values()] == [[[1], [320]], [[0, 0]]]
    wide.set_projection("sum", [[1], [1]])
    assert wide.pool([[1, 2, 9]], projection="sum", missing="zeros").tolist() == [[10]]
    assert wide.pool([], []).shape == (0, 2)


def test_more_bags_than_fit_one_reply(new_table, rng):
    table = new_table(2048)
    table.set(ROWS, np.repeat(ROWS[:, None], 2048, axis=1))
    keys = rng.integers(0, 30, (1000, 2))
    assert (table.pool(keys, mode="mean") == keys.mean(axis=1, keepdims=True)).all()


def test_bad_bags(new_table):
    table = new_table(2)
    for arguments, message in [
        (([1, 2], [1]), "must run from 0 to the 2 keys"),
        (([1, 2], []), "must run from 0"),
        (([1, 2], [0, 2, 1]), r"offsets\[1\] is 2"),
        (([1, 2], [0, 3]), r"offsets\[1\] is 3"),
        (([1, 2], [0.0]), "list of integers"),
        (([1, 2],), "2-D without"),
        (([1, 2], [0], "max"), "mode must be"),
        (([1, 2], [0], "mean", [1, 1]), "weights go with mode 'sum'"),
        (([1, 2], [0], "sum", [1]), r"weights have shape \(1,\)"),
        (([1, 2], [0, 1], "sum", None, True), "must run from 0 to the 2 keys"),
    ]:
        with refused("INVALID_ARGUMENT", message):
            table.pool(*arguments)
    with refused("INVALID_ARGUMENT", "cannot be pooled"):
        new_table(2, "int32").pool([[1]])
