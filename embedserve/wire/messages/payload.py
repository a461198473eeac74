"""A message's tensors, in its `payload` field, which are neither copied to be sent nor to be read.

Protobuf would copy the payload twice each way. But it is field 1, which encoders write first, so it
can be put in front of the other fields, and cut off again, without protobuf ever seeing it.

A caller's requests mostly differ in their payloads alone. So the other fields are encoded and
decoded once for each shape of request, and then remembered.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, TypeAlias, TypeVar

import numpy as np
from google.protobuf.message import DecodeError, Message

from embedserve.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT32, Array, DType
from embedserve.core.errors import InvalidArgument
from embedserve.v1 import common_pb2
from embedserve.wire.http2.frames import Buffer

M = TypeVar("M", bound=Message)
T = TypeVar("T")

# One message in pieces, which may be views of the arrays that it was made from.
Encoded: TypeAlias = list[Buffer]

WIRE_DTYPES = {
    FLOAT32: common_pb2.DATA_TYPE_FLOAT32,
    FLOAT16: common_pb2.DATA_TYPE_FLOAT16,
    BFLOAT16: common_pb2.DATA_TYPE_BFLOAT16,
    INT32: common_pb2.DATA_TYPE_INT32,
}
_DTYPES_BY_WIRE = {int(wire): dtype for dtype, wire in WIRE_DTYPES.items()}

REMEMBERED_SHAPES = 256
REMEMBERED_BATCHES = 128  # the most that a remembered message has
_REMEMBERED_BYTES = 8_192

_PAYLOAD_TAG = 0x0A
# The length is always written in five bytes, so that the tensors' alignment is known beforehand.
_PREFIX_BYTES = 6
_ALIGNMENT = 16
_PADDINGS = [bytes(count) for count in range(_ALIGNMENT)]
_NO_PAYLOAD = memoryview(b"")
# Below this, to join the pieces is quicker than to hand each of them to the socket.
_JOINED_BYTES = 65_536


class PayloadLayout:
    """Says where `pack` will put each array, given them in the same order."""

    def __init__(self) -> None:
        self._size_bytes = 0

    def place(self, size_bytes: int, packed: common_pb2.Packed, dtype: DType | None = None) -> None:
        offset = self._size_bytes + -(_PREFIX_BYTES + self._size_bytes) % _ALIGNMENT
        packed.offset, packed.length, self._size_bytes = offset, size_bytes, offset + size_bytes
        if dtype is not None:
            packed.dtype = WIRE_DTYPES[dtype]


def pack(arrays: Sequence[Array], fields: bytes) -> Encoded:
    """A message of contiguous arrays, and its other fields serialized."""
    if not arrays:
        return [fields]
    pieces: list[Any] = [b""]
    end = _PREFIX_BYTES
    for array in arrays:
        padding = -end % _ALIGNMENT
        # bfloat16 has no buffer format.
        pieces += (_PADDINGS[padding], array.view(np.uint16) if array.itemsize == 2 else array)
        end += padding + array.nbytes
    pieces[0] = _prefix(end - _PREFIX_BYTES)
    pieces.append(fields)
    if end < _JOINED_BYTES:
        return [b"".join(pieces)]
    return [view.cast("B") for piece in pieces if (view := memoryview(piece)).nbytes]


def split(data: Buffer) -> tuple[memoryview, bytes]:
    """A view of a message's payload, if that comes first, and the other fields."""
    view = memoryview(data)
    if view and view[0] == _PAYLOAD_TAG:
        start, end = _payload_span(view[:_PREFIX_BYTES].tobytes())
        if 0 < end <= len(view):  # or it is malformed, as protobuf will say
            return view[start:end], view[end:].tobytes()
    return _NO_PAYLOAD, bytes(data)


def parse(kind: type[M], data: Buffer) -> tuple[M, memoryview]:
    """A message, and its payload if its kind has one."""
    if "payload" not in kind.DESCRIPTOR.fields_by_name:
        return parse_fields(kind, bytes(data)), _NO_PAYLOAD
    payload, fields = split(data)
    message: Any = parse_fields(kind, fields)
    return message, memoryview(late) if (late := message.payload) else payload


def parse_fields(kind: type[M], fields: bytes) -> M:
    try:
        return kind.FromString(fields)
    except DecodeError:
        raise InvalidArgument(f"the message is not a {kind.__name__}") from None


def remembering(decode: Callable[[bytes], T]) -> Callable[[bytes], T]:
    """`decode`, which gives the same value again for small input that it has seen lately."""
    cached = lru_cache(REMEMBERED_SHAPES)(decode)
    return lambda fields: cached(fields) if len(fields) <= _REMEMBERED_BYTES else decode(fields)


def dtype_from(wire: int, default: DType, owner: object) -> DType:
    if wire and wire not in _DTYPES_BY_WIRE:
        raise InvalidArgument(f"{owner}: there is no data type {wire}")
    return _DTYPES_BY_WIRE.get(wire, default)


@lru_cache(REMEMBERED_SHAPES)
def _prefix(size: int) -> bytes:
    length = (size >> shift & 127 | 128 for shift in (0, 7, 14, 21))
    return bytes((_PAYLOAD_TAG, *length, size >> 28))


@lru_cache(REMEMBERED_SHAPES)
def _payload_span(prefix: bytes) -> tuple[int, int]:
    """Where the payload starts and ends, or (0, 0)."""
    size = 0
    for index, byte in enumerate(prefix[1:]):
        size |= (byte & 127) << 7 * index
        if byte < 128:
            return index + 2, index + 2 + size
    return 0, 0
