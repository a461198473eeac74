"""A shard's side of the change feed."""

import asyncio

from embedserve.core.deadline import Deadline
from embedserve.core.feed import FeedRequest
from embedserve.core.limits import FEED_PAGE_BYTES, LONGEST_FEED_WAIT_MS
from embedserve.engine.shard import ShardEngine
from embedserve.server.rpc.method import Handler
from embedserve.v1 import changes_pb2 as pb
from embedserve.wire.messages.changes import decode_request, encode_pages
from embedserve.wire.messages.payload import Encoded

# A consumer that waits looks for itself, so that a push has no one to tell.
_LOOK_EVERY_S = 0.005


class ShardFeedService:
    def __init__(self, engine: ShardEngine) -> None:
        self._engine = engine

    def handlers(self) -> dict[str, Handler]:
        return {"ShardChanges": self._changes, "AwaitChanges": self._await_changes}

    async def _changes(self, request: pb.ChangesRequest, _: memoryview) -> Encoded:
        engine = self._engine
        size_bytes = FEED_PAGE_BYTES // engine.settings.shard_count

        def read() -> Encoded:
            requests = decode_request(request)
            with engine.lock:
                self._check_tables(requests)
                pages = engine.feeds.pages(requests, size_bytes, resume=request.resume)
            return encode_pages(pages, pb.ChangesResponse())

        return await asyncio.to_thread(read)

    async def _await_changes(self, request: pb.ChangesRequest, _: memoryview) -> pb.ChangesResponse:
        engine, requests, seen = self._engine, decode_request(request), None
        deadline = Deadline(min(request.wait_ms, LONGEST_FEED_WAIT_MS) / 1000)
        version = engine.store.catalog.version

        def have_news() -> bool:
            with engine.lock:
                self._check_tables(requests)
                return engine.feeds.have_news(requests)

        while deadline.left_s > 0 and engine.store.catalog.version == version:
            if seen != (seen := engine.store.commit_count) and await asyncio.to_thread(have_news):
                break
            await asyncio.sleep(_LOOK_EVERY_S)
        return pb.ChangesResponse()

    def _check_tables(self, requests: list[FeedRequest]) -> None:
        """A table that has yet to arrive here is no missing table."""
        for request in requests:
            self._engine.resolve(request.table)
