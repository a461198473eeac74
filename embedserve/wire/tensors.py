"""Keys, values and matrices from the two forms that they travel in."""

from collections.abc import Sequence, Sized

import numpy as np

from embedserve.core.definition import TableDefinition
from embedserve.core.dtypes import Array, Keys
from embedserve.core.errors import InvalidArgument, ResourceExhausted
from embedserve.core.limits import MAX_BATCHES_A_MESSAGE
from embedserve.v1 import common_pb2, rows_pb2
from embedserve.wire.payload import dtype_from, either

_INT64, _FLOAT64 = np.dtype(np.int64), np.dtype(np.float64)


def decode_keys(
    table: TableDefinition,
    payload: memoryview,
    message: rows_pb2.Update | rows_pb2.Read | rows_pb2.ContainsRequest,
) -> Keys:
    what = f"{table}: keys"
    if message.packed_keys.dtype:
        raise InvalidArgument(f"{what} are always int64, and take no dtype")
    return either(payload, message.packed_keys, message.keys, _INT64, what)


def decode_values(
    table: TableDefinition, payload: memoryview, packed: common_pb2.Packed, plain: Sequence[float]
) -> Array:
    """Flat values, not yet checked against the table."""
    what = f"{table}: values"
    dtype = dtype_from(packed.dtype, table.numpy_dtype, what)
    values = either(payload, packed, plain, dtype, what, _FLOAT64)
    if plain and table.dtype == "int32":
        whole = (values == values.round()) & (np.abs(values) < 2**53)
        if not whole.all():
            at = int(whole.argmin())
            raise InvalidArgument(f"{what}[{at}] is {values[at]}; expected a 32-bit integer")
        return values.astype(_INT64)
    return values


def in_rows(table: TableDefinition, values: Array, row_count: int, width: int) -> Array:
    if len(values) != row_count * width:
        raise InvalidArgument(
            f"{table}: there are {len(values)} values; expected {row_count} rows of {width}"
        )
    return values.reshape(row_count, width)


def check_batch_count(batches: Sized) -> None:
    if len(batches) > MAX_BATCHES_A_MESSAGE:
        raise ResourceExhausted(
            f"a message has {len(batches)} batches; the limit is {MAX_BATCHES_A_MESSAGE}"
        )
