"""RetrievalService, which the gateway and the shards serve alike."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Protocol, TypeVar

from embedserve.core.definition import TableDefinition, TableRef
from embedserve.core.errors import ResourceExhausted
from embedserve.core.limits import Limits
from embedserve.core.retrieval import RESULT_BYTES, Ranking, Search
from embedserve.server.rpc.method import Answer, Deferred, Method, parser_for
from embedserve.v1.retrieval_pb2 import TopKRequest
from embedserve.wire.messages.definitions import decode_ref
from embedserve.wire.messages.retrieval import decode_search, encode_ranking, measure_search

T = TypeVar("T")

# Work on more numbers than this is kept off the event loop.
_LIGHT_NUMBERS = 16_384


class Searcher(Protocol):
    shard_count: int  # whose results it holds at once

    def resolve(self, ref: TableRef) -> TableDefinition: ...

    async def find(
        self, decode: Callable[[], Awaitable[Search]], deadline: float | None
    ) -> tuple[Search, Ranking]:
        """`decode` gives the search at its table's present version. `deadline` is monotonic."""


def retrieval_methods(searcher: Searcher, limits: Limits) -> list[Method]:
    handle = partial(_top_k, searcher, limits)
    return [Method(name, parser_for(name), handle) for name in ("TopK", "TopKStream")]


async def aside_if_heavy(numbers: int, work: Callable[[], T]) -> T:
    """`work()`, on a thread if `numbers` is too many for the event loop."""
    return work() if numbers <= _LIGHT_NUMBERS else await asyncio.to_thread(work)


def _top_k(
    searcher: Searcher,
    limits: Limits,
    request: TopKRequest,
    payload: memoryview,
    deadline: float | None,
) -> Answer:
    table = searcher.resolve(decode_ref(request.table))
    results, numbers = measure_search(request, table)
    if (reply_bytes := results * RESULT_BYTES) > limits.max_reply_bytes:
        raise ResourceExhausted(
            f"{table}: the results may take {reply_bytes} bytes, and max_reply_bytes is "
            f"{limits.max_reply_bytes}; ask for fewer",
            limit="max_reply_bytes",
        )

    async def answer() -> Answer:
        decode = partial(decode_search, request, payload, searcher.resolve)
        found = await searcher.find(partial(aside_if_heavy, numbers, decode), deadline)
        return [await aside_if_heavy(results, partial(encode_ranking, request, *found))]

    # Each shard's results are held as received, and twice more while they are merged.
    return Deferred(answer(), 0, searcher.shard_count * (3 * reply_bytes + 8 * numbers))
