"""Reads a message that is large apart from its payload, a little at a time.

Protobuf would parse it in one call, which stops all other threads, into up to fifty times its size.
Here its repeated numbers stay encoded, so that they can be counted, and refused, at little cost.
"""

import re
import time
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass

from embedserve.core.dtypes import Array, DType
from embedserve.core.errors import InvalidArgument, ResourceExhausted
from embedserve.core.limits import KIB, MAX_BATCHES_PER_MESSAGE, MIB

VARINT, DOUBLE, DELIMITED, FLOAT = 0, 1, 2, 5  # protobuf's wire types

_NUMBERS = {"keys", "values", "columns", "offsets", "weights", "matrix", "queries"}
_PARTS = {"bags", "exclude", "among"}  # single messages that hold such numbers
_BATCHES = {"reads", "updates"}
_BLOCK_BYTES = 64 * KIB
# Bounds on all the rest, which a message with the most batches and the longest names stays within.
_MOST_FIELDS, _MOST_OTHER_BYTES = 32 * MAX_BATCHES_PER_MESSAGE, 4 * MIB
_FIELDS_PER_TURN = 128
_ELEMENT = {VARINT: rb"[\x80-\xff]{0,9}[\x00-\x7f]", DOUBLE: rb".{8}"}


def varint(value: int) -> bytes:
    low = [value >> shift & 127 | 128 for shift in range(0, value.bit_length() - 7, 7)]
    return bytes((*low, value >> 7 * len(low)))


def field_header(number: int, size_bytes: int) -> bytes:
    """What precedes the bytes of a message, or of a run of numbers."""
    return varint(number << 3 | DELIMITED) + varint(size_bytes)


class Numbers:
    """A repeated field, as blocks of its encoding."""

    def __init__(self, kind: type[Message], field: Any) -> None:
        self._kind, self._field, self._count = kind, field, 0
        self.wire_type = DOUBLE if field.type == field.TYPE_DOUBLE else VARINT
        self._blocks: list[tuple[bytes, memoryview]] = []  # each with what protobuf needs before it

    def __len__(self) -> int:
        return self._count

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> Array:
        array, end = np.empty(self._count, dtype), 0
        for header, block in self._blocks:
            try:
                numbers = getattr(self._kind.FromString(header + block), self._field.name)
            except DecodeError:
                raise _malformed(self._kind) from None
            start, end = end, end + len(numbers)
            array[start:end] = np.array(numbers, dtype)
            _let_others_run()
        return array

    def add_run(self, run: memoryview) -> None:
        """Numbers under one tag, as most encoders write them."""
        while run:
            end = min(len(run), _BLOCK_BYTES)
            if self.wire_type == VARINT and end < len(run):
                end = _varint_at(run, end - 1)[1]  # not within a number
            block, run = run[:end], run[end:]
            self._blocks.append((field_header(self._field.number, end), block))
            self._count += _count_varints(block) if self.wire_type == VARINT else end // 8

    def add_tagged(self, data: memoryview, start: int, end: int) -> int:
        """A number with a tag of its own, and some that follow it likewise. Returns their end."""
        tag = re.escape(varint(self._field.number << 3 | self.wire_type))
        following = re.compile(rb"(?:%b%b){0,8192}+" % (tag, _ELEMENT[self.wire_type]), re.DOTALL)
        more = data[end : following.match(data, end).end()]  # type: ignore[union-attr]
        self._blocks.append((b"", data[start : end + len(more)]))
        self._count += 1 + (
            _count_varints(more) // 2 if self.wire_type == VARINT else len(more) // 9
        )
        _let_others_run()
        return end + len(more)


class BulkyMessage:
    """Stands in for a message of this `kind`. Its repeated numbers are `Numbers`."""

    def __init__(self, kind: type[Message]) -> None:
        self.kind, self.rest = kind, kind()
        self.lifted: dict[str, Any] = {}  # the fields that are not in `rest`

    def __getattr__(self, name: str) -> Any:
        return self.lifted[name] if name in self.lifted else getattr(self.rest, name)

    def HasField(self, name: str) -> bool:
        return name in self.lifted or self.rest.HasField(name)


def parse_bulky(kind: type[Message], data: memoryview) -> tuple[Any, memoryview]:
    """A message, and a view of its payload, wherever in it that is. Call it off the event loop."""
    message = BulkyMessage(kind)
    try:
        _Parser().merge(message, data)
    except DecodeError:
        raise _malformed(kind) from None
    payload = message.lifted.pop("payload", data[:0])
    return message if message.lifted else message.rest, payload


def leading_id(data: memoryview) -> int:
    """The id of a row message that cannot be parsed, if only its payload precedes that."""
    try:
        field = _field_at(data, 0)
        field = _field_at(data, field.end) if field.number == 1 else field
    except DecodeError:
        return 0
    is_id = (field.number, field.wire_type) == (2, VARINT)
    return _varint_at(data, field.content)[0] % 2**64 if is_id else 0


class _Field(NamedTuple):
    number: int
    wire_type: int
    content: int  # where that starts, after the tag and any length
    end: int


class _Parser:
    def __init__(self) -> None:
        self._field_count = self._other_bytes = 0

    def merge(self, message: BulkyMessage, data: memoryview) -> None:
        start = 0
        while start < len(data):
            self._field_count += 1
            if self._field_count > _MOST_FIELDS:
                raise ResourceExhausted(
                    f"a message has over {_MOST_FIELDS} fields, the limit; send at most "
                    f"{MAX_BATCHES_PER_MESSAGE} batches, and each one's numbers together",
                    limit="message_fields",
                )
            if not self._field_count % _FIELDS_PER_TURN:
                _let_others_run()
            start = self._merge_field(message, data, start)

    def _merge_field(self, message: BulkyMessage, data: memoryview, start: int) -> int:
        """Returns where it ends. Unknown fields are passed over, as protobuf does."""
        number, wire_type, content, end = _field_at(data, start)
        field: Any = message.kind.DESCRIPTOR.fields_by_number.get(number)
        if field is None:
            return end
        name, lifted = field.name, message.lifted
        if name in _NUMBERS:
            numbers = lifted.setdefault(name, Numbers(message.kind, field))
            if wire_type == numbers.wire_type:
                return int(numbers.add_tagged(data, start, end))
            if wire_type == DELIMITED:
                numbers.add_run(data[content:end])
        elif wire_type == DELIMITED and name == "payload":
            lifted[name] = data[content:end]
        elif wire_type == DELIMITED and (name in _PARTS or name in _BATCHES):
            inner = BulkyMessage(GetMessageClass(field.message_type))
            if name in _PARTS:
                inner = lifted.setdefault(name, inner)
            else:
                lifted.setdefault(name, []).append(inner)
            self.merge(inner, data[content:end])
        else:
            self._other_bytes += end - start
            if end - start > _BLOCK_BYTES or self._other_bytes > _MOST_OTHER_BYTES:
                raise InvalidArgument(f"a {message.kind.__name__} has too much in its {name}")
            message.rest.MergeFromString(bytes(data[start:end]))
        return end


def _field_at(data: memoryview, start: int) -> _Field:
    tag, content = _varint_at(data, start)
    number, wire_type = tag >> 3, tag & 7
    if wire_type == DELIMITED:
        size_bytes, content = _varint_at(data, content)
    elif wire_type == VARINT:
        size_bytes = _varint_at(data, content)[1] - content
    elif wire_type in (DOUBLE, FLOAT):
        size_bytes = 8 if wire_type == DOUBLE else 4
    else:
        raise DecodeError
    if not number or content + size_bytes > len(data):
        raise DecodeError
    return _Field(number, wire_type, content, content + size_bytes)


def _varint_at(data: memoryview, start: int) -> tuple[int, int]:
    """Its value and its end."""
    value = 0
    for index, byte in enumerate(data[start : start + 10]):
        value |= (byte & 127) << 7 * index
        if byte < 128:
            return value, start + index + 1
    raise DecodeError


def _count_varints(data: memoryview) -> int:
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) < 128))


def _let_others_run() -> None:
    """A thread that waits for the interpreter would otherwise get it only every 5 ms."""
    time.sleep(0)


def _malformed(kind: type[Message]) -> InvalidArgument:
    return InvalidArgument(f"the message is not a {kind.__name__}")
