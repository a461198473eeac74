"""A follower's calls to its primary. Each is tried once."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import NamedTuple, TypeVar

from google.protobuf.message import Message

from embedserve.core.catalog import Catalog, Matrices
from embedserve.core.definition import Projection, TableDefinition
from embedserve.core.dtypes import Array
from embedserve.core.errors import DataLoss, FailedPrecondition, StaleTable
from embedserve.core.feed import FeedPage, FeedRequest
from embedserve.v1 import changes_pb2, cluster_pb2, tables_pb2
from embedserve.wire.addresses import PATHS, Address
from embedserve.wire.credentials import Credentials
from embedserve.wire.messages.changes import decode_matrix, decode_pages, encode_request
from embedserve.wire.messages.definitions import decode_table
from embedserve.wire.messages.payload import parse
from embedserve.wire.runtime.event_loop import LoopRuntime

M = TypeVar("M", bound=Message)

_TIMEOUT_S = 30.0
# It is also about the lag that an idle follower reports.
_WAIT_MS = 100


@dataclass
class View:
    """The followed tables in the primary's catalog `version`, which it had at `current_at`.

    `instance` names the present run of its shard 0.
    """

    version: int
    tables: list[TableDefinition]
    matrices: Matrices
    current_at: float
    instance: str


class Reply(NamedTuple):
    """The pages are no older than `read_at`, on this process's monotonic clock.

    That takes in the lag of a primary that is itself a follower, and is -inf if that is unknown.
    """

    pages: list[FeedPage]
    catalog_version: int
    purge_id: int
    read_at: float


class Primary:
    """Without `patterns`, all tables are followed."""

    def __init__(self, address: Address, credentials: Credentials, patterns: Sequence[str]) -> None:
        self.address, self.patterns = address, patterns
        self._channel = LoopRuntime(credentials).channel(address)
        self._asking_since = math.inf

    @property
    def silent_s(self) -> float:
        """For how long it has been called without giving a page."""
        return max(0.0, time.monotonic() - self._asking_since)

    async def view(
        self, local: Catalog, local_matrices: Matrices, own_instance: str, checked_instance: str
    ) -> View:
        """`own_instance` is of our shard 0. `local` has been checked against `checked_instance`.

        From that one, it fetches only the matrices that `local` lacks. Another may have come back
        from a backup or a failover, and given a known version to a different matrix.
        """
        shard_map, _ = await self._call("GetShardMap", b"", cluster_pb2.GetShardMapResponse)
        if "changes" not in shard_map.capabilities:
            raise FailedPrecondition("it is too old to be followed; upgrade it")
        if (instance := shard_map.shards[0].instance) == own_instance:
            raise FailedPrecondition("that is this server's own address")
        asked_at = -math.inf if shard_map.primary else time.monotonic()
        listed, _ = await self._call("ListTables", b"", tables_pb2.ListTablesResponse)
        if local.visible and not listed.catalog_version:  # ours may be the only copy that is left
            raise DataLoss("it has never had a table, so this server keeps its own until it has")
        tables = [decode_table(table) for table in listed.tables if self._follows(table.name)]
        matrices = {}
        for table in tables:
            known = local.by_id[table.id].projections if table.id in local.by_id else ()
            for projection in table.projections:
                key = table.id, projection.name
                is_known = projection in known and instance == checked_instance
                matrices[key] = (
                    local_matrices[key] if is_known else await self._matrix(table, projection)
                )
        return View(listed.catalog_version, tables, matrices, asked_at, instance)

    async def changes(self, requests: Sequence[FeedRequest], *, wait: bool, resume: bool) -> Reply:
        request = encode_request(requests, wait_ms=_WAIT_MS * wait, resume=resume)
        asked_at = time.monotonic()
        reply, payload = await self._call(
            "Changes", request.SerializeToString(), changes_pb2.ChangesResponse
        )
        self._asking_since = math.inf
        read_at = min(asked_at + reply.waited_ms / 1000, time.monotonic()) - reply.lag_s
        pages = decode_pages(reply, payload, len(requests))
        return Reply(pages, reply.catalog_version, reply.purge_id, read_at)

    async def close(self) -> None:
        await self._channel.close()

    def _follows(self, name: str) -> bool:
        return not self.patterns or any(
            name == pattern or fnmatchcase(name, pattern) for pattern in self.patterns
        )

    async def _matrix(self, table: TableDefinition, projection: Projection) -> Array:
        request = changes_pb2.GetMatrixRequest(table={"id": table.id}, projection=projection.name)
        kind = changes_pb2.GetMatrixResponse
        reply, payload = await self._call("GetMatrix", request.SerializeToString(), kind)
        if reply.version != projection.version:
            raise StaleTable(f"the projection {projection.name!r} of {table} has been replaced")
        return decode_matrix(reply, payload, table.dim, table.numpy_dtype)

    async def _call(self, method: str, request: bytes, response: type[M]) -> tuple[M, memoryview]:
        self._asking_since = min(self._asking_since, time.monotonic())
        return parse(response, await self._channel.call(PATHS[method], request, _TIMEOUT_S))
