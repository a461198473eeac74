"""Keys, values, bags and matrices from the two forms that they travel in."""

from collections.abc import Sequence, Sized

import numpy as np

from embedserve.core.bags import Bags
from embedserve.core.definition import TableDefinition
from embedserve.core.dtypes import FLOAT32, Array, Keys
from embedserve.core.errors import InvalidArgument, ResourceExhausted
from embedserve.core.limits import MAX_BATCHES_PER_MESSAGE
from embedserve.v1 import common_pb2, rows_pb2
from embedserve.wire.messages.payload import Packer, dtype_from, either

_INT64, _FLOAT64 = np.dtype(np.int64), np.dtype(np.float64)


def decode_keys(
    table: TableDefinition,
    payload: memoryview,
    message: rows_pb2.Update | rows_pb2.Read | rows_pb2.ContainsRequest,
) -> Keys:
    packed = message.packed_keys
    if packed.dtype:
        raise InvalidArgument(f"{table}: keys are always int64, and take no dtype")
    return either(payload, packed, message.keys, _INT64, table, "keys")


def decode_values(
    table: TableDefinition, payload: memoryview, packed: common_pb2.Packed, plain: Sequence[float]
) -> Array:
    """Flat values, not yet checked against the table."""
    dtype = dtype_from(packed.dtype, table.numpy_dtype, table)
    values = either(payload, packed, plain, dtype, table, "values", _FLOAT64)
    if plain and table.dtype == "int32":
        whole = (values == values.round()) & (np.abs(values) < 2**53)
        if not whole.all():
            at = int(whole.argmin())
            raise InvalidArgument(
                f"{table}: values[{at}] is {values[at]}; expected a 32-bit integer"
            )
        return values.astype(_INT64)
    return values


def encode_bags(bags: Bags, message: rows_pb2.Bags, packer: Packer) -> None:
    packer.add(bags.offsets, message.packed_offsets)
    if bags.weights is not None:
        packer.add(bags.weights, message.packed_weights)


def decode_bags(
    table: TableDefinition, payload: memoryview, message: rows_pb2.Bags
) -> tuple[Array, Array | None]:
    """Offsets and weights, not yet checked."""
    offsets = either(payload, message.packed_offsets, message.offsets, _INT64, table, "offsets")
    packed, plain = message.packed_weights, message.weights
    if not (plain or packed.length):
        return offsets, None
    return offsets, either(payload, packed, plain, FLOAT32, table, "weights", _FLOAT64)


def in_rows(table: TableDefinition, values: Array, row_count: int, width: int) -> Array:
    if len(values) != row_count * width:
        raise InvalidArgument(
            f"{table}: there are {len(values)} values; expected {row_count} rows of {width}"
        )
    return values.reshape(row_count, width)


def check_batch_count(batches: Sized) -> None:
    if len(batches) > MAX_BATCHES_PER_MESSAGE:
        raise ResourceExhausted(
            f"a message has {len(batches)} batches; the limit is {MAX_BATCHES_PER_MESSAGE}"
        )
