"""Lookup requests."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from embedserve.core.bags import as_bags
from embedserve.core.definition import TableDefinition, TableRef
from embedserve.core.errors import InvalidArgument, ResourceExhausted
from embedserve.core.inputs import as_keys
from embedserve.core.limits import MAX_BATCHES_PER_MESSAGE, MAX_REPLY_BYTES
from embedserve.core.reads import Missing, Read
from embedserve.v1 import rows_pb2
from embedserve.wire.http2.frames import Buffer
from embedserve.wire.messages.definitions import Resolve, decode_ref, encode_ref
from embedserve.wire.messages.payload import (
    REMEMBERED_BATCHES,
    REMEMBERED_SHAPES,
    Encoded,
    PayloadLayout,
    pack,
    parse_fields,
    remembering,
    split,
)
from embedserve.wire.messages.tensors import (
    BagsFields,
    TensorField,
    bags_fields,
    check_batch_count,
    decode_bags,
    decode_keys,
    place_bags,
    tensor_field,
)

_TO_WIRE = {
    "initial": rows_pb2.MISSING_UNSPECIFIED,
    "zeros": rows_pb2.MISSING_ZEROS,
    "error": rows_pb2.MISSING_ERROR,
}
_MISSING: dict[int, Missing] = {
    rows_pb2.MISSING_UNSPECIFIED: "initial",
    rows_pb2.MISSING_INITIAL: "initial",
    rows_pb2.MISSING_ZEROS: "zeros",
    rows_pb2.MISSING_ERROR: "error",
}


class ReadFields(NamedTuple):
    """A `Read` message, as plain values."""

    table: TableRef
    keys: TensorField
    is_plain: bool
    missing: int
    projection: str
    with_found: bool
    omit_rows: bool
    bags: BagsFields | None
    mean: bool
    allow_places: bool


class LookupFields(NamedTuple):
    """A `LookupRequest`, as plain values. It has a `payload` only if that did not come first."""

    id: int
    timeout_ms: int
    reads: Sequence[Any]  # `ReadFields`, unless there are too many
    payload: bytes


def encode_lookup(reads: Sequence[Read], timeout_ms: int = 0) -> Encoded:
    """A request without an id."""
    arrays, shapes = [], []
    for read in reads:
        arrays.append(read.keys)
        bag_sizes: tuple[int, ...] = ()
        if read.bags is not None:
            arrays += read.bags.arrays
            bag_sizes = read.bags.sizes_bytes
        shapes.append((read.table.ref, read.keys.nbytes, bag_sizes, read.options))
    encode = _encode_known_fields if len(reads) <= REMEMBERED_BATCHES else _encode_fields
    return pack(arrays, encode(tuple(shapes), timeout_ms))


def parse_lookup(data: Buffer) -> tuple[LookupFields, memoryview]:
    payload, fields = split(data)
    request = _parse_fields(fields)
    return request, memoryview(request.payload) if request.payload else payload


def lookup_fields(request: rows_pb2.LookupRequest) -> LookupFields:
    reads = request.reads
    fields = reads if len(reads) > MAX_BATCHES_PER_MESSAGE else list(map(_read_fields, reads[:]))
    return LookupFields(request.id, request.timeout_ms, fields, request.payload)


def decode_lookup(
    request: LookupFields, payload: memoryview, resolve: Resolve, max_bytes: int = MAX_REPLY_BYTES
) -> list[Read]:
    """The reads, checked whole, and with them the size of their reply."""
    check_batch_count(request.reads)
    reads, reply_bytes = [], 0
    for fields in request.reads:
        read = _decode_read(fields, payload, resolve(fields.table))
        reads.append(read)
        reply_bytes += (
            max(read.touched_bytes, read.reply_bytes) if read.plain else read.touched_bytes
        )
        if reply_bytes > max_bytes:
            raise ResourceExhausted(
                f"{read.table}: the rows asked for are over the max_reply_bytes of {max_bytes}; "
                "ask for fewer keys",
                limit="max_reply_bytes",
            )
    return reads


def _encode_fields(shapes: tuple[Any, ...], timeout_ms: int) -> bytes:
    request, layout = rows_pb2.LookupRequest(timeout_ms=timeout_ms), PayloadLayout()
    for ref, key_bytes, bag_sizes, options in shapes:
        missing, projection, with_found, omit_rows, mean, allows_places = options
        message = request.reads.add(allow_places=allows_places)
        encode_ref(ref, message.table)
        layout.place(key_bytes, message.packed_keys)
        if missing != "initial" or projection or with_found or omit_rows:
            message.missing, message.projection = _TO_WIRE[missing], projection
            message.with_found, message.omit_rows = with_found, omit_rows
        if bag_sizes:
            place_bags(bag_sizes, message.bags, layout)
            message.mean = mean
    return request.SerializeToString()


_encode_known_fields = lru_cache(REMEMBERED_SHAPES)(_encode_fields)


@remembering
def _parse_fields(fields: bytes) -> LookupFields:
    return lookup_fields(parse_fields(rows_pb2.LookupRequest, fields))


def _read_fields(message: rows_pb2.Read) -> ReadFields:
    return ReadFields(
        decode_ref(message.table),
        tensor_field(message.packed_keys, message.keys),
        not message.HasField("packed_keys"),
        message.missing,
        message.projection,
        message.with_found,
        message.omit_rows,
        bags_fields(message.bags) if message.HasField("bags") else None,
        message.mean,
        message.allow_places,
    )


def _decode_read(fields: ReadFields, payload: memoryview, table: TableDefinition) -> Read:
    _, key_field, plain, choice, projection, with_found, omit_rows, bag_fields, mean, places = (
        fields
    )
    missing = _MISSING.get(choice)
    if missing is None:
        raise InvalidArgument(f"{table}: there is no choice {choice} for missing keys")
    keys, bags = decode_keys(table, payload, key_field), None
    if table.key_limit is not None:
        as_keys(table, keys)
    if bag_fields:
        given = decode_bags(table, payload, bag_fields)
        bags = as_bags(table, keys.shape, *given, mode="mean" if mean else "sum")
    elif mean:
        raise InvalidArgument(f"{table}: a mean needs bags")
    places = places and not plain
    return Read(table, keys, missing, projection, with_found, omit_rows, bags, mean, places, plain)
