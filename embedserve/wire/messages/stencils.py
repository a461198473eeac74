"""Messages of many tables, whose shapes differ only in their arrays' sizes and in their rates.

A trainer's do, so no shape is worth remembering, and protobuf would take a dozen calls for each
table at each end. But a varint may be written with more bytes than it needs. With four bytes for
every offset and length, all these messages are the same apart from some holes. The sender fills
the holes, and the receiver reads them. Any protobuf parser takes such a message as usual.
"""

from collections.abc import Sequence
from typing import Generic, TypeVar

import numpy as np
from google.protobuf.message import Message

from embedserve.core.dtypes import Array
from embedserve.v1 import common_pb2, rows_pb2
from embedserve.wire.messages.payload import REMEMBERED_BATCHES, PayloadLayout

T = TypeVar("T")

FEWEST_BATCHES = 8
_LARGEST_PAYLOAD_BYTES = 2**27
_KNOWN_STENCILS = 8
_SHIFTS = np.arange(0, 28, 7)
_CONTINUES = np.array([128, 128, 128, 0])
# Two numbers of four bytes as varints, and two doubles. Each pair differs in every byte.
_NUMBERS = (2**21, 2**28 - 1)
_RATES = np.frombuffer(b"\1" * 8 + b"\2" * 8, "<f8").tolist()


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
        self._span_holes = np.flatnonzero(blank != serialized(_NUMBERS[1], _RATES[0]))
        self._rate_holes = np.flatnonzero(blank != serialized(_NUMBERS[0], _RATES[1]))
        self._mask = np.full(len(blank), 255, np.uint8)  # of the bits that never change
        self._mask[self._span_holes], self._mask[self._rate_holes] = 128, 0
        self._blank = blank & self._mask
        self._fixed, self._head = self._blank.tobytes(), blank[: self._span_holes[0]].tobytes()

    def __len__(self) -> int:
        return len(self._fixed)

    def fill(self, offsets: Array, lengths: Array, rates: Sequence[float] = ()) -> bytes:
        """The message, with an offset and a length for each packed field."""
        spans = np.empty((len(offsets), 2, 1), np.int64)
        spans[:, 0, 0], spans[:, 1, 0] = offsets, lengths
        message = self._blank.copy()
        message[self._span_holes] = (spans >> _SHIFTS & 127 | _CONTINUES).reshape(-1)
        if rates:
            message[self._rate_holes] = np.array(rates, "<f8").view(np.uint8)
        return message.tobytes()

    def read(self, data: bytes) -> tuple[list[list[int]], list[float]] | None:
        """Each packed field's offset and length, and the rates, if `data` begins with it."""
        if len(data) < len(self) or not data.startswith(self._head):
            return None
        message = np.frombuffer(data, np.uint8, len(self))
        if (message & self._mask).tobytes() != self._fixed:
            return None
        spans = (message.take(self._span_holes) & 127).reshape(-1, 2, 4) @ (1 << _SHIFTS)
        return spans.tolist(), message.take(self._rate_holes).view("<f8").tolist()


class KnownStencils(Generic[T]):
    """The last few that a receiver has met, each with all else that its messages say."""

    def __init__(self) -> None:
        self._known: tuple[tuple[Stencil, T], ...] = ()  # replaced whole, so any thread may use it

    def read(self, data: bytes) -> tuple[T, list[list[int]], list[float], bytes] | None:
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


def back_to_back(sizes: Sequence[int], rest: Message) -> tuple[Array, Array, bytes, bytes]:
    """The offsets and lengths of arrays without gaps, the payload's header, and `rest` encoded."""
    layout, whole, lengths = PayloadLayout(), common_pb2.Packed(), np.array(sizes, np.int64)
    layout.place(sum(sizes), whole)
    return lengths.cumsum() - lengths + whole.offset, lengths, *layout.finish(rest).ends
