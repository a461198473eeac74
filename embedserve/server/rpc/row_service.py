"""RowService, which the gateway and the shards serve alike."""

from functools import partial
from typing import Protocol

from embedserve.server.rpc.method import Answer, Deferred, Method, parser_for
from embedserve.v1 import rows_pb2
from embedserve.wire.messages.lookups import LookupFields, lookup_fields, parse_lookup
from embedserve.wire.messages.payload import parse
from embedserve.wire.messages.pushes import parse_push


class RowServer(Protocol):
    """A `deadline` is on the monotonic clock."""

    def push(
        self, request: rows_pb2.PushRequest, payload: memoryview, deadline: float | None
    ) -> Answer:
        """The next push of its stream is not applied before it."""

    def look_up(
        self,
        request: LookupFields,
        payload: memoryview,
        deadline: float | None,
        streamed: bool = True,
    ) -> Answer:
        """Unless `streamed`, the answer is one reply, however large."""

    def scan(
        self, request: rows_pb2.ScanRequest, payload: memoryview, deadline: float | None
    ) -> Answer: ...


def row_methods(server: RowServer) -> list[Method]:
    return [
        Method("Push", parse_push, server.push),
        Method("PushStream", parse_push, server.push),
        Method("Lookup", parse_lookup, partial(server.look_up, streamed=False)),
        Method("LookupStream", parse_lookup, server.look_up),
        Method("Scan", parser_for("Scan"), server.scan),
        Method("Contains", parser_for("Contains"), partial(_contains, server)),
    ]


def _contains(
    server: RowServer,
    request: rows_pb2.ContainsRequest,
    payload: memoryview,
    deadline: float | None,
) -> Answer:
    read = rows_pb2.Read(
        table=request.table, keys=request.keys, packed_keys=request.packed_keys, omit_rows=True
    )
    lookup = lookup_fields(rows_pb2.LookupRequest(reads=[read]))
    return Deferred(_as_found(server.look_up(lookup, payload, deadline, streamed=False)), 0)


async def _as_found(answer: Answer) -> Answer:
    while isinstance(answer, Deferred):
        answer = await answer.answer
    response, masks = parse(rows_pb2.LookupResponse, b"".join(answer[0]))
    result = response.results[0]
    packed = masks[result.packed_found.offset :][: result.packed_found.length]
    return [
        [rows_pb2.ContainsResponse(found=result.found or map(bool, packed)).SerializeToString()]
    ]
