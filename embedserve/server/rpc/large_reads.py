"""Serves a large lookup in rounds of a few milliseconds each, between which others get in."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from embedserve.core.bags import Bags
from embedserve.core.limits import KIB, MIB
from embedserve.core.reads import Read, Result
from embedserve.server.rpc.method import HEAVY_BYTES
from embedserve.wire.messages.definitions import Resolve
from embedserve.wire.messages.lookups import LookupFields
from embedserve.wire.messages.payload import Encoded
from embedserve.wire.messages.replies import encode_replies

# One round. It must raise if the tables are no longer those of the earlier rounds.
ReadSome: TypeAlias = Callable[[Sequence[Read]], Awaitable[list[Result]]]

# A request with more in its tensors than this is checked on a thread.
LARGE_REQUEST_BYTES = 4 * MIB
# The cost of finding one key, and the fixed cost of one read, in bytes that take as long to move.
_KEY_BYTES, _READ_BYTES = 64, 32 * KIB
_MULTIPLICATIONS_PER_BYTE = 8


def is_light(reads: Sequence[Read]) -> bool:
    """Whether one round will do."""
    return sum(map(_cost_bytes, reads)) <= HEAVY_BYTES


def held_bytes(reads: Sequence[Read]) -> int:
    """What a lookup takes while it is served."""
    return sum([read.counted_bytes for read in reads])


def estimated_bytes(request: LookupFields, resolve: Resolve, max_reply_bytes: int) -> int:
    """About the `held_bytes` of a lookup that is too large to decode on the event loop."""
    reply_bytes = 0
    for fields in request.reads:
        table = resolve(fields.table)
        dim = table.projection(fields.projection).dim if fields.projection else table.dim
        counted = [fields.keys, fields.bags.offsets] if fields.bags else [fields.keys]
        row_count = max(each.length // 8 + each.plain_count for each in counted)
        reply_bytes += row_count * (1 if fields.omit_rows else dim * (8 if fields.is_plain else 4))
    return min(reply_bytes, max_reply_bytes) + min(request.tensor_bytes, max_reply_bytes)


async def decoded(request: LookupFields, decode: Callable[[], list[Read]]) -> list[Read]:
    is_large = request.tensor_bytes > LARGE_REQUEST_BYTES
    return await asyncio.to_thread(decode) if is_large else decode()


async def replies_to(
    request_id: int, reads: Sequence[Read], read_some: ReadSome, *, streamed: bool
) -> list[Encoded]:
    if is_light(reads):
        return encode_replies(request_id, reads, await read_some(reads), streamed=streamed)
    results: list[Result] = []
    light: list[Read] = []
    room_bytes = HEAVY_BYTES
    for read in reads:
        cost_bytes = _cost_bytes(read)
        if light and cost_bytes > room_bytes:
            results += await read_some(light)
            light, room_bytes = [], HEAVY_BYTES
        if cost_bytes <= room_bytes:
            light.append(read)
            room_bytes -= cost_bytes
        elif read.bags is None:
            results.append(await _read_keys(read, read_some))
        else:
            results.append(await _read_bags(read, read.bags, read_some))
    if light:
        results += await read_some(light)
    return await asyncio.to_thread(encode_replies, request_id, reads, results, streamed=streamed)


async def _read_keys(read: Read, read_some: ReadSome) -> Result:
    whole, step = read.empty_result(), _keys_per_round(read)
    for start in range(0, read.row_count, step):
        rows = slice(start, min(start + step, read.row_count))
        part = (await read_some([read.between(rows)]))[0].expanded()
        whole.rows[rows] = part.rows
        if whole.found is not None:
            whole.found[rows] = part.found
    read.check_found(whole.found)
    return whole


async def _read_bags(read: Read, bags: Bags, read_some: ReadSome) -> Result:
    whole, step, start = read.empty_result(), _keys_per_round(read), 0
    while start < len(bags):
        fitting = int(bags.offsets.searchsorted(bags.offsets[start] + step, "right")) - 1
        rows = slice(start, max(start + 1, min(fitting, start + step)))
        some = replace(read.between(rows), mean=read.mean)
        if fitting > start:
            whole.rows[rows] = (await read_some([some]))[0].rows
        else:
            whole.rows[rows] = (await _read_one_bag(some, read_some)).rows
        start = rows.stop
    return whole


async def _read_one_bag(read: Read, read_some: ReadSome) -> Result:
    """Its rows are added in order, since sums of its parts would round differently."""
    assert read.bags is not None
    total, step, weights = read.empty_result(), _keys_per_round(read), read.bags.weights
    for start in range(0, len(read.keys), step):
        keys = slice(start, start + step)
        some = replace(read, keys=read.keys[keys], bags=None, mean=False)
        rows = (await read_some([some]))[0].expanded().rows
        part = Bags(np.array([0, len(rows)]), None if weights is None else weights[keys])
        await asyncio.to_thread(part.sum_in_order, rows, total.rows)
    read.divide_sums(total.rows)
    return total


def _keys_per_round(read: Read) -> int:
    return max(1, (HEAVY_BYTES - _READ_BYTES) // _bytes_per_key(read))


def _cost_bytes(read: Read) -> int:
    return _READ_BYTES + max(len(read.keys), read.row_count) * _bytes_per_key(read)


def _bytes_per_key(read: Read) -> int:
    table, cost_bytes = read.table, _KEY_BYTES + read.bytes_per_row
    if read.projection and table.initializer and read.missing == "initial":
        # A key without a row has its whole initial row made, and then multiplied.
        cost_bytes += table.dim * (4 + read.dim // _MULTIPLICATIONS_PER_BYTE)
    return cost_bytes
