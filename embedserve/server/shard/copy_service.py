"""A follower's shard: the one way in for rows, and how old they may be."""

import asyncio
import hmac
import math
import time
from concurrent.futures import ThreadPoolExecutor

from embedserve.core.errors import OutOfOrder, PermissionDenied
from embedserve.engine.copies import Copies
from embedserve.engine.shard import ShardEngine
from embedserve.server.rpc.method import Handler
from embedserve.v1 import changes_pb2 as pb
from embedserve.wire.messages.changes import unpack_rows


class CopyService:
    def __init__(self, engine: ShardEngine, key: str) -> None:
        self._engine, self._copies, self._key = engine, Copies(engine), key.encode()
        self._worker = ThreadPoolExecutor(1, "embedserve-copies")
        self._sequence = 0
        self._current_at = -math.inf

    @property
    def lag_s(self) -> float | None:
        return time.monotonic() - self._current_at if self._current_at > -math.inf else None

    @property
    def has_copy(self) -> bool:
        """An in-memory shard has none until the follower has caught up since it started."""
        return self._engine.storage is not None or self._current_at > -math.inf

    def handlers(self) -> dict[str, Handler]:
        return {"Copy": self._copy}

    async def _copy(self, request: pb.CopyRequest, payload: memoryview) -> pb.CopyResponse:
        if not hmac.compare_digest(request.key.encode(), self._key):
            raise PermissionDenied("only a follower's own gateway writes to its shards")
        await asyncio.wrap_future(self._worker.submit(self._write, request, payload))
        return pb.CopyResponse(now_s=time.monotonic())

    def _write(self, request: pb.CopyRequest, payload: memoryview) -> None:
        if request.sequence <= self._sequence:
            raise OutOfOrder("a later copy has come first")
        self._sequence, copies = request.sequence, self._copies
        for fields in request.tables:
            id_ = fields.table_id
            if fields.begins_reset:
                copies.begin_reset(id_)
            copies.write(id_, *unpack_rows(fields, payload, copies.dim_of(id_)))
            if fields.ends_reset:
                copies.end_reset(id_)
        self._current_at = request.current_at_s if request.HasField("current_at_s") else -math.inf
