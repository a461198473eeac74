"""Whatever users pass becomes exact arrays, or an error that says where and what was expected."""

import re

import numpy as np
import pytest
import torch

from embedserve.core.definition import define_table
from embedserve.core.dtypes import BFLOAT16, FLOAT16, FLOATS
from embedserve.core.errors import InvalidArgument
from embedserve.core.inputs import as_keys, as_values
from embedserve.core.updates import Operation, as_matrix, checked_update

ITEMS = define_table("items", 2)
HALVES = define_table("halves", 2, "float16")
COUNTS = define_table("counts", 2, "int32")
LIMITED = define_table("limited", 2, key_limit=100)


def refused(message):
    return pytest.raises(InvalidArgument, match=re.escape(message))


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ([1, 2**63 + 1], [1, -(2**63) + 1]),  # NumPy alone would make float64 of these
        ([[-1], [2**64 - 1]], [[-1], [-1]]),
        ((np.uint64(2**63 + 1), np.int64(-5)), [-(2**63) + 1, -5]),
        (2**64 - 2, -2),
        ([2**53 + 1], [2**53 + 1]),
        (np.array([2**64 - 1], np.uint64), [-1]),
        (np.array([255], np.uint8), [255]),
        (np.array([1, 2], ">i8"), [1, 2]),
        (np.array([3, 2**63], object), [3, -(2**63)]),
        (np.arange(6).reshape(2, 3).T, [[0, 3], [1, 4], [2, 5]]),
        (torch.arange(6, dtype=torch.int32)[::2], [0, 2, 4]),
        (range(3), [0, 1, 2]),
        (range(2**63 - 1, 2**63 + 1), [2**63 - 1, -(2**63)]),
        ([], []),
    ],
)
def test_keys_keep_their_bits_and_shape(given, expected):
    keys = as_keys(ITEMS, given)
    assert (keys.tolist(), keys.dtype, keys.flags.c_contiguous) == (expected, np.int64, True)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([1, 2**64], "keys[1] is 18446744073709551616; expected a 64-bit integer"),
        ([-(2**63) - 1], "keys[0] is -9223372036854775809"),
        ([1, 2.0], "keys[1] is 2.0"),
        ([[1, 2], [3, None]], "keys[1, 1] is None"),
        (["7"], "keys[0] is 7"),
        ([True], "keys[0] is True"),
        (np.array([1.0]), "keys must be integers; got float64"),
        (torch.tensor([True]), "keys must be integers; got bool"),
        ([[1], [2, 3]], "keys must be a dense array"),
        ({1, 2}, "keys is {1, 2}"),
    ],
)
def test_what_is_not_a_key_is_refused(given, message):
    with refused(f"table 'items': {message}"):
        as_keys(ITEMS, given)


@pytest.mark.parametrize("key", [100, -1, 2**63 - 1, 2**63 + 1])
def test_a_key_outside_the_limit_is_refused_as_it_was_spelled(key):
    assert as_keys(LIMITED, [0, 99]).tolist() == [0, 99]
    with refused(f"keys[1] is {key}; expected a key in [0, 100)"):
        as_keys(LIMITED, [1, key])


def test_a_torch_bfloat16_tensor_keeps_its_bits():
    tensor = torch.tensor([[1.5, -0.0], [3e38, 1e-40]], dtype=torch.bfloat16, requires_grad=True).T
    values = as_values(ITEMS, tensor, (2, 2), stored=False)
    assert (values.dtype, values.flags.c_contiguous) == (BFLOAT16, True)
    assert values.view(np.int16).tolist() == tensor.view(torch.int16).tolist()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("bad", [np.nan, -np.nan, np.inf, -np.inf])
def test_a_value_that_is_not_finite_is_refused_by_position(dtype, bad):
    with refused(f"values[1, 0] is {bad}; expected a number that is finite"):
        as_values(ITEMS, np.array([[1, -1], [bad, 0]], dtype), (2, 2), stored=False)


@pytest.mark.parametrize("kept_as", FLOATS)
@pytest.mark.parametrize("sent_as", FLOATS)
def test_a_stored_value_is_refused_just_if_it_would_round_to_infinity(kept_as, sent_as):
    table = define_table("t", 1, kept_as.name)
    edges = np.array([65504, 65520, 2.0**128 - 2.0**119, np.inf], np.float32)
    with np.errstate(all="ignore"):
        bits = edges.astype(sent_as).view(f"u{sent_as.itemsize}")
        near = np.concatenate([bits - 1, bits, bits + 1]).view(sent_as)
        values = np.concatenate([near, -near])
        fits = np.isfinite(values.astype(np.float32).astype(kept_as))
    as_values(table, values[fits], None, stored=True)
    for value in values[~fits]:
        with refused(f"finite in {kept_as}"):
            as_values(table, np.array([value]), None, stored=True)


def test_floats_travel_in_their_own_type_and_other_numbers_as_float32():
    assert as_values(ITEMS, np.ones(2, FLOAT16), (2,), stored=True).dtype == FLOAT16
    assert as_values(HALVES, [1e9, 2], (2,), stored=False).dtype == np.float32


@pytest.mark.parametrize(
    ("table", "operation", "arguments", "message"),
    [
        (ITEMS, "add", {"values": [[1, 2, 3]]}, "values have shape (1, 3); expected (1, 2)"),
        (ITEMS, "add", {"values": [1, 2]}, "values have shape (2,); expected (1, 2)"),
        (ITEMS, "add", {"values": [[1, 1e39]]}, "values[0, 1] is 1e+39"),
        (ITEMS, "add", {"values": [["a", "b"]]}, "values must be numbers"),
        (ITEMS, "add", {"values": [[1j, 2]]}, "values must be numbers"),
        (ITEMS, "add", {"values": torch.ones(1, 2).to_sparse()}, "values must be a dense array"),
        (ITEMS, "add", {"values": [[1, 2]], "alpha": np.nan}, "alpha must be a number"),
        (ITEMS, "add", {"values": [[1, 2]], "columns": [0]}, "add takes no columns"),
        (ITEMS, "set", {"values": [[1, 2]], "alpha": 2}, "set takes no alpha"),
        (ITEMS, "delete", {"values": [[1, 2]]}, "delete takes no values"),
        (ITEMS, "add_elements", {"values": [1], "columns": [2]}, "columns[0] is 2; expected"),
        (ITEMS, "set_elements", {"values": [1], "columns": [-1]}, "columns[0] is -1"),
        (ITEMS, "transform", {"values": np.ones((2, 3))}, "the matrix has shape (2, 3)"),
        (HALVES, "set", {"values": [[1, 65520]]}, "values[0, 1] is 65520"),
        (COUNTS, "add", {"values": [[1, 2**31]]}, "values[0, 1] is 2147483648"),
        (COUNTS, "add", {"values": [[1, 0.5]]}, "values must be integers"),
        (COUNTS, "add", {"values": [[1, 2]], "alpha": 0.5}, "alpha must be an integer"),
        (COUNTS, "mean", {"values": [[1, 2]]}, "an int32 table has no mean"),
    ],
)
def test_a_bad_update_is_refused_with_its_table_and_cause(table, operation, arguments, message):
    with refused(f"{table}: {message}"):
        checked_update(table, Operation(operation), [1], **arguments)


@pytest.mark.parametrize("shape", [(), (0,), (3,), (2, 0), (2, 3)])
def test_keys_of_any_shape_become_one_batch(shape):
    update = checked_update(ITEMS, Operation.ADD, np.ones(shape, int), np.ones((*shape, 2)))
    assert (update.keys.shape, update.values.shape) == ((np.prod(shape),), (np.prod(shape), 2))


def test_a_matrix_is_rounded_to_the_tables_type():
    assert as_matrix(HALVES, [[2049.0], [1.0]]).tolist() == [[2048], [1]]
    with refused("cannot be multiplied"):
        as_matrix(COUNTS, [[1], [1]])
