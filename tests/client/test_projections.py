import threading

import numpy as np
import pytest

from embedserve import Client, Normal
from tests.support.checks import FLOATS, assert_same_bits, refused

TOLERANCE = {"float32": 1e-5, "float16": 2e-3, "bfloat16": 2e-2}
KEYS = np.arange(40)


def assert_is_product(actual, rows, matrix, dtype):
    expected = rows.astype(np.float64) @ matrix.astype(rows.dtype).astype(np.float64)
    tolerance = TOLERANCE[dtype]
    np.testing.assert_allclose(actual.astype(np.float64), expected, tolerance, tolerance)


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_projection_follows_every_kind_of_push(new_table, dtype):
    rng = np.random.default_rng(0)
    table = new_table(7, dtype, initializer=Normal(seed=1))
    matrix = rng.normal(size=(7, 5)).astype(np.float32)
    table.set(KEYS[:20], rng.normal(size=(20, 7)))
    table.set_projection("tower", matrix)
    keys, values = [3, 25, 3, 11], rng.normal(size=(4, 7))
    for push in [
        lambda: None,
        lambda: table.add(keys, values),
        lambda: table.delete([3, 4]),
        lambda: table.set(keys, values),
        lambda: table.reduce([30, 11, 30, 2], values, "max"),
        lambda: table.add_elements(keys, [0, 6, 0, 2], values[:, 0]),
        lambda: table.set_elements([31, 1], [1, 1], [4, 4]),
        lambda: table.transform_in_place([1, 32, 1], rng.normal(size=(7, 7)) / 3),
    ]:
        push()
        assert_is_product(table.get(KEYS, projection="tower"), table.get(KEYS), matrix, dtype)


def test_an_unwritten_key_projects_to_the_bits_that_it_has_once_written(new_table):
    table = new_table(9, "float16", initializer=Normal(seed=1))
    table.set_projection("p", np.random.default_rng(0).normal(size=(9, 3)))
    unwritten = table.get(KEYS, projection="p")
    assert unwritten.any()
    assert not table.get(KEYS, projection="p", missing="zeros").any()
    table.set(KEYS, table.get(KEYS))
    assert_same_bits(table.get(KEYS, projection="p"), unwritten)


def test_projections_are_listed_replaced_and_dropped(server, new_table):
    table = new_table(2)
    table.set([1], [[1, 2]])
    first = table.set_projection("sum", [[1], [1]])
    table.set_projection("swap", [[0, 1], [1, 0]])
    with Client(server.address) as other:
        second = other.table(table.name).set_projection("sum", [[1, 0, 1], [1, 1, 0]])
        other.table(table.name).set_projection("new", [[2], [0]])
    rows, version = table.get([1], projection="sum", return_version=True)
    assert (rows.tolist(), version) == ([[3, 2, 1]], second)
    assert second > first
    assert table.get([1], projection="new").tolist() == [[2]]
    table.drop_projection("sum")
    assert [(p.name, p.dim) for p in table.projections()] == [("swap", 2), ("new", 1)]
    for call in (lambda: table.get([1], projection="sum"), lambda: table.drop_projection("sum")):
        with refused("NOT_FOUND", "has no projection 'sum'"):
            call()


def test_a_read_sees_one_matrix_on_all_shards_and_knows_which(server, new_table):
    table, scales = new_table(2), {}
    table.set(KEYS, np.ones((40, 2)))
    scales[table.set_projection("p", np.eye(2))] = 1

    def replace():
        with Client(server.address) as other:
            for scale in range(2, 12):
                scales[other.table(table.name).set_projection("p", scale * np.eye(2))] = scale

    replacing, seen = threading.Thread(target=replace), []
    replacing.start()
    while replacing.is_alive():
        seen.append(table.get(KEYS, projection="p", return_version=True))
    seen.append(table.get(KEYS, projection="p", return_version=True))
    assert all((rows == scales[version]).all() for rows, version in seen)
    assert scales[seen[-1][1]] == 11


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_transform_multiplies_each_distinct_key_once(new_table, dtype):
    table = new_table(6, dtype, initializer=Normal(seed=1))
    matrix = np.random.default_rng(0).normal(size=(6, 6)).astype(np.float32)
    table.add(KEYS[:10], np.ones((10, 6)))
    before = table.get(KEYS)
    table.transform_in_place(np.tile(KEYS[5:15], 3), matrix)
    after = table.get(KEYS)
    assert_is_product(after[5:15], before[5:15], matrix, dtype)
    assert_same_bits(np.delete(after, KEYS[5:15], 0), np.delete(before, KEYS[5:15], 0))
    assert table.count() == 15


def test_a_transform_of_more_rows_than_one_part_or_block_takes(new_table):
    table, keys = new_table(512), np.arange(9000)
    table.set_elements(keys, np.zeros_like(keys), keys)
    table.transform_in_place(np.tile(keys, 2), np.roll(np.eye(512), 1, axis=1))
    assert (table.get(keys)[:, 1] == keys).all()
