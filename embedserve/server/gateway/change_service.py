"""ChangeService: asks every shard for its changes, and joins their pages and their cursors."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import TypeAlias

import numpy as np

from embedserve.core.catalog import Catalog
from embedserve.core.errors import Error, InvalidArgument, StaleTable, Unavailable
from embedserve.core.feed import CURSOR_SEPARATOR, Change, FeedCursor, FeedPage, FeedRequest
from embedserve.core.limits import LONGEST_FEED_WAIT_MS, MAX_BATCHES_PER_MESSAGE, MAX_FEED_PAGES
from embedserve.server.gateway.coordinator import Coordinator
from embedserve.server.gateway.erasure import Erasure
from embedserve.server.gateway.follower import Follower
from embedserve.server.rpc.method import Handler
from embedserve.v1 import changes_pb2 as pb
from embedserve.wire.messages.changes import (
    decode_pages,
    decode_request,
    encode_matrix,
    encode_pages,
    encode_request,
)
from embedserve.wire.messages.definitions import decode_ref
from embedserve.wire.messages.payload import Encoded, parse

# Takes a shard's id, a method's name and the request, and gives the response.
CallShard: TypeAlias = Callable[[int, str, bytes], Awaitable[bytes]]


class ChangeService:
    """`counts` has the "rows" and the "resets" that it has sent."""

    def __init__(
        self,
        coordinator: Coordinator,
        erasure: Erasure,
        call_shard: CallShard,
        follower: Follower | None,
    ) -> None:
        self._coordinator, self._erasure, self._call_shard = coordinator, erasure, call_shard
        self._follower, self._shards = follower, range(len(coordinator.shards))
        self._turns = asyncio.Semaphore(MAX_FEED_PAGES)
        self.counts: Counter[str] = Counter()

    def handlers(self) -> dict[str, Handler]:
        return {"Changes": self._changes, "GetMatrix": self._matrix}

    async def _changes(self, message: pb.ChangesRequest, _: memoryview) -> Encoded:
        arrival = time.monotonic()
        if message.wait_ms > LONGEST_FEED_WAIT_MS:
            raise InvalidArgument(
                f"wait_ms is at most {LONGEST_FEED_WAIT_MS}; got {message.wait_ms}"
            )
        table_count = len(self._coordinator.catalog.tables)
        if len(message.tables) > max(MAX_BATCHES_PER_MESSAGE, table_count):
            raise InvalidArgument(f"a request names {len(message.tables)} tables, more than exist")
        requests = decode_request(message)
        if message.wait_ms:
            await self._wait(self._pinned(self._coordinator.catalog, requests), message.wait_ms)
        async with self._turns:
            return await self._page(requests, message.resume, arrival)

    async def _page(self, requests: Sequence[FeedRequest], resume: bool, arrival: float) -> Encoded:
        # These fields come before the rows, so that none says more than the rows hold.
        catalog, follower = self._coordinator.catalog, self._follower
        lag_s = follower.lag_s if follower else 0.0
        response = pb.ChangesResponse(
            catalog_version=catalog.version,
            purge_id=follower.applied_purge_id if follower else self._erasure.purge_id,
            waited_ms=int(1000 * (time.monotonic() - arrival)),
            lag_s=math.inf if lag_s is None else lag_s,
        )
        pinned = self._pinned(catalog, requests)
        try:
            pages = await self._read(pinned, resume)
        except StaleTable as error:  # the version was this gateway's choice, not the caller's
            raise Unavailable(f"a table changed while its changes were read: {error}") from None
        for change, _caught_up in pages:
            self.counts.update({"rows": len(change.keys), "resets": change.reset} if change else {})
        return encode_pages(pages, response)

    async def _matrix(self, request: pb.GetMatrixRequest, _: memoryview) -> Encoded:
        table = self._coordinator.resolve(decode_ref(request.table))
        projection = table.projection(request.projection)
        matrix = self._coordinator.matrices_of(table)[projection.name]
        return encode_matrix(matrix, projection.version)

    def _pinned(self, catalog: Catalog, requests: Sequence[FeedRequest]) -> list[FeedRequest]:
        """All shards are asked for one version of each table, so that no page mixes two."""
        pinned: dict[tuple[int, str], FeedRequest] = {}
        for request in requests:
            table = catalog.resolve(request.table)
            if (table.id, request.projection) in pinned:
                raise InvalidArgument(f"{table} is named twice in one request for changes")
            if request.restored_version not in (None, table.restored_version):
                raise StaleTable(f"the rows of {table} have been replaced")
            if request.cursor and request.cursor.count(CURSOR_SEPARATOR) + 1 != len(self._shards):
                FeedCursor.parse(request.cursor.partition(CURSOR_SEPARATOR)[0])  # is it one at all?
                request = request._replace(cursor="")
            pinned[table.id, request.projection] = request._replace(table=table.ref)
        return list(pinned.values())

    async def _wait(self, requests: Sequence[FeedRequest], wait_ms: int) -> None:
        async def wait_for(shard: int) -> None:
            request = encode_request(_shares(requests, shard), wait_ms=wait_ms)
            with suppress(Error):  # the read that follows will meet it again, if it lasts
                await self._call_shard(shard, "AwaitChanges", request.SerializeToString())

        waits = [asyncio.create_task(wait_for(shard)) for shard in self._shards]
        try:
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for wait in waits:
                wait.cancel()

    async def _read(self, requests: Sequence[FeedRequest], resume: bool) -> list[FeedPage]:
        """A reset on one shard makes the consumer forget all rows, so all shards begin again."""
        while True:
            answers = await asyncio.gather(*(self._ask(s, requests, resume) for s in self._shards))
            by_table = list(zip(*answers, strict=True))
            again = [
                request._replace(cursor="")
                if any(page.change and page.change.reset for page in pages)
                else request
                for request, pages in zip(requests, by_table, strict=True)
            ]
            if again == requests:
                return list(map(_joined, requests, by_table))
            requests = again

    async def _ask(
        self, shard: int, requests: Sequence[FeedRequest], resume: bool
    ) -> list[FeedPage]:
        request = encode_request(_shares(requests, shard), resume=resume).SerializeToString()
        reply = await self._call_shard(shard, "ShardChanges", request)
        return decode_pages(*parse(pb.ChangesResponse, reply), len(requests))


def _shares(requests: Sequence[FeedRequest], shard: int) -> list[FeedRequest]:
    return [
        each._replace(cursor=each.cursor.split(CURSOR_SEPARATOR)[shard]) if each.cursor else each
        for each in requests
    ]


def _joined(request: FeedRequest, pages: Sequence[FeedPage]) -> FeedPage:
    """One table's page, from those of all shards."""
    changes = [page.change for page in pages if page.change]
    caught_up = all(page.caught_up for page in pages)
    if not changes or len(pages) == 1:
        return pages[0]
    given = request.cursor.split(CURSOR_SEPARATOR)
    cursors = (page.change.cursor if page.change else given[i] for i, page in enumerate(pages))
    arrays = zip(*((each.keys, each.rows, each.deleted) for each in changes), strict=True)
    keys, rows, deleted = map(np.concatenate, arrays)
    change = Change(not request.cursor, keys, rows, deleted, CURSOR_SEPARATOR.join(cursors))
    return FeedPage(change, caught_up)
