"""A top_k over all shards: all are asked for one version of the table, and their best merged."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from functools import partial
from typing import Any, TypeAlias

from embedserve.core.deadline import Backoff, Deadline, as_timeout_ms
from embedserve.core.errors import StaleTable, TooStale, Unavailable
from embedserve.core.limits import LONGEST_WAIT_S
from embedserve.core.retrieval import Ranking, Search, merged
from embedserve.server.gateway.coordinator import Coordinator
from embedserve.server.gateway.routes import Routes
from embedserve.server.rpc.retrieval_service import aside_if_heavy
from embedserve.v1.retrieval_pb2 import TopKResponse
from embedserve.wire.addresses import PATHS
from embedserve.wire.messages.payload import parse
from embedserve.wire.messages.retrieval import decode_ranking, encode_search

# Searches one shard, by a deadline on the monotonic clock.
RankShard: TypeAlias = Callable[[Search, float | None], Coroutine[Any, Any, Ranking]]

# Long enough for a change of the catalog to reach every shard.
_SETTLING_S = 2.0


class GatewaySearches:
    """A `Searcher`. `shards` are in order."""

    def __init__(self, coordinator: Coordinator, shards: Sequence[RankShard]) -> None:
        self._coordinator, self._shards = coordinator, shards
        self.resolve, self.shard_count = coordinator.resolve, len(shards)

    @classmethod
    def over(cls, coordinator: Coordinator, routes: Routes) -> "GatewaySearches":
        shards = range(len(coordinator.shards))
        return cls(coordinator, [partial(_call_shard, routes, shard) for shard in shards])

    async def find(
        self, decode: Callable[[], Awaitable[Search]], deadline: float | None
    ) -> tuple[Search, Ranking]:
        settling, backoff = None, Backoff()
        while True:
            search = await decode()
            try:
                return search, await self._rank(search, deadline)
            except TooStale:  # at once, so that the caller can ask another server
                raise
            except (StaleTable, Unavailable):
                settling = settling or Deadline(_SETTLING_S)
                pause_s = backoff.next_pause_s(settling.left_s)
                if pause_s is None or not self._coordinator.shards.all_up:
                    raise
            await asyncio.sleep(pause_s)

    async def _rank(self, search: Search, deadline: float | None) -> Ranking:
        count = self.shard_count
        listed = sum(len(lists.keys) for lists in (search.exclude, search.among) if lists)

        async def rank_share(shard: int) -> Ranking:
            share = await aside_if_heavy(listed, partial(search.share_of, shard, count))
            return await self._shards[shard](share, deadline)

        calls = [asyncio.create_task(rank_share(shard)) for shard in range(count)]
        try:
            rankings = await asyncio.gather(*calls)
        finally:  # after one has failed, the others' work is in vain
            for call in calls:
                call.cancel()
        results = sum(ranking.keys.size for ranking in rankings)
        return await aside_if_heavy(results, partial(merged, rankings, search.k))


async def _call_shard(
    routes: Routes, shard: int, search: Search, deadline: float | None
) -> Ranking:
    timeout_s = LONGEST_WAIT_S if deadline is None else as_timeout_ms(deadline) / 1000
    request = encode_search(search, search.table.ref, 0)
    response = await routes.channel(shard).call(PATHS["TopK"], request, timeout_s)
    return decode_ranking(*parse(TopKResponse, response), len(search.queries))
