"""Messages of many tables, whose shapes differ only in their arrays' sizes and in their rates.

A trainer's do, so no shape is worth remembering, and protobuf would take a dozen calls for each
table at each end. But a varint may be written with more bytes than it needs. With four bytes for
every offset and length, all these messages are the same apart from some holes. The sender fills
the holes, and the receiver reads them. Any protobuf parser takes such a message as usual.
"""

import struct
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any, Generic, TypeVar

import numpy as np
from google.protobuf.message import Message

from embedserve.core.dtypes import Array
from embedserve.v1 import common_pb2, rows_pb2
from embedserve.wire.messages.payload import REMEMBERED_BATCHES, PayloadLayout

T = TypeVar("T")

FEWEST_BATCHES = 8
_LARGEST_PAYLOAD_BYTES = 2**27
_KNOWN_STENCILS = 8
_CONTINUES, _TOP_BITS = 0x00808080, 0x80808080  # in the four bytes of a varint
# Two numbers of four bytes as varints, and two doubles. Each pair differs in every byte.
_NUMBERS = (2**21, 2**28 - 1)
_RATES = struct.unpack("<2d", b"\1" * 8 + b"\2" * 8)


class Stencil:
    """Of a `message`, which it overwrites. Its `packed` and `rated` fields are in wire order."""

    def __init__(
        self,
        message: Message,
        packed: Sequence[common_pb2.Packed],
        rated: Sequence[rows_pb2.Update] = (),
    ) -> None:
        def serialized(number: int, rate: float) -> Array:
            for field in packed:
                field.offset = field.length = number
            for update in rated:
                update.lr = rate
            return np.frombuffer(message.SerializeToString(), np.uint8)

        blank = serialized(_NUMBERS[0], _RATES[0])
        spans = np.flatnonzero(blank != serialized(_NUMBERS[1], _RATES[0]))[::4].tolist()
        rates = np.flatnonzero(blank != serialized(_NUMBERS[0], _RATES[1]))[::8].tolist()
        holes = sorted([(start, "I") for start in spans] + [(start, "d") for start in rates])
        data, end, layout = blank.tobytes(), 0, "<"
        self._fixed = []  # what comes before each hole, and after the last
        for start, kind in holes:
            self._fixed.append(data[end:start])
            layout += f"{start - end}s{kind}"
            end = start + struct.calcsize(kind)
        self._fixed.append(data[end:])
        self._struct = struct.Struct(f"{layout}{len(data) - end}s")
        # Where each is among the struct's values, in which fixed bytes and holes take turns.
        self._spans = [2 * at + 1 for at, (_, kind) in enumerate(holes) if kind == "I"]
        self._rates = [2 * at + 1 for at, (_, kind) in enumerate(holes) if kind == "d"]
        self._values: list[Any] = [0] * (2 * len(holes) + 1)
        self._values[::2] = self._fixed

    def __len__(self) -> int:
        return self._struct.size

    def fill(self, spans: Iterable[int], rates: Iterable[float] = ()) -> bytes:
        """The message. `spans` are each packed field's offset and length, in turn."""
        values = self._values.copy()
        for at, n in zip(self._spans, spans, strict=True):
            n += n & ~0x7F  # each of these moves all higher bits up by one
            n += n & ~0x7FFF
            values[at] = n + (n & ~0x7FFFFF) | _CONTINUES
        for at, rate in zip(self._rates, rates, strict=True):
            values[at] = rate
        return self._struct.pack(*values)

    def read(self, data: bytes) -> tuple[list[int], list[float]] | None:
        """The spans and the rates, if `data` begins with such a message."""
        if len(data) < len(self) or not data.startswith(self._fixed[0]):
            return None
        values = self._struct.unpack_from(data)
        varints = [values[at] for at in self._spans]
        if list(values[::2]) != self._fixed or {n & _TOP_BITS for n in varints} != {_CONTINUES}:
            return None
        spans = [n & 0x7F | n >> 1 & 0x3F80 | n >> 2 & 0x1FC000 | n >> 24 << 21 for n in varints]
        return spans, [values[at] for at in self._rates]


class KnownStencils(Generic[T]):
    """The last few that a receiver has met, each with all else that its messages say."""

    def __init__(self) -> None:
        self._known: tuple[tuple[Stencil, T], ...] = ()  # replaced whole, so any thread may use it

    def read(self, data: bytes) -> tuple[T, list[int], list[float], bytes] | None:
        """As `Stencil.read`, followed by the rest of `data`."""
        for stencil, fields in self._known:
            if holes := stencil.read(data):
                return fields, *holes, data[len(stencil) :]
        return None

    def learn(self, stencil: Stencil, fields: T, data: bytes) -> None:
        if stencil.read(data):
            self._known = ((stencil, fields), *self._known[: _KNOWN_STENCILS - 1])


def suits_stencil(batch_count: int, payload_bytes: int = 0) -> bool:
    many = FEWEST_BATCHES <= batch_count <= REMEMBERED_BATCHES
    return many and payload_bytes <= _LARGEST_PAYLOAD_BYTES


def is_stencilled(message: Message, batch_count: int, data: bytes) -> bool:
    """Whether the `data` that it was parsed from is longer than it need be."""
    return suits_stencil(batch_count) and message.ByteSize() < len(data)


def back_to_back(sizes: Sequence[int], rest: Message) -> tuple[list[int], bytes, bytes]:
    """The spans of arrays that have no gaps, the payload's header, and `rest` encoded."""
    layout, whole, spans = PayloadLayout(), common_pb2.Packed(), [0] * (2 * len(sizes))
    layout.place(sum(sizes), whole)
    spans[::2], spans[1::2] = accumulate(sizes[:-1], initial=whole.offset), sizes
    return spans, *layout.finish(rest).ends
