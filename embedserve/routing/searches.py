"""Asks every shard for its part of a top_k, for the client and the gateway."""

from collections.abc import Sequence
from functools import partial

from embedserve.core.retrieval import Ranking, Search
from embedserve.routing.collector import ReplyCollector
from embedserve.routing.reads import read_failure
from embedserve.routing.shard_map import ShardMap
from embedserve.wire.runtime.interface import Runtime


async def rank_shares(
    runtime: Runtime, shard_map: ShardMap, shares: Sequence[Search], deadline: float | None
) -> list[Ranking]:
    """One attempt, with a share for each endpoint. The first failure ends the wait.

    All shares name one version of the table, so no answer mixes two. `deadline` is monotonic.
    """
    ended = runtime.promise()
    collector = ReplyCollector(len(shares), lambda error: ended.set(error or True), True)
    with runtime.lock:
        for shard, (endpoint, share) in enumerate(zip(shard_map.endpoints, shares, strict=True)):
            endpoint.top_k(share, deadline, partial(collector.add, shard))
    if (outcome := await ended.wait(deadline)) is not True:
        raise read_failure(outcome, shares[0].table)
    return list(collector.answers.values())
