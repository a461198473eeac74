"""The one place where users' arrays, tensors and lists become NumPy arrays of known types."""

import math
import operator
import sys
from functools import cache
from typing import Any

import numpy as np

from embedserve.core.definition import TableDefinition
from embedserve.core.dtypes import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    FLOATS,
    INT32,
    INT64,
    Array,
    DType,
    Keys,
    Positions,
)
from embedserve.core.errors import InvalidArgument

# The smallest magnitudes that round to infinity in each type.
_OVERFLOWS_AT = {FLOAT32: np.inf, FLOAT16: 65520.0, BFLOAT16: 2.0**128 - 2.0**119}
_UINT64 = np.dtype(np.uint64)
_largest = np.maximum.reduce  # `max` goes through Python on its way there


def as_keys(table: TableDefinition, given: Any) -> Keys:
    """Contiguous int64 keys in the shape given. Unsigned keys keep their bits."""
    array = given if type(given) is np.ndarray else _as_array(table, "keys", given)
    if array.dtype is INT64 and array.flags.c_contiguous:
        keys = array
    elif array.dtype.kind in "iu" or array.size == 0:
        keys = np.asarray(array, np.int64, order="C")
    elif isinstance(given, list | tuple | range | int) or array.dtype == object:
        keys = _exact_keys(table, given)  # NumPy makes float64 of [1, 2**63 + 1]
    else:
        raise InvalidArgument(f"{table}: keys must be integers; got {array.dtype}")
    if table.key_limit is not None and keys.size:
        unsigned = keys.view(_UINT64)
        if unsigned.item(unsigned.argmax()) >= table.key_limit:  # `max` takes longer to begin
            as_given = array if array.dtype.kind in "iu" else np.asarray(given, object)
            place = _first(table, "keys", as_given, unsigned >= np.uint64(table.key_limit))
            raise InvalidArgument(f"{place}; expected a key in [0, {table.key_limit})")
    return keys


def as_columns(table: TableDefinition, given: Any, shape: tuple[int, ...]) -> Array:
    columns = _as_shape(table, "columns", _as_array(table, "columns", given), shape)
    return _as_int32(table, "columns", columns, 0, table.dim - 1)


def as_offsets(table: TableDefinition, given: Any, key_count: int, has_last: bool) -> Positions:
    """Where each bag starts, and then where the last one ends."""
    array = _as_array(table, "offsets", given)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise InvalidArgument(
            f"{table}: offsets must be a list of integers; got {array.dtype} of shape {array.shape}"
        )
    if has_last:
        offsets = np.asarray(array, np.int64, order="C")
    else:
        offsets = np.empty(len(array) + 1, np.int64)
        offsets[:-1], offsets[-1] = array, key_count
    if not len(offsets) or offsets.item(0) != 0 or offsets.item(-1) != key_count:
        raise InvalidArgument(f"{table}: offsets must run from 0 to the {key_count} keys")
    if np.count_nonzero(falling := offsets[:-1] > offsets[1:]):
        place = _first(table, "offsets", offsets[:-1], falling)
        raise InvalidArgument(f"{place}; expected at most what follows it, and at most {key_count}")
    return offsets


def as_values(
    table: TableDefinition,
    given: Any,
    shape: tuple[int, ...] | None,
    *,
    stored: bool,
    what: str = "values",
) -> Array:
    """Contiguous, finite values: int32 for an int32 table, else any of the three float types.

    `stored` values are kept as they are, so they must be finite in the table's type too.
    """
    array = given if type(given) is np.ndarray else _as_array(table, what, given)
    if shape is not None and array.shape != shape:
        array = _as_shape(table, what, array, shape)
    # The common case takes one pass: a sum of squares is finite only if every value is.
    is_usual = array.dtype is FLOAT32 is table.numpy_dtype and array.flags.c_contiguous
    if is_usual and math.isfinite(np.vdot(array, array)):
        return array
    if table.dtype == "int32":
        return _as_int32(table, what, array, -(2**31), 2**31 - 1)
    if array.dtype in FLOATS:
        values = np.asarray(array, order="C")
    elif array.dtype.kind in "iuf":
        # By way of float32, a stored value would be rounded twice.
        with np.errstate(over="ignore"):
            values = np.asarray(array, table.numpy_dtype if stored else FLOAT32, order="C")
    else:
        raise InvalidArgument(f"{table}: {what} must be numbers; got {array.dtype}")
    _check_finite(table, what, values, array, table.numpy_dtype if stored else FLOAT32)
    return values


def _as_array(table: TableDefinition, what: str, given: Any) -> Array:
    if type(given) is np.ndarray:
        return given
    torch = sys.modules.get("torch")  # whoever passes a tensor has imported torch already
    try:
        if torch is None or not isinstance(given, torch.Tensor):
            return np.asarray(given)
        tensor = given.detach().cpu()
        if tensor.dtype == torch.bfloat16:  # NumPy and torch share it only as 16 bits
            return np.asarray(tensor.resolve_neg().view(torch.int16).numpy()).view(BFLOAT16)
        return np.asarray(tensor.numpy(force=True))
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidArgument(f"{table}: {what} must be a dense array: {error}") from None


def _as_shape(table: TableDefinition, what: str, array: Array, shape: tuple[int, ...]) -> Array:
    if array.shape == shape:
        return array
    if array.shape == (0,) and 0 in shape:  # an empty list has no width to get wrong
        return array.reshape(shape)
    raise InvalidArgument(f"{table}: {what} have shape {array.shape}; expected {shape}")


def _exact_keys(table: TableDefinition, given: Any) -> Keys:
    objects = np.asarray(given, object)
    bits = np.asarray(np.frompyfunc(_key_bits, 1, 1)(objects), object)
    if (bits < 0).any():
        raise InvalidArgument(
            f"{_first(table, 'keys', objects, bits < 0)}; expected a 64-bit integer"
        )
    return bits.astype(np.uint64).view(np.int64)


def _key_bits(key: Any) -> int:
    """The key as an unsigned integer, or -1 if it is none."""
    try:
        value = operator.index(key)
    except TypeError:
        return -1
    return value % 2**64 if -(2**63) <= value < 2**64 and not isinstance(key, bool) else -1


def _as_int32(table: TableDefinition, what: str, array: Array, low: int, high: int) -> Array:
    if array.size:
        if array.dtype.kind not in "iu":
            raise InvalidArgument(f"{table}: {what} must be integers; got {array.dtype}")
        bounds = np.iinfo(array.dtype)
        too_low = bounds.min < low and int(array.min()) < low
        if too_low or (bounds.max > high and int(array.max()) > high):
            place = _first(table, what, array, (array < low) | (array > high))
            raise InvalidArgument(f"{place}; expected an integer from {low} to {high}")
    return np.asarray(array, INT32, order="C")


def _check_finite(
    table: TableDefinition, what: str, values: Array, given: Array, kept_as: DType
) -> None:
    # Floats of one sign sort as their bits do, NaN last. So two integer maxima, one for each sign,
    # find every bad value without a temporary array, and as fast for the half types.
    if not values.size:
        return
    signed, unsigned, bound, sign = _finite_bits(values.dtype, kept_as)
    bits = values.view(unsigned)
    if _largest(values.view(signed), None) >= bound or _largest(bits, None) >= bound + sign:
        place = _first(table, what, given, bits & (sign - 1) >= bound)
        raise InvalidArgument(f"{place}; expected a number that is finite in {kept_as}")


@cache
def _finite_bits(dtype: DType, kept_as: DType) -> tuple[DType, DType, int, int]:
    signed, unsigned = np.dtype(f"i{dtype.itemsize}"), np.dtype(f"u{dtype.itemsize}")
    with np.errstate(over="ignore"):
        bound = np.array(_OVERFLOWS_AT[kept_as], FLOAT32).astype(dtype)
    return signed, unsigned, int(bound.view(unsigned)), 1 << (8 * dtype.itemsize - 1)


def _first(table: TableDefinition, what: str, array: Array, bad: Any) -> str:
    """Name the first bad element, as in "table 'items': values[3, 0] is nan"."""
    index = np.unravel_index(np.argmax(bad), array.shape)
    place = f"[{', '.join(map(str, index))}]" if index else ""
    return f"{table}: {what}{place} is {array[index]!s:.80}"
