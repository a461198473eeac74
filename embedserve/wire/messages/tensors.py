"""Keys, values and bags, from the two forms that they travel in: packed, or repeated numbers."""

from collections.abc import Sequence, Sized
from typing import NamedTuple

import numpy as np

from embedserve.core.definition import TableDefinition
from embedserve.core.dtypes import FLOAT32, INT32, INT64, Array, DType, Keys
from embedserve.core.errors import InvalidArgument, ResourceExhausted
from embedserve.core.limits import KIB, MAX_BATCHES_PER_MESSAGE
from embedserve.v1 import common_pb2, rows_pb2
from embedserve.wire.messages.payload import WIRE_DTYPES, PayloadLayout, dtype_from

_FLOAT64 = np.dtype(np.float64)
_BATCH_BYTES = 4 * KIB


class TensorField(NamedTuple):
    """A `Packed` field, and its `plain` twin if that is given."""

    offset: int
    length: int
    dtype: int
    plain: Sequence[float] | None

    @property
    def plain_count(self) -> int:
        return len(self.plain or ())


NO_TENSOR = TensorField(0, 0, 0, None)


class BagsFields(NamedTuple):
    offsets: TensorField
    weights: TensorField | None


def tensor_field(packed: common_pb2.Packed, plain: Sequence[float] = ()) -> TensorField:
    return TensorField(packed.offset, packed.length, packed.dtype, plain or None)


def packed_bytes(batch_count: int, spans: list[int]) -> int:
    """`tensor_bytes`, for batches whose fields are all packed, at these offsets and lengths."""
    return batch_count * _BATCH_BYTES + sum(spans[1::2])


def tensor_bytes(bags: BagsFields | None, *fields: TensorField | None) -> int:
    """What a batch's fields come to once decoded, with what its own calls cost as bytes moved."""
    given = [field for field in (*fields, *(bags or ())) if field]
    return _BATCH_BYTES + sum(field.length + 8 * field.plain_count for field in given)


def bags_fields(message: rows_pb2.Bags) -> BagsFields:
    weights = tensor_field(message.packed_weights, message.weights)
    offsets = tensor_field(message.packed_offsets, message.offsets)
    return BagsFields(offsets, weights if weights.plain or weights.length else None)


def place_bags(sizes: tuple[int, ...], message: rows_pb2.Bags, layout: PayloadLayout) -> None:
    """`sizes` are those of `Bags.arrays`, in bytes."""
    layout.place(sizes[0], message.packed_offsets)
    if len(sizes) > 1:
        layout.place(sizes[1], message.packed_weights)


def unpack(
    payload: memoryview,
    field: TensorField,
    dtype: DType,
    owner: object,
    what: str,
    plain_dtype: DType | None = None,
) -> Array:
    """The flat tensor, as a view if it is packed. An error names its `owner` and `what` it is."""
    offset, length, wire_dtype, plain = field
    if wire_dtype and wire_dtype != WIRE_DTYPES.get(dtype):
        raise InvalidArgument(f"{owner}: packed {what} are always {dtype}, and need no dtype")
    if plain:
        if length:
            raise InvalidArgument(f"{owner}: {what} are given both packed and plain")
        return np.array(plain, plain_dtype or dtype)
    if offset + length > len(payload):
        raise InvalidArgument(
            f"{owner}: {what} end at byte {offset + length} of a payload of {len(payload)} bytes"
        )
    if length % dtype.itemsize:
        raise InvalidArgument(
            f"{owner}: {what} are {length} bytes; expected a whole number of {dtype}"
        )
    array = np.frombuffer(payload, dtype, length // dtype.itemsize, offset)
    return array if array.flags.aligned else array.copy()


def decode_keys(table: TableDefinition, payload: memoryview, field: TensorField) -> Keys:
    return unpack(payload, field, INT64, table, "keys")


def decode_values(table: TableDefinition, payload: memoryview, field: TensorField) -> Array:
    """Flat values, not yet checked against the table."""
    dtype = dtype_from(field.dtype, table.numpy_dtype, table)
    values = unpack(payload, field, dtype, table, "values", _FLOAT64)
    if field.plain and table.dtype == "int32":
        with np.errstate(invalid="ignore"):
            integers = values.astype(INT32)
        if not (whole := integers == values).all():
            at = int(whole.argmin())
            raise InvalidArgument(
                f"{table}: values[{at}] is {values[at]}; expected a 32-bit integer"
            )
        return integers
    return values


def decode_bags(
    table: TableDefinition, payload: memoryview, fields: BagsFields
) -> tuple[Array, Array | None]:
    """Offsets and weights, not yet checked."""
    offsets = unpack(payload, fields.offsets, INT64, table, "offsets")
    if fields.weights is None:
        return offsets, None
    return offsets, unpack(payload, fields.weights, FLOAT32, table, "weights", _FLOAT64)


def in_rows(table: TableDefinition, values: Array, row_count: int, width: int) -> Array:
    if len(values) != row_count * width:
        raise InvalidArgument(
            f"{table}: there are {len(values)} values; expected {row_count} rows of {width}"
        )
    return values.reshape(row_count, width)


def check_batch_count(batches: Sized) -> None:
    if len(batches) > MAX_BATCHES_PER_MESSAGE:
        raise ResourceExhausted(
            f"a message has {len(batches)} batches; the limit is {MAX_BATCHES_PER_MESSAGE}",
            limit="batches",
        )
