"""A message's tensors, in its `payload` field, which are neither copied to be sent nor to be read.

Protobuf would copy the payload twice each way. But it is field 1, which encoders write first, so it
can be put in front of the other fields, and cut off again, without protobuf ever seeing it.

A caller's requests mostly differ in their payloads alone. So the other fields are encoded and
decoded once for each shape of request, and then remembered.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np
from google.protobuf.message import DecodeError, Message

from embedserve.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT32, Array, DType
from embedserve.core.errors import InvalidArgument
from embedserve.v1 import common_pb2
from embedserve.wire.http2.frames import Buffer

M = TypeVar("M", bound=Message)


class _Fields(Protocol):
    @property
    def payload(self) -> bytes:
        """Empty, unless it did not come first."""


F = TypeVar("F", bound=_Fields)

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
# The most, apart from a payload, that protobuf is given at once.
BULKY_BYTES = 65_536

_PAYLOAD_TAG = 0x0A
# The length is always written in five bytes, so that the tensors' alignment is known beforehand.
_PREFIX_BYTES = 6
_ALIGNMENT = 16
_PADDINGS = [bytes(count) for count in range(_ALIGNMENT)]
_NO_PAYLOAD = memoryview(b"")
# Below this, in all or for each array, to join them is quicker than to hand each to the socket.
_JOINED_BYTES, _JOINED_BYTES_PER_ARRAY = 65_536, 8_192


class PayloadLayout:
    """Where a message's arrays go. Once all are placed, it can `pack` any of the same shapes."""

    __slots__ = ("_has_halves", "_pieces", "_size_bytes")

    def __init__(self) -> None:
        self._size_bytes, self._has_halves = 0, False
        self._pieces: list[Any] = []  # padding and a place for an array, in turn; then the fields

    def place(self, size_bytes: int, packed: common_pb2.Packed, dtype: DType | None = None) -> None:
        """Make room for the next array, and say in `packed` where that is."""
        padding = -(_PREFIX_BYTES + self._size_bytes) % _ALIGNMENT
        packed.offset, packed.length = self._size_bytes + padding, size_bytes
        self._size_bytes += padding + size_bytes
        self._pieces += (_PADDINGS[padding], None)
        if dtype is not None:
            packed.dtype = WIRE_DTYPES[dtype]
            self._has_halves |= dtype.itemsize == 2

    def finish(self, message: Message) -> "PayloadLayout":
        """Take the message's other fields as they are now."""
        if self._pieces:
            size = self._size_bytes
            length = (size & 127 | 128, size >> 7 & 127 | 128, size >> 14 & 127 | 128)
            prefix = bytes((_PAYLOAD_TAG, *length, size >> 21 & 127 | 128, size >> 28))
            self._pieces[0] = prefix + self._pieces[0]
        self._pieces.append(message.SerializeToString())
        return self

    @property
    def ends(self) -> tuple[bytes, bytes]:
        """All that comes before the first array, and after the last."""
        return self._pieces[0], self._pieces[-1]

    def pack(self, arrays: Sequence[Array], more_fields: bytes = b"") -> Encoded:
        """The message with these contiguous arrays, one for each that was placed."""
        if self._has_halves:  # bfloat16 has no buffer format
            arrays = [array.view(np.uint16) if array.itemsize == 2 else array for array in arrays]
        pieces = [*self._pieces, more_fields]
        pieces[1:-2:2] = arrays
        if self._size_bytes < _JOINED_BYTES or self._size_bytes < _JOINED_BYTES_PER_ARRAY * len(
            arrays
        ):
            return [b"".join(pieces)]
        return [view.cast("B") for piece in pieces if (view := memoryview(piece)).nbytes]


def split(data: Buffer) -> tuple[memoryview, bytes]:
    """A view of a message's payload, if that comes first, and the other fields."""
    view = memoryview(data)
    start, end = _payload_span(view[:_PREFIX_BYTES].tobytes())
    if end > len(view):  # it is malformed, as protobuf will say
        start = end = 0
    return view[start:end], view[end:].tobytes()


def is_bulky(kind: type[Message], data: Buffer) -> bool:
    """Whether to parse it takes long enough to hold others up."""
    if "payload" not in kind.DESCRIPTOR.fields_by_name:
        return len(data) > BULKY_BYTES
    start, end = _payload_span(bytes(data[:_PREFIX_BYTES]))
    return len(data) - (end - start if end <= len(data) else 0) > BULKY_BYTES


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


def parser(decode: Callable[[bytes], F]) -> Callable[[Buffer], tuple[F, memoryview]]:
    """Gives a message's decoded fields and its payload. Small fields are decoded only once."""
    remembered = lru_cache(REMEMBERED_SHAPES)(decode)

    def parse_message(data: Buffer) -> tuple[F, memoryview]:
        payload, rest = split(data)
        fields = remembered(rest) if len(rest) <= _REMEMBERED_BYTES else decode(rest)
        return fields, memoryview(fields.payload) if fields.payload else payload

    return parse_message


def dtype_from(wire: int, default: DType, owner: object) -> DType:
    if wire and wire not in _DTYPES_BY_WIRE:
        raise InvalidArgument(f"{owner}: there is no data type {wire}")
    return _DTYPES_BY_WIRE.get(wire, default)


@lru_cache(REMEMBERED_SHAPES)
def _payload_span(prefix: bytes) -> tuple[int, int]:
    """Where the payload starts and ends, or (0, 0)."""
    size = 0
    for index, byte in enumerate(prefix[1:] if prefix and prefix[0] == _PAYLOAD_TAG else b""):
        size |= (byte & 127) << 7 * index
        if byte < 128:
            return index + 2, index + 2 + size
    return 0, 0
