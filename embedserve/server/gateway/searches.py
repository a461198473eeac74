"""A top_k through the gateway, which routes it as the Python client would."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

from embedserve.core.deadline import Backoff, Deadline
from embedserve.core.errors import StaleTable, TooStale, Unavailable
from embedserve.core.retrieval import Ranking, Search, merged
from embedserve.routing.searches import rank_shares
from embedserve.server.gateway.coordinator import Coordinator
from embedserve.server.gateway.routes import Routes
from embedserve.server.rpc.retrieval_service import aside_if_heavy

# Long enough for a change of the catalog to reach every shard.
_SETTLING_S = 2.0


class GatewaySearches:
    """A `Searcher`."""

    def __init__(self, coordinator: Coordinator, routes: Routes) -> None:
        self._coordinator, self._routes = coordinator, routes
        self.resolve, self.shard_count = coordinator.resolve, len(coordinator.shards)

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
        routes, split = self._routes, partial(search.shares, self.shard_count)
        shares = await aside_if_heavy(search.listed_keys, split)
        rankings = await rank_shares(routes.runtime, routes.shard_map, shares, deadline)
        results = sum(ranking.keys.size for ranking in rankings)
        return await aside_if_heavy(results, partial(merged, rankings, search.k))
