"""Lookup requests and their replies."""

from collections.abc import Sequence

import numpy as np

from embedserve.core.bags import as_bags
from embedserve.core.definition import TableDefinition
from embedserve.core.dtypes import INT32
from embedserve.core.errors import Error, InvalidArgument, ResourceExhausted
from embedserve.core.inputs import as_keys
from embedserve.core.limits import MAX_REPLY_BYTES, STREAMED_REPLY_BYTES
from embedserve.core.reads import Missing, Read, Result, reply_sized
from embedserve.v1 import rows_pb2
from embedserve.wire.messages.definitions import Resolve, decode_ref, refer_to
from embedserve.wire.messages.payload import Packer, unpack
from embedserve.wire.messages.tensors import (
    check_batch_count,
    decode_bags,
    decode_keys,
    encode_bags,
)

_TO_WIRE = {
    "zeros": rows_pb2.MISSING_ZEROS,
    "error": rows_pb2.MISSING_ERROR,
}
_MISSING: dict[int, Missing] = {
    rows_pb2.MISSING_UNSPECIFIED: "initial",
    rows_pb2.MISSING_INITIAL: "initial",
    rows_pb2.MISSING_ZEROS: "zeros",
    rows_pb2.MISSING_ERROR: "error",
}
_BOOL = np.dtype(np.bool_)


def encode_lookup(request_id: int, reads: Sequence[Read], timeout_ms: int = 0) -> bytes:
    request, packer = rows_pb2.LookupRequest(id=request_id, timeout_ms=timeout_ms), Packer()
    for read in reads:
        message = request.reads.add(allow_places=read.allows_places)
        refer_to(read.table, message.table)
        packer.add(read.keys, message.packed_keys)
        if read.missing != "initial":
            message.missing = _TO_WIRE[read.missing]
        if read.projection:
            message.projection = read.projection
        if read.needs_found:
            message.with_found, message.omit_rows = read.with_found, read.omit_rows
        if read.bags is not None:
            encode_bags(read.bags, message.bags, packer)
            message.mean = read.mean
    return packer.serialize(request)


def decode_lookup(
    request: rows_pb2.LookupRequest,
    payload: memoryview,
    resolve: Resolve,
    max_bytes: int = MAX_REPLY_BYTES,
) -> list[Read]:
    """The reads, checked whole, and with them the size of their reply."""
    messages, reads, reply_bytes = request.reads, [], 0
    check_batch_count(messages)
    for message in messages[:]:  # a list, since the container's iterator ends with an exception
        read = _decode_read(message, payload, resolve(decode_ref(message.table)))
        reads.append(read)
        reply_bytes += max(read.touched_bytes, read.row_count * _row_bytes(read))
        if reply_bytes > max_bytes:
            raise ResourceExhausted(
                f"{read.table}: the rows asked for are over the max_reply_bytes of {max_bytes}; "
                "ask for fewer keys",
                limit="max_reply_bytes",
            )
    return reads


def encode_replies(
    request_id: int, reads: Sequence[Read], results: Sequence[Result], *, streamed: bool
) -> list[bytes]:
    """One reply, or on a stream as many as keep each under the size that any client accepts."""
    size_bytes = 0
    for read in reads:
        size_bytes += read.row_count * _row_bytes(read)
    if not streamed or size_bytes <= STREAMED_REPLY_BYTES:
        reply, packer = rows_pb2.LookupResponse(id=request_id), Packer()
        for index, read in enumerate(reads):
            _encode_result(read, results[index], reply.results.add(read=index), packer)
        return [packer.serialize(reply)]
    replies = []
    groups = list(reply_sized(reads, list(map(_row_bytes, reads))))
    for pieces in groups:
        reply = rows_pb2.LookupResponse(id=request_id, more=pieces is not groups[-1])
        packer = Packer()
        for index, rows in pieces:
            message = reply.results.add(read=index, first_key=rows.start)
            _encode_result(reads[index], results[index].between(rows), message, packer)
        replies.append(packer.serialize(reply))
    return replies


def decode_results(
    reads: Sequence[Read], reply: rows_pb2.LookupResponse, payload: memoryview
) -> list[Result]:
    """Views of the packed results of whole reads."""
    try:
        pairs = zip(reads, reply.results[:], strict=True)
        return [_decode_result(read, message, payload) for read, message in pairs]
    except ValueError as fault:
        raise Error(f"a lookup's reply does not match its request: {fault}") from None


def _decode_read(message: rows_pb2.Read, payload: memoryview, table: TableDefinition) -> Read:
    missing = _MISSING.get(message.missing)
    if missing is None:
        raise InvalidArgument(f"{table}: there is no choice {message.missing} for missing keys")
    keys, bags, mean = as_keys(table, decode_keys(table, payload, message)), None, message.mean
    if message.HasField("bags"):
        given = decode_bags(table, payload, message.bags)
        bags = as_bags(table, keys.shape, *given, mode="mean" if mean else "sum")
    elif mean:
        raise InvalidArgument(f"{table}: a mean needs bags")
    plain = not message.HasField("packed_keys")
    return Read(
        table,
        keys,
        missing,
        message.projection,
        with_found=message.with_found,
        omit_rows=message.omit_rows,
        bags=bags,
        mean=mean,
        allows_places=message.allow_places and not plain,
        plain=plain,
    )


def _decode_result(read: Read, message: rows_pb2.Result, payload: memoryview) -> Result:
    table, row_count, found, places = read.table, read.row_count, None, None
    if read.needs_found:
        found = unpack(payload, message.packed_found, _BOOL, table, "found").reshape(row_count)
    if message.HasField("packed_places"):
        places = unpack(payload, message.packed_places, INT32, table, "places").reshape(row_count)
        row_count = -1
    rows = unpack(payload, message.packed_rows, read.dtype, table, "rows")
    return Result(rows.reshape(row_count, read.dim), found, read.projection_version, places)


def _encode_result(read: Read, result: Result, message: rows_pb2.Result, packer: Packer) -> None:
    message.dim, message.projection_version = read.dim, result.projection_version
    if read.plain:
        message.rows.extend(result.rows.astype(np.float64).ravel().tolist())
        if result.found is not None:
            message.found.extend(result.found.tolist())
    else:
        packer.add(result.rows, message.packed_rows, typed=True)
        if result.found is not None:
            packer.add(result.found, message.packed_found)
        if result.places is not None:
            packer.add(result.places, message.packed_places)


def _row_bytes(read: Read) -> int:
    return max(8, 8 * read.dim + 1) if read.plain else read.bytes_per_row
