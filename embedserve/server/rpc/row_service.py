"""RowService, which the gateway and the shards serve alike."""

from collections.abc import Sequence
from functools import partial
from typing import Protocol

from embedserve.server.rpc.method import Handler
from embedserve.server.rpc.stream import Answer, Later
from embedserve.v1 import rows_pb2
from embedserve.wire.messages.payload import parse


class RowServer(Protocol):
    async def push(self, request: rows_pb2.PushRequest, payload: memoryview) -> Answer:
        """Return once the push has its place in the order, so that the next may be begun."""

    async def look_up(
        self, request: rows_pb2.LookupRequest, payload: memoryview, *, streamed: bool
    ) -> Answer: ...

    async def scan(self, request: rows_pb2.ScanRequest, payload: memoryview) -> Answer: ...


def row_handlers(server: RowServer) -> dict[str, Handler]:
    return {
        "Push": server.push,
        "PushStream": server.push,
        "Lookup": partial(server.look_up, streamed=False),
        "LookupStream": partial(server.look_up, streamed=True),
        "Scan": server.scan,
        "Contains": partial(_contains, server),
    }


def acknowledgement(request: rows_pb2.PushRequest) -> Sequence[bytes]:
    return [rows_pb2.PushResponse(id=request.id).SerializeToString()]


async def _contains(
    server: RowServer, request: rows_pb2.ContainsRequest, payload: memoryview
) -> rows_pb2.ContainsResponse:
    read = rows_pb2.Read(
        table=request.table, keys=request.keys, packed_keys=request.packed_keys, omit_rows=True
    )
    answer = await server.look_up(rows_pb2.LookupRequest(reads=[read]), payload, streamed=False)
    (reply,) = await answer.replies if isinstance(answer, Later) else answer
    response, masks = parse(rows_pb2.LookupResponse, reply)
    result = response.results[0]
    packed = masks[result.packed_found.offset :][: result.packed_found.length]
    return rows_pb2.ContainsResponse(found=result.found or map(bool, packed))
