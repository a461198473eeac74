"""One RPC's way in and out: who may call it, whether there is room, and how it fails."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any, NoReturn, TypeAlias

import grpc
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from embedserve.core.errors import (
    Error,
    Internal,
    InvalidArgument,
    Overloaded,
    ResourceExhausted,
    Unavailable,
)
from embedserve.core.limits import Limits
from embedserve.server.metrics.requests import RequestMetrics
from embedserve.server.rpc import budget as admission
from embedserve.server.rpc.budget import Budget
from embedserve.server.rpc.stream import OVERHEAD_BYTES, Answer, Later, Stream
from embedserve.server.rpc.tokens import Tokens
from embedserve.wire.addresses import SHARD_INSTANCE_KEY
from embedserve.wire.credentials import AUTHORIZATION_KEY
from embedserve.wire.messages.errors import as_status, encode_error
from embedserve.wire.messages.payload import parse

# Takes the request and its payload. Unary methods may answer with a message.
Handler: TypeAlias = Callable[[Any, memoryview], Awaitable[Answer | Message]]

_UNREAD_S = 1.0
_log = logging.getLogger(__name__)


class Door:
    """What all methods of one server share. A shard's knows which `instance` it is."""

    def __init__(
        self, tokens: Tokens, limits: Limits, metrics: RequestMetrics, instance: str = ""
    ) -> None:
        self.tokens, self.limits, self.metrics, self.instance = tokens, limits, metrics, instance
        self.calls = Budget("max_streams", limits.max_streams)
        self.memory = Budget("max_bytes_in_flight", limits.max_bytes_in_flight)
        self.streams: set[Stream] = set()
        text = "Streams and unary calls that are open."
        metrics.watch("open_streams", text, lambda: self.calls.used)
        text = "Requests and replies that are held in memory."
        metrics.watch("in_flight_bytes", text, lambda: self.memory.used)

    def take_memory(self, size_bytes: int) -> None:
        """When it is short, the client that has longest left a reply unread gives way."""
        try:
            self.memory.take(size_bytes)
        except Overloaded:
            slowest = min(self.streams, key=_blocked_since, default=None)
            if slowest and _blocked_since(slowest) < time.monotonic() - _UNREAD_S:
                slowest.cut_off()
            raise


def _blocked_since(stream: Stream) -> float:
    return stream.writing_since or math.inf


class Method:
    def __init__(self, descriptor: Any, handle: Handler, door: Door) -> None:
        self._name: str = descriptor.name
        self._request: Any = GetMessageClass(descriptor.input_type)
        self._response: Any = GetMessageClass(descriptor.output_type)
        self._handle, self._door = handle, door

    async def serve_unary(self, _requests: Any, context: Any) -> bytes:
        """Served as a stream of one, so that no byte is taken from a caller who is not let in."""
        await self._admit(context)
        visit = _Visit(self._name, self._door)
        try:
            if (data := await context.read()) is grpc.aio.EOF:
                raise InvalidArgument(f"{self._name} was called without a request")
            visit.charge(data)
            request, payload = parse(self._request, data)
            answer = await self._run(request, payload, time.monotonic(), context.time_remaining())
            if isinstance(answer, Later):
                answer = await visit.waiting_for(answer)
            visit.end(None)
            return answer.SerializeToString() if isinstance(answer, Message) else answer[0]
        except BaseException as fault:
            error = visit.fail(fault)
        finally:
            self._door.calls.release(1)
        return await _abort(context, error)

    async def serve_stream(self, _requests: Any, context: Any) -> None:
        await self._admit(context)
        stream = Stream(context, self._begin, self._door.memory)
        self._door.streams.add(stream)
        try:
            await stream.serve()
        finally:
            self._door.streams.discard(stream)
            self._door.calls.release(1)
        if stream.cut_short:
            error = Unavailable(stream.cut_short)
            error.maybe_applied = True
            await _abort(context, error)

    async def _admit(self, context: Any) -> None:
        metadata = dict(context.invocation_metadata())
        try:
            if metadata.get(SHARD_INSTANCE_KEY, self._door.instance) != self._door.instance:
                raise Unavailable("that shard is no longer here")
            self._door.tokens.check(self._name, metadata.get(AUTHORIZATION_KEY))
            self._door.calls.take(1)
        except Error as error:
            await _abort(context, _Visit(self._name, self._door).fail(error))

    async def _begin(self, data: bytes, arrival: float) -> Answer:
        visit, request_id = _Visit(self._name, self._door), 0
        try:
            request, payload = parse(self._request, data)
            request_id = request.id
            visit.charge(data)
            answer: Any = await self._run(request, payload, arrival, None)
        except BaseException as fault:
            return self._refusal(request_id, visit.fail(fault))
        if isinstance(answer, Later):
            return Later(self._finish(request_id, visit, answer), answer.size_bytes)
        visit.end(None)
        return answer  # type: ignore[no-any-return]

    async def _finish(self, request_id: int, visit: "_Visit", later: Later) -> Sequence[bytes]:
        try:
            replies = await visit.waiting_for(later)
        except BaseException as fault:
            return self._refusal(request_id, visit.fail(fault))
        visit.end(None)
        return replies

    def _run(
        self, request: Any, payload: memoryview, arrival: float, timeout_s: float | None
    ) -> Awaitable[Answer | Message]:
        if timeout_ms := getattr(request, "timeout_ms", 0):
            timeout_s = timeout_ms / 1000
        until = None if timeout_s is None else arrival + timeout_s
        admission.check_in_time(until)
        admission.deadline.set(until)
        return self._handle(request, payload)

    def _refusal(self, request_id: int, error: Error) -> Sequence[bytes]:
        return [self._response(id=request_id, error=encode_error(error)).SerializeToString()]


async def _abort(context: Any, error: Error) -> NoReturn:
    with suppress(grpc.aio.InternalError):  # the client has gone
        await context.abort(*as_status(error))
    raise asyncio.CancelledError


class _Visit:
    """One request's stay in the server, in the metrics and in the budget of memory."""

    def __init__(self, method: str, door: Door) -> None:
        self._method, self._door = method, door
        self._began_s = time.perf_counter()
        self._charged_bytes = 0
        door.metrics.unanswered += 1

    def charge(self, data: bytes) -> None:
        if len(data) > (most := self._door.limits.max_message_bytes):
            raise ResourceExhausted(
                f"the message has {len(data)} bytes, and max_message_bytes is {most}; split it",
                limit="max_message_bytes",
            )
        size_bytes = len(data) + OVERHEAD_BYTES
        self._door.take_memory(size_bytes)
        self._charged_bytes = size_bytes

    async def waiting_for(self, later: Later) -> Sequence[bytes]:
        if later.size_bytes is None:  # or waiting batches could keep out the one they wait for
            self._discharge()
        return await later.replies

    def end(self, failure: BaseException | None) -> None:
        self._discharge()
        self._door.metrics.answered(self._method, time.perf_counter() - self._began_s, failure)

    def fail(self, fault: BaseException) -> Error:
        """The error to answer with. A cancellation is raised again."""
        if not isinstance(fault, Exception):
            self.end(fault)
            raise fault
        if not isinstance(fault, Error):
            _log.error("%s failed", self._method, exc_info=fault)
            fault = Internal(f"{self._method} failed in the server: {fault!r}")
            fault.maybe_applied = True
        self.end(fault)
        return fault

    def _discharge(self) -> None:
        self._door.memory.release(self._charged_bytes)
        self._charged_bytes = 0
