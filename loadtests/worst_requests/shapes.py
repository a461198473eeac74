"""The costliest requests that the default limits let in, and some that they must refuse.

They are written as bytes, since protobuf would take gigabytes to build some of them.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from google.protobuf.message import Message

from embedserve import SGD, Client, Normal
from embedserve.core.dtypes import Array, Keys
from embedserve.core.limits import (
    KIB,
    MAX_BATCHES_PER_MESSAGE,
    MAX_MATRIX_BYTES,
    MAX_MESSAGE_BYTES,
    MAX_REPLY_BYTES,
)
from embedserve.v1 import rows_pb2 as pb
from embedserve.v1 import tables_pb2
from embedserve.wire.messages.bulky import field_header, varint

_ROOM = MAX_MESSAGE_BYTES - KIB
_MOST_KEYS = MAX_REPLY_BYTES // 8


class Shape(NamedTuple):
    name: str
    method: str
    build: Callable[[], bytes]
    outcome: str = "OK"


def create_tables(client: Client, keys: Keys) -> None:
    for name, dim in (("thin", 1), ("usual", 64), ("other", 4)):
        table = client.create_table(name, dim, optimizer=SGD(0.1))
        table.set(keys, np.ones((len(keys), dim), np.float32))
    wide = client.create_table("wide", 4_096, initializer=Normal())
    wide.set_projection("narrow", np.ones((4_096, 4), np.float32))
    client.create_table("square", 4_096)


def shapes(keys: Keys) -> Iterator[Shape]:
    """`keys` have rows, and include some under 128, which take one byte as repeated numbers."""
    yield from _lookups(keys)
    yield from _pushes(keys)
    yield Shape("scan, first page", "Scan", lambda: _bytes(pb.ScanRequest(table={"name": "usual"})))
    naming = tables_pb2.SetProjectionRequest(table={"name": "square"}, name="p")
    yield Shape(
        "the largest matrix, plain",
        "SetProjection",
        lambda: _bytes(naming) + _field(4, bytes(2 * MAX_MATRIX_BYTES)),
    )
    long_name = lambda: _field(1, _field(1, b"n" * _ROOM))  # noqa: E731
    yield Shape("a name of 288 MiB", "DescribeTable", long_name, "INVALID_ARGUMENT")


def _lookups(keys: Keys) -> Iterator[Shape]:
    def packed(table: str, count: int, offsets: Array | None = None, **fields: object) -> bytes:
        read = pb.Read(table={"name": table}, packed_keys={"length": 8 * count}, **fields)  # type: ignore[arg-type]
        payload = np.resize(keys, count).tobytes()
        if offsets is not None:
            read.bags.packed_offsets.offset = len(payload)
            read.bags.packed_offsets.length = offsets.nbytes
            payload += offsets.tobytes()
        return _bytes(pb.LookupRequest(payload=payload, reads=[read]))

    def plain(table: str, encoded_keys: bytes) -> bytes:
        return _field(3, _bytes(pb.Read(table={"name": table})) + encoded_keys)

    def contains(encoded_keys: bytes) -> bytes:
        return _bytes(pb.ContainsRequest(table={"name": "thin"})) + encoded_keys

    def many(count: int) -> bytes:
        read = pb.Read(table={"name": "usual"}, packed_keys={"length": 8 * count})
        reads = [read] * MAX_BATCHES_PER_MESSAGE
        return _bytes(pb.LookupRequest(payload=keys[:count].tobytes(), reads=reads))

    rows, plain_rows = MAX_REPLY_BYTES // 257, MAX_REPLY_BYTES // 513
    for name, build in {
        "most rows": lambda: packed("usual", rows),
        "most keys": lambda: packed("thin", _MOST_KEYS),
        "most rows, plain": lambda: plain("usual", _field(2, _short(keys, plain_rows))),
        "most keys, plain": lambda: plain("thin", _field(2, _short(keys, MAX_REPLY_BYTES // 9))),
        "most reads": lambda: many(255),
        "one bag": lambda: packed("usual", rows, np.array([0, rows])),
        "most bags": lambda: packed("thin", 0, np.zeros(_MOST_KEYS, np.int64)),
        "projected initial rows": lambda: packed("wide", 100_000, projection="narrow"),
    }.items():
        yield Shape(f"lookup, {name}", "Lookup", build)
    for name, build in {
        "288 Mi plain keys": lambda: plain("thin", _field(2, _short(keys, _ROOM))),
        "144 Mi empty reads": lambda: _field(3, b"") * (_ROOM // 2),
    }.items():
        yield Shape(f"lookup, {name}", "Lookup", build, "RESOURCE_EXHAUSTED")
    for name, build in {
        "plain": lambda: contains(_field(3, _short(keys, _MOST_KEYS))),
        "each with a tag": lambda: contains((varint(3 << 3) + _short(keys, 1)) * _MOST_KEYS),
    }.items():
        yield Shape(f"contains, most keys, {name}", "Contains", build)


def _pushes(keys: Keys) -> Iterator[Shape]:
    def packed(
        table: str, operation: pb.Operation, count: int, value_bytes: int, copies: int = 1
    ) -> bytes:
        update = pb.Update(
            table={"name": table},
            operation=operation,
            packed_keys={"length": 8 * count},
            packed_values={"offset": 8 * count, "length": value_bytes},
        )
        payload = np.resize(keys, count).tobytes() + bytes(value_bytes)
        return _bytes(pb.PushRequest(payload=payload, updates=[update] * copies))

    def plain(table: str, operation: pb.Operation, count: int, value_count: int) -> bytes:
        update = _bytes(pb.Update(table={"name": table}, operation=operation))
        return _field(
            3, update + _field(3, _short(keys, count)) + _field(5, bytes(8 * value_count))
        )

    def bags(count: int) -> bytes:
        """Of two keys each."""
        arrays = [np.resize(keys, 2 * count), np.arange(0, 2 * count + 1, 2)]
        key_bytes, offset_bytes = (array.nbytes for array in arrays)
        update = pb.Update(
            table={"name": "usual"},
            operation=pb.OPERATION_GRADIENTS,
            packed_keys={"length": key_bytes},
            bags={"packed_offsets": {"offset": key_bytes, "length": offset_bytes}},
            packed_values={"offset": key_bytes + offset_bytes, "length": 256 * count},
        )
        payload = b"".join([*(array.tobytes() for array in arrays), bytes(256 * count)])
        return _bytes(pb.PushRequest(payload=payload, updates=[update]))

    add, rows, thin = pb.OPERATION_ADD, _ROOM // 264, _ROOM // 12
    for name, build in {
        "most rows": lambda: packed("usual", add, rows, 256 * rows),
        "most keys": lambda: packed("thin", add, thin, 4 * thin),
        "most rows, plain": lambda: plain("usual", add, _ROOM // 513, _ROOM // 513 * 64),
        "most updates": lambda: packed("usual", add, 256, 256 * 256, MAX_BATCHES_PER_MESSAGE),
        "most bags": lambda: bags(_ROOM // 280),
        "the largest transform": lambda: packed(
            "square", pb.OPERATION_TRANSFORM, 1_024, MAX_MATRIX_BYTES
        ),
        "most deletions, plain": lambda: plain("square", pb.OPERATION_DELETE, _ROOM // 8, 0),
    }.items():
        yield Shape(f"push, {name}", "Push", build)
    too_many = lambda: plain("thin", pb.OPERATION_DELETE, _ROOM, 0)  # noqa: E731
    yield Shape("push, 288 Mi plain keys", "Push", too_many, "RESOURCE_EXHAUSTED")


def _short(keys: Keys, count: int) -> bytes:
    """So many keys as varints of one byte."""
    some = keys[keys < 128].astype(np.uint8).tobytes()
    return (some * (count // len(some) + 1))[:count]


def _field(number: int, content: bytes) -> bytes:
    return field_header(number, len(content)) + content


def _bytes(message: Message) -> bytes:
    return message.SerializeToString()
