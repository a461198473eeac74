"""The replies to lookups and pushes."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from embedserve.core.dtypes import INT32, Array, DType
from embedserve.core.errors import Error
from embedserve.core.limits import STREAMED_REPLY_BYTES
from embedserve.core.reads import Read, Result, reply_sized
from embedserve.v1 import common_pb2, rows_pb2
from embedserve.wire.messages.bulky import field_header
from embedserve.wire.messages.errors import encode_error
from embedserve.wire.messages.payload import (
    REMEMBERED_BATCHES,
    REMEMBERED_SHAPES,
    WIRE_DTYPES,
    Encoded,
    PayloadLayout,
    parse_fields,
    parser,
)
from embedserve.wire.messages.stencils import KnownStencils, Stencil, back_to_back, is_stencilled
from embedserve.wire.messages.tensors import NO_TENSOR, TensorField, tensor_field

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
            arrays: list[Array] = []
            shapes = [_shape(*each, arrays) for each in zip(reads, results, strict=True)]
            return [_known_layout(request_id, *shapes).pack(arrays)]
        whole = [(index, slice(0, read.row_count)) for index, read in enumerate(reads)]
        return [_encode_pieces(request_id, reads, results, whole, more=False)]
    groups = list(reply_sized(reads, [read.reply_bytes_per_row for read in reads]))
    return [
        _encode_pieces(request_id, reads, results, pieces, more=pieces is not groups[-1])
        for pieces in groups
    ]


def encode_found(reply: Encoded) -> Encoded:
    """A `ContainsResponse`, from the packed reply to its lookup."""
    fields, payload = parse_reply(b"".join(reply))
    mask = fields.results[0].found
    found = np.frombuffer(payload, _BOOL, mask.length, mask.offset)
    return _repeated(rows_pb2.ContainsResponse.FOUND_FIELD_NUMBER, found)


def decode_results(reads: Sequence[Read], reply: ReplyFields, payload: memoryview) -> list[Result]:
    """Views of the packed results of whole reads."""
    results = []
    try:
        for read, (rows_field, found_field, places_field) in zip(reads, reply.results, strict=True):
            row_count, found, places = read.row_count, None, None
            if read.needs_found:
                found = np.ndarray(row_count, _BOOL, payload, found_field.offset)
            if places_field:
                places = np.ndarray(row_count, INT32, payload, places_field.offset)
                row_count = rows_field.length // (read.dim * read.dtype.itemsize)
            rows = np.ndarray((row_count, read.dim), read.dtype, payload, rows_field.offset)
            if rows.nbytes != rows_field.length:
                raise ValueError(f"it has {rows_field.length} bytes of rows, not {rows.nbytes}")
            results.append(Result(rows, found, read.projection_version, places))
    except (ArithmeticError, TypeError, ValueError) as fault:
        raise Error(f"a lookup's reply does not match its request: {fault}") from None
    return results


def around_rows(request_id: int, reads: Sequence[Read]) -> tuple[bytes, bytes]:
    """What a reply has before and after the rows of these reads, if they lie back to back."""
    sizes, rest = [read.row_bytes for read in reads], rows_pb2.LookupResponse(id=request_id)
    spans, header, tail = back_to_back(sizes, rest)
    shapes = [(r.dim, r.dtype, r.projection_version, r.table.published_version) for r in reads]
    return header, _stencil(*shapes).fill(spans) + tail


@lru_cache(REMEMBERED_SHAPES)
def _stencil(*shapes: tuple[int, DType, int, int]) -> Stencil:
    reply = rows_pb2.LookupResponse()
    for index, (dim, dtype, projection_version, published_version) in enumerate(shapes):
        result = reply.results.add(read=index, dim=dim, projection_version=projection_version)
        result.packed_rows.dtype, result.published_version = WIRE_DTYPES[dtype], published_version
    return Stencil(reply, [result.packed_rows for result in reply.results])


@lru_cache(REMEMBERED_SHAPES)
def _known_layout(request_id: int, *shapes: Any) -> PayloadLayout:
    reply, layout = rows_pb2.LookupResponse(id=request_id), PayloadLayout()
    for index, shape in enumerate(shapes):
        _place(shape, reply.results.add(read=index), layout)
    return layout.finish(reply)


def _encode_pieces(
    request_id: int,
    reads: Sequence[Read],
    results: Sequence[Result],
    pieces: Sequence[tuple[int, slice]],
    more: bool,
) -> Encoded:
    """A reply with some rows of some results, each plain or packed as its read was."""
    layout, arrays, fields = PayloadLayout(), list[Array](), Encoded()
    for index, rows in pieces:
        read, result = reads[index], results[index]
        message, numbers = rows_pb2.Result(read=index, first_key=rows.start), Encoded()
        if rows != slice(0, read.row_count):
            result = result.between(rows)
        if read.plain:
            result = result.expanded()
            message.dim, message.projection_version = read.dim, result.projection_version
            message.published_version = read.table.published_version
            numbers += _repeated(message.ROWS_FIELD_NUMBER, result.rows.astype(np.float64))
            numbers += _repeated(message.FOUND_FIELD_NUMBER, result.found)
        else:
            _place(_shape(read, result, arrays), message, layout)
        content = [message.SerializeToString(), *numbers]
        header = field_header(rows_pb2.LookupResponse.RESULTS_FIELD_NUMBER, sum(map(len, content)))
        fields += (header + content[0], *numbers)
    return layout.finish(rows_pb2.LookupResponse(id=request_id, more=more)).pack(arrays) + fields


def _repeated(number: int, array: Array | None) -> Encoded:
    """A field of doubles or of booleans, whose encoding is the array's own bytes."""
    if array is None or not array.size:
        return []
    return [field_header(number, array.nbytes), array.data.cast("B")]


def _shape(read: Read, result: Result, arrays: list[Array]) -> tuple[Any, ...]:
    """All that a result's fields depend on. Its arrays are appended to `arrays`."""
    rows, found_bytes, places_bytes = result.rows, None, None
    arrays.append(rows)
    if result.found is not None:
        arrays.append(result.found)
        found_bytes = result.found.nbytes
    if result.places is not None:
        arrays.append(result.places)
        places_bytes = result.places.nbytes
    versions = result.projection_version, read.table.published_version
    return rows.shape, rows.dtype, found_bytes, places_bytes, versions


def _place(shape: tuple[Any, ...], message: rows_pb2.Result, layout: PayloadLayout) -> None:
    (row_count, dim), dtype, found_bytes, places_bytes, versions = shape
    message.dim, (message.projection_version, message.published_version) = dim, versions
    layout.place(row_count * dim * dtype.itemsize, message.packed_rows, dtype)
    if found_bytes is not None:
        layout.place(found_bytes, message.packed_found)
    if places_bytes is not None:
        layout.place(places_bytes, message.packed_places)


_known_stencils = KnownStencils[Sequence[_ResultFields]]()


@parser
def parse_reply(data: bytes) -> ReplyFields:
    if known := _known_stencils.read(data):
        earlier, spans, _, tail = known
        if not (rest := _reply_fields(parse_fields(rows_pb2.LookupResponse, tail))).results:
            results = [
                _ResultFields(TensorField(offset, length, each.rows.dtype, None), each.found, None)
                for each, offset, length in zip(earlier, spans[::2], spans[1::2], strict=True)
            ]
            return rest._replace(results=results)
    reply = parse_fields(rows_pb2.LookupResponse, data)
    fields = _reply_fields(reply)
    if is_stencilled(reply, len(fields.results), data) and not any(
        result.places for result in fields.results
    ):
        blank = rows_pb2.LookupResponse(results=reply.results)
        stencil = Stencil(blank, [result.packed_rows for result in blank.results])
        _known_stencils.learn(stencil, fields.results, data)
    return fields


def _reply_fields(reply: rows_pb2.LookupResponse) -> ReplyFields:
    results = [
        _ResultFields(
            tensor_field(result.packed_rows),
            tensor_field(result.packed_found) if result.HasField("packed_found") else NO_TENSOR,
            tensor_field(result.packed_places) if result.HasField("packed_places") else None,
        )
        for result in reply.results[:]
    ]
    return ReplyFields(reply.id, reply.error if reply.error.code else None, results, reply.payload)
