"""RowService, which the gateway and the shards serve alike."""

from collections.abc import Awaitable
from functools import partial
from typing import Protocol

from embedserve.server.rpc.method import Answer, Deferred, Method, parser_for
from embedserve.v1 import rows_pb2
from embedserve.wire.messages.lookups import (
    LookupFields,
    contains_fields,
    lookup_fields,
    parse_lookup,
)
from embedserve.wire.messages.pushes import PushFields, parse_push, push_fields
from embedserve.wire.messages.replies import encode_found


class RowServer(Protocol):
    """A `deadline` is on the monotonic clock."""

    def push(self, request: PushFields, payload: memoryview, deadline: float | None) -> Answer:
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
        Method("Push", parse_push, server.push, push_fields),
        Method("PushStream", parse_push, server.push, push_fields),
        Method("Lookup", parse_lookup, partial(server.look_up, streamed=False), lookup_fields),
        Method("LookupStream", parse_lookup, server.look_up, lookup_fields),
        Method("Scan", parser_for("Scan"), server.scan),
        Method("Contains", parser_for("Contains"), partial(_contains, server)),
    ]


def _contains(
    server: RowServer,
    request: rows_pb2.ContainsRequest,
    payload: memoryview,
    deadline: float | None,
) -> Answer:
    return _as_found(server.look_up(contains_fields(request), payload, deadline, streamed=False))


def _as_found(answer: Answer) -> Answer:
    async def later(awaited: Awaitable[Answer]) -> Answer:
        return _as_found(await awaited)

    if isinstance(answer, Deferred):
        return answer._replace(answer=later(answer.answer))
    return [encode_found(answer[0])]
