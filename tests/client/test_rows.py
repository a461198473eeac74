import numpy as np
import pytest
import torch

from embedserve import MissingKey, Normal, Uniform
from tests.support.checks import DTYPES, assert_same_bits, refused
from tests.support.model import ModelTable

pytestmark = pytest.mark.routes("embedded", "direct", "gateway")

both_modes = pytest.mark.parametrize("deterministic", [False, True], ids=["fast", "deterministic"])


def test_rows_take_the_route_asked_for(client, new_table, route):
    new_table().get([1])
    assert client.is_direct == (route != "gateway")


@both_modes
@pytest.mark.parametrize("dtype", DTYPES)
def test_no_update_to_a_repeated_row_is_dropped(new_table, dtype, deterministic):
    table = new_table(3, dtype, deterministic=deterministic)
    table.add([5] * 4096, [[1, 1, 1]] * 4096)
    assert table.get(5).astype(float).tolist() == [4096] * 3


@both_modes
def test_bfloat16_sums_are_rounded_once(new_table, deterministic):
    table = new_table(1, "bfloat16", deterministic=deterministic)
    table.add([0] * 10_000, torch.full((10_000, 1), 0.5, dtype=torch.bfloat16))
    assert float(table.get([0])[0, 0]) == 4992


@both_modes
def test_of_equal_keys_the_last_wins(new_table, deterministic):
    table = new_table(1, deterministic=deterministic)
    table.set([7, 7, 7], [[1], [2], [3]])
    assert table.get([7]).tolist() == [[3]]


@pytest.mark.parametrize("count", [2, 4091])
def test_row_counts_need_not_divide_by_shards(new_table, count):
    table, rows = new_table(2), np.arange(2 * count, dtype=np.float32).reshape(count, 2)
    table.set(np.arange(count), rows)
    assert_same_bits(table.get(np.arange(count)), rows)
    assert table.count() == count


def test_any_64_bits_are_a_key_in_either_spelling(new_table):
    table = new_table(1)
    table.set([0, 1, 2**63 + 1, 2**63 + 2, -1, -(2**63)], [[1], [2], [3], [4], [5], [6]])
    assert table.count() == 6
    signed = np.array([0, 1, 1 - 2**63, 2 - 2**63, -1, -(2**63)])
    assert table.get(signed).ravel().tolist() == [1, 2, 3, 4, 5, 6]
    assert table.get(signed.view(np.uint64)).ravel().tolist() == [1, 2, 3, 4, 5, 6]


def test_inputs_of_any_shape_and_kind(new_table):
    table = new_table(3)
    keys = torch.arange(12, dtype=torch.int32).reshape(3, 4).T
    values = torch.randn(3, 4, 3, requires_grad=True).transpose(0, 1).bfloat16()
    table.set(keys, values)
    expected = values.detach().float().numpy()
    assert_same_bits(table.get(keys.numpy()), expected)
    assert_same_bits(table.get(keys.tolist()), expected)
    assert table.get(keys).flags.writeable
    assert table.contains([[0, 99]]).tolist() == [[True, False]]


@pytest.mark.parametrize("initializer", [Normal(std=0.1), Uniform(-1, 1, seed=3)])
def test_absent_rows_read_as_asked_and_are_not_created(new_table, initializer):
    table = new_table(5, "float16", initializer=initializer)
    model = ModelTable(5, "float16", initializer, table.name)
    for each in (table, model):
        each.add([1, 2], np.ones((2, 5)))
        each.delete([2, 3])
    keys = [1, 2, 3, 4]
    assert_same_bits(table.get(keys), model.get(keys))
    rows, found = table.get(keys, missing="zeros", return_found=True)
    assert_same_bits(rows, model.get(keys, "zeros"))
    assert found.tolist() == [True, False, False, False]
    with refused("NOT_FOUND", r"keys\[2\] is 4, which has no row") as caught:
        table.get([1, 1, 4, 2], missing="error")
    assert isinstance(caught.value, MissingKey)
    assert (table.count(), table.digest()) == (1, model.digest())


def test_empty_batches_change_nothing(new_table):
    table = new_table(3)
    table.add([], [])
    table.set(np.empty(0, np.int64), np.empty((0, 3)))
    table.delete([])
    table.add_elements([], [], [])
    assert table.get([]).shape == (0, 3)
    assert table.get(np.empty((2, 0), int)).shape == (2, 0, 3)
    assert table.contains([]).shape == (0,)
    assert (table.count(), table.digest()) == (0, "0" * 32)


def test_many_tables_in_one_call(client, new_table):
    tables = [new_table(dim, dtype) for dim, dtype in zip((1, 3, 8, 2), DTYPES, strict=True)]
    keys = np.arange(20).reshape(4, 5)
    batches = {t.name: (keys, np.full((4, 5, t.dim), t.dim)) for t in tables}
    client.push_many(batches, "set")
    client.push_many(batches, alpha=2)
    rows = client.get_many({table.name: keys for table in tables})
    for table in tables:
        assert rows[table.name].dtype.name == table.dtype
        np.testing.assert_array_equal(rows[table.name].astype(int), 3 * batches[table.name][1])


def test_a_split_batch_rounds_as_a_whole_one(new_table):
    """Over two parts of a push, and several replies of a lookup."""
    rng = np.random.default_rng(0)
    table, model = new_table(4096, "bfloat16", deterministic=True), ModelTable(4096, "bfloat16")
    keys, values = rng.integers(0, 40, 600), rng.normal(size=(600, 4096)).astype(np.float32)
    for each in (table, model):
        each.add(keys, values, 0.3)
        each.reduce(keys, values, "mean")
    assert_same_bits(table.get(keys), model.get(keys))


def test_the_widest_row_with_more_updates_than_fit_a_part(new_table):
    table = new_table(16_384)
    table.add([9] * 80, np.ones((80, 16_384), np.float32))
    assert (table.get(9) == 80).all()
