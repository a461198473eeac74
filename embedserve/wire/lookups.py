"""Lookup requests and their replies."""

from collections.abc import Iterator, Sequence

import numpy as np

from embedserve.core.bags import as_bags
from embedserve.core.errors import InvalidArgument, ResourceExhausted
from embedserve.core.inputs import as_keys
from embedserve.core.limits import MAX_REPLY_BYTES
from embedserve.core.reads import Missing, Read, Result, reply_sized
from embedserve.v1 import rows_pb2
from embedserve.wire.definitions import Resolve, decode_ref, refer_to
from embedserve.wire.payload import Packer, unpack
from embedserve.wire.tensors import check_batch_count, decode_bags, decode_keys, encode_bags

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
_BOOL = np.dtype(np.bool_)


def encode_lookup(request_id: int, reads: Sequence[Read], timeout_ms: int = 0) -> bytes:
    request, packer = rows_pb2.LookupRequest(id=request_id, timeout_ms=timeout_ms), Packer()
    for read in reads:
        message = request.reads.add(
            missing=_TO_WIRE[read.missing],
            projection=read.projection,
            with_found=read.with_found,
            omit_rows=read.omit_rows,
        )
        refer_to(read.table, message.table)
        packer.add(read.keys, message.packed_keys)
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
    check_batch_count(request.reads)
    reads, reply_bytes = [], 0
    for message in request.reads:
        table = resolve(decode_ref(message.table))
        if message.missing not in _MISSING:
            raise InvalidArgument(f"{table}: there is no choice {message.missing} for missing keys")
        read = Read(
            table,
            as_keys(table, decode_keys(table, payload, message)),
            _MISSING[message.missing],
            message.projection,
            message.with_found,
            message.omit_rows,
        )
        if message.HasField("bags"):
            given, mode = (
                decode_bags(table, payload, message.bags),
                "mean" if message.mean else "sum",
            )
            read = read.pooled(
                as_bags(table, read.keys.shape, *given, mode=mode), mean=message.mean
            )
        elif message.mean:
            raise InvalidArgument(f"{table}: a mean needs bags")
        reads.append(read)
        reply_bytes += max(read.touched_bytes, read.row_count * _row_bytes(read, message))
        if reply_bytes > max_bytes:
            raise ResourceExhausted(
                f"{table}: the rows asked for are over the max_reply_bytes of {max_bytes}; "
                "ask for fewer keys",
                limit="max_reply_bytes",
            )
    return reads


def encode_replies(
    request: rows_pb2.LookupRequest,
    reads: Sequence[Read],
    results: Sequence[Result],
    *,
    streamed: bool,
) -> Iterator[bytes]:
    """One reply, or on a stream as many as keep each under the size that any client accepts."""
    replies = [[(index, slice(0, None)) for index in range(len(reads))]]
    if streamed:
        replies = list(reply_sized(reads, list(map(_row_bytes, reads, request.reads))))
    for pieces in replies:
        reply = rows_pb2.LookupResponse(id=request.id, more=pieces is not replies[-1])
        packer = Packer()
        for index, keys in pieces:
            message = reply.results.add(read=index, first_key=keys.start)
            plain = _is_plain(request.reads[index])
            _encode_result(results[index], keys, message, None if plain else packer)
        yield packer.serialize(reply)


def decode_result(read: Read, message: rows_pb2.Result, payload: memoryview) -> Result:
    """Views of the packed result of a whole read."""
    rows = unpack(payload, message.packed_rows, read.dtype, "rows")
    found = unpack(payload, message.packed_found, _BOOL, "found") if read.needs_found else None
    return Result(rows.reshape(read.row_count, message.dim), found, message.projection_version)


def _encode_result(
    result: Result, keys: slice, message: rows_pb2.Result, packer: Packer | None
) -> None:
    message.dim, message.projection_version = result.rows.shape[1], result.projection_version
    if packer:
        packer.add(result.rows[keys], message.packed_rows, typed=True)
        if result.found is not None:
            packer.add(result.found[keys], message.packed_found)
    else:
        message.rows.extend(result.rows[keys].astype(np.float64).ravel().tolist())
        if result.found is not None:
            message.found.extend(result.found[keys].tolist())


def _row_bytes(read: Read, message: rows_pb2.Read) -> int:
    return max(8, 8 * read.dim + 1) if _is_plain(message) else read.bytes_a_row


def _is_plain(message: rows_pb2.Read) -> bool:
    return not message.HasField("packed_keys")
