"""The replies to lookups and pushes."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from embedserve.core.dtypes import INT32
from embedserve.core.errors import Error
from embedserve.core.limits import STREAMED_REPLY_BYTES
from embedserve.core.reads import Read, Result, reply_sized
from embedserve.v1 import common_pb2, rows_pb2
from embedserve.wire.http2.frames import Buffer
from embedserve.wire.messages.errors import encode_error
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
from embedserve.wire.messages.tensors import TensorField, tensor_field, unpack

_BOOL = np.dtype(np.bool_)


class _ResultFields(NamedTuple):
    rows: TensorField
    found: TensorField
    places: TensorField | None


class ReplyFields(NamedTuple):
    """A `LookupResponse` or a `PushResponse`, which has the same numbers for `id` and `error`."""

    id: int
    error: common_pb2.Error | None
    results: Sequence[_ResultFields]
    payload: bytes  # only if it did not come first


@lru_cache(REMEMBERED_SHAPES)
def encode_id(request_id: int) -> bytes:
    """A push's acknowledgement. Any row message that it is appended to gets this id."""
    return rows_pb2.PushResponse(id=request_id).SerializeToString()


def encode_refusal(request_id: int, error: Error) -> Encoded:
    return [rows_pb2.PushResponse(id=request_id, error=encode_error(error)).SerializeToString()]


def encode_replies(
    request_id: int, reads: Sequence[Read], results: Sequence[Result], *, streamed: bool
) -> list[Encoded]:
    """One reply, or on a stream as many as keep each under the size that any client accepts."""
    size_bytes, is_known = 0, len(reads) <= REMEMBERED_BATCHES
    for read in reads:
        size_bytes += read.reply_bytes
        is_known = is_known and not read.plain
    if not streamed or size_bytes <= STREAMED_REPLY_BYTES:
        if is_known:
            return [_encode_packed(request_id, results)]
        whole = [(index, slice(0, read.row_count)) for index, read in enumerate(reads)]
        return [_encode_pieces(request_id, reads, results, whole, more=False)]
    groups = list(reply_sized(reads, [read.reply_bytes_per_row for read in reads]))
    return [
        _encode_pieces(request_id, reads, results, pieces, more=pieces is not groups[-1])
        for pieces in groups
    ]


def parse_reply(data: Buffer) -> tuple[ReplyFields, memoryview]:
    payload, fields = split(data)
    reply = _parse_fields(fields)
    return reply, memoryview(reply.payload) if reply.payload else payload


def decode_results(reads: Sequence[Read], reply: ReplyFields, payload: memoryview) -> list[Result]:
    """Views of the packed results of whole reads."""
    results = []
    try:
        for read, fields in zip(reads, reply.results, strict=True):
            table, row_count, found, places = read.table, read.row_count, None, None
            if read.needs_found:
                found = unpack(payload, fields.found, _BOOL, table, "found").reshape(row_count)
            if fields.places:
                places = unpack(payload, fields.places, INT32, table, "places").reshape(row_count)
                row_count = -1
            rows = unpack(payload, fields.rows, read.dtype, table, "rows")
            rows = rows.reshape(row_count, read.dim)
            results.append(Result(rows, found, read.projection_version, places))
    except ValueError as fault:
        raise Error(f"a lookup's reply does not match its request: {fault}") from None
    return results


def _encode_packed(request_id: int, results: Sequence[Result]) -> Encoded:
    arrays: list[Any] = []
    shapes = tuple([_shape(result, arrays) for result in results])
    return pack(arrays, _encode_fields(request_id, shapes))


@lru_cache(REMEMBERED_SHAPES)
def _encode_fields(request_id: int, shapes: tuple[Any, ...]) -> bytes:
    reply, layout = rows_pb2.LookupResponse(id=request_id), PayloadLayout()
    for index, shape in enumerate(shapes):
        _place(shape, reply.results.add(read=index), layout)
    return reply.SerializeToString()


def _encode_pieces(
    request_id: int,
    reads: Sequence[Read],
    results: Sequence[Result],
    pieces: Sequence[tuple[int, slice]],
    more: bool,
) -> Encoded:
    """A reply with some rows of some results, each plain or packed as its read was."""
    reply, layout = rows_pb2.LookupResponse(id=request_id, more=more), PayloadLayout()
    arrays: list[Any] = []
    for index, rows in pieces:
        message, result = reply.results.add(read=index, first_key=rows.start), results[index]
        if rows != slice(0, reads[index].row_count):
            result = result.between(rows)
        if not reads[index].plain:
            _place(_shape(result, arrays), message, layout)
            continue
        result = result.expanded()
        message.dim, message.projection_version = reads[index].dim, result.projection_version
        message.rows.extend(result.rows.astype(np.float64).ravel().tolist())
        message.found.extend(() if result.found is None else result.found.tolist())
    return pack(arrays, reply.SerializeToString())


def _shape(result: Result, arrays: list[Any]) -> tuple[Any, ...]:
    """All that a result's fields depend on. Its arrays are appended to `arrays`."""
    rows, found_bytes, places_bytes = result.rows, None, None
    arrays.append(rows)
    if result.found is not None:
        arrays.append(result.found)
        found_bytes = result.found.nbytes
    if result.places is not None:
        arrays.append(result.places)
        places_bytes = result.places.nbytes
    return rows.shape, rows.dtype, found_bytes, places_bytes, result.projection_version


def _place(shape: tuple[Any, ...], message: rows_pb2.Result, layout: PayloadLayout) -> None:
    (row_count, dim), dtype, found_bytes, places_bytes, message.projection_version = shape
    message.dim = dim
    layout.place(row_count * dim * dtype.itemsize, message.packed_rows, dtype)
    if found_bytes is not None:
        layout.place(found_bytes, message.packed_found)
    if places_bytes is not None:
        layout.place(places_bytes, message.packed_places)


@remembering
def _parse_fields(fields: bytes) -> ReplyFields:
    reply = parse_fields(rows_pb2.LookupResponse, fields)
    results = [
        _ResultFields(
            tensor_field(result.packed_rows),
            tensor_field(result.packed_found),
            tensor_field(result.packed_places) if result.HasField("packed_places") else None,
        )
        for result in reply.results[:]
    ]
    return ReplyFields(reply.id, reply.error if reply.error.code else None, results, reply.payload)
