"""A message's tensors, in its `payload` field, written with one copy and read with none.

Protobuf would copy the payload twice each way. But it is field 1, which encoders write first, so it
can be put in front of the rest, and cut off again, without protobuf ever seeing it.
"""

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
from google.protobuf.message import DecodeError, Message

from embedserve.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT32, Array, DType
from embedserve.core.errors import InvalidArgument
from embedserve.v1 import common_pb2

M = TypeVar("M", bound=Message)

WIRE_DTYPES = {
    FLOAT32: common_pb2.DATA_TYPE_FLOAT32,
    FLOAT16: common_pb2.DATA_TYPE_FLOAT16,
    BFLOAT16: common_pb2.DATA_TYPE_BFLOAT16,
    INT32: common_pb2.DATA_TYPE_INT32,
}
_DTYPES_BY_WIRE = {int(wire): dtype for dtype, wire in WIRE_DTYPES.items()}

_PAYLOAD_TAG = 0x0A
# The length is always written in five bytes, so that the tensors' alignment is known beforehand.
_PREFIX_BYTES = 6
_ALIGNMENT = 16
_NO_PAYLOAD = memoryview(b"")


class Packer:
    """Collects the tensors of one message."""

    def __init__(self) -> None:
        self._buffers: list[Any] = []
        self._size = 0

    def add(self, array: Array, packed: common_pb2.Packed, *, typed: bool = False) -> None:
        """Append a contiguous array, and say in `packed` where it is."""
        padding = -(_PREFIX_BYTES + self._size) % _ALIGNMENT
        packed.offset, packed.length = self._size + padding, array.nbytes
        if typed:
            packed.dtype = WIRE_DTYPES[array.dtype]
        self._buffers += (bytes(padding), array.view(np.uint16) if array.itemsize == 2 else array)
        self._size += padding + array.nbytes

    def serialize(self, message: Message) -> bytes:
        if not self._buffers:
            return message.SerializeToString()
        n = self._size
        length = (n & 127 | 128, n >> 7 & 127 | 128, n >> 14 & 127 | 128, n >> 21 & 127 | 128)
        prefix = bytes((_PAYLOAD_TAG, *length, n >> 28))
        return b"".join([prefix, *self._buffers, message.SerializeToString()])


def parse(kind: type[M], data: bytes) -> tuple[M, memoryview]:
    """A message, and its payload if its kind has one."""
    message = kind()
    has_payload = hasattr(message, "payload")
    payload, rest = _NO_PAYLOAD, memoryview(data)
    if has_payload and data and data[0] == _PAYLOAD_TAG:
        payload, rest = _cut_payload(rest)
    try:
        message.ParseFromString(rest)  # type: ignore[arg-type]
    except DecodeError:
        raise InvalidArgument(f"the message is not a {kind.__name__}") from None
    if has_payload and (late := message.payload):  # type: ignore[attr-defined]
        payload = memoryview(late)
    return message, payload


def unpack(
    payload: memoryview, packed: common_pb2.Packed, dtype: DType, owner: object, what: str
) -> Array:
    """A flat, read-only view of a packed tensor. An error names its `owner` and `what` it is."""
    offset, length = packed.offset, packed.length
    if offset + length > len(payload):
        raise InvalidArgument(
            f"{owner}: {what} end at byte {offset + length} of a payload of {len(payload)} bytes"
        )
    count, rest = divmod(length, dtype.itemsize)
    if rest:
        raise InvalidArgument(
            f"{owner}: {what} are {length} bytes; expected a whole number of {dtype}"
        )
    array = np.frombuffer(payload, dtype, count, offset)
    return array if array.flags.aligned else array.copy()


def either(
    payload: memoryview,
    packed: common_pb2.Packed,
    plain: Sequence[float],
    dtype: DType,
    owner: object,
    what: str,
    plain_dtype: DType | None = None,
) -> Array:
    """The flat tensor that is given in a packed field or in its plain twin."""
    if not plain:
        return unpack(payload, packed, dtype, owner, what)
    if packed.length:
        raise InvalidArgument(f"{owner}: {what} are given both packed and plain")
    return np.array(plain, plain_dtype or dtype)


def dtype_from(wire: int, default: DType, owner: object) -> DType:
    if wire and wire not in _DTYPES_BY_WIRE:
        raise InvalidArgument(f"{owner}: there is no data type {wire}")
    return _DTYPES_BY_WIRE.get(wire, default)


def _cut_payload(data: memoryview) -> tuple[memoryview, memoryview]:
    length = 0
    for index, byte in enumerate(data[1:_PREFIX_BYTES]):
        length |= (byte & 127) << 7 * index
        start = index + 2
        if byte < 128:
            if start + length <= len(data):
                return data[start : start + length], data[start + length :]
            break
    return _NO_PAYLOAD, data  # malformed, as protobuf will say
