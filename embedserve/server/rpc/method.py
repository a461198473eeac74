"""One request's way through a server: whether there is room and time for it, and how it ends."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple, TypeAlias

from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from embedserve.core.errors import DeadlineExceeded, Error, Internal, ResourceExhausted
from embedserve.core.limits import KIB, MIB, STREAM_BACKLOG_BYTES
from embedserve.server.rpc.context import ServerContext
from embedserve.wire.addresses import DESCRIPTORS
from embedserve.wire.http2.frames import Buffer
from embedserve.wire.messages.bulky import leading_id, parse_bulky
from embedserve.wire.messages.payload import BULKY_BYTES, Encoded, is_bulky, parse

# Counted for every request that waits, so that tiny ones are bounded too.
OVERHEAD_BYTES = 4 * KIB
# The bytes that kernels move in about 5 ms. More work than this is kept off the event loop.
HEAVY_BYTES = 16 * MIB
_COUNTED_AT_ONCE = 512
_log = logging.getLogger(__name__)


class Deferred(NamedTuple):
    """An answer that is not ready yet.

    Until it is, it counts as `backlog_bytes` of its stream's backlog. A full backlog stops the
    stream from beginning further requests. `backlog_bytes` is None for a push that waits for its
    group: the waiting room bounds those, and to stop reading could keep out the very batch that
    they wait for.

    `held_bytes` is the memory that it takes meanwhile, beside its request.
    """

    answer: Awaitable["Answer"]
    backlog_bytes: int | None
    held_bytes: int = 0


Answer: TypeAlias = list[Encoded] | Deferred
# Takes a request and its payload.
Handler: TypeAlias = Callable[[Any, memoryview], Awaitable[Message | Encoded]]


@dataclass(frozen=True, slots=True)
class Method:
    """`handle` takes what `parse` gives, and then a deadline on the monotonic clock, or None.

    If `parse` gives something else than the message, `convert` makes that of a message.
    """

    name: str
    parse: Callable[[Buffer], tuple[Any, memoryview]]
    handle: Callable[[Any, memoryview, float | None], Answer]
    convert: Callable[[Any], Any] = lambda message: message


def parser_for(method: str) -> Callable[[Buffer], tuple[Any, memoryview]]:
    return partial(parse, _request_class(method))


def methods_of(handlers: Mapping[str, Handler]) -> list[Method]:
    """For the calls that are not about rows, each of which is a coroutine."""

    async def reply(handler: Handler, request: Any, payload: memoryview) -> Answer:
        return [encoded(await handler(request, payload))]

    def handle(handler: Handler, request: Any, payload: memoryview, _: float | None) -> Answer:
        return Deferred(reply(handler, request, payload), 0)

    return [Method(name, parser_for(name), partial(handle, h)) for name, h in handlers.items()]


def encoded(reply: Message | Encoded) -> Encoded:
    return reply if isinstance(reply, list) else [reply.SerializeToString()]


@cache
def _request_class(method: str) -> type[Message]:
    return GetMessageClass(DESCRIPTORS[method].input_type)


def too_late() -> DeadlineExceeded:
    return DeadlineExceeded("the request's deadline passed before its turn came")


class RequestScope:
    """One request, in the metrics and in the budget of memory, until `end` or `fail`."""

    __slots__ = ("_arrival", "_charged_bytes", "_context", "_method", "_size_bytes", "id")

    def __init__(self, method: Method, context: ServerContext, arrival: float) -> None:
        self._method, self._context, self._arrival = method, context, arrival
        self.id = self._size_bytes = self._charged_bytes = 0
        context.metrics.unanswered += 1

    def begin(self, data: Buffer, deadline: float | None) -> Answer:
        """Check the request and hand it to its method. `deadline` is its call's."""
        self._size_bytes = len(data)
        if self._size_bytes <= BULKY_BYTES or not is_bulky(_request_class(self._method.name), data):
            return self._handle(*self._method.parse(data), deadline)
        # It fills the stream's backlog, so that no later push of that stream overtakes it.
        return Deferred(self._begin_bulky(memoryview(data), deadline), STREAM_BACKLOG_BYTES)

    def defer(self, deferred: Deferred) -> None:
        """Count the request against memory while it waits, unless it waits for its group."""
        held_bytes = self._size_bytes + deferred.held_bytes + OVERHEAD_BYTES
        self._charge(0 if deferred.backlog_bytes is None else held_bytes)

    def end(self) -> None:
        if self._charged_bytes:
            self._charge(0)
        metrics = self._context.metrics
        metrics.unanswered -= 1
        seconds = metrics.seconds[self._method.name]
        seconds.observe(time.monotonic() - self._arrival)
        if len(seconds.uncounted) >= _COUNTED_AT_ONCE:
            seconds.count()

    def fail(self, fault: BaseException) -> Error:
        """End it, and give the error to answer with."""
        name = self._method.name
        if isinstance(fault, Error):
            error = fault
        else:
            error = Internal(f"{name} failed in the server: {fault!r}")
            error.maybe_applied = True
            if isinstance(fault, Exception):  # and not a cancellation, which no one is told of
                _log.error("%s failed", name, exc_info=fault)
                fault = error
        # Its frames hold the request, in a cycle that only a collection would free.
        fault.__traceback__ = fault.__context__ = None
        self._context.metrics.failed(name, fault)
        self.end()
        return error

    async def _begin_bulky(self, data: memoryview, deadline: float | None) -> Answer:
        def parse_and_convert() -> tuple[Any, memoryview]:
            message, payload = parse_bulky(_request_class(self._method.name), data)
            return self._method.convert(message), payload

        self.id = leading_id(data)
        request, payload = await asyncio.to_thread(parse_and_convert)
        self._charge(0)  # it must not count against itself
        return self._handle(request, payload, deadline)

    def _handle(self, request: Any, payload: memoryview, deadline: float | None) -> Answer:
        context, self.id = self._context, getattr(request, "id", 0)
        if self._size_bytes > (most := context.limits.max_message_bytes):
            raise ResourceExhausted(
                f"the message has {self._size_bytes} bytes, and max_message_bytes is {most}; "
                "split it",
                limit="max_message_bytes",
            )
        if context.memory.used >= context.memory.capacity:
            raise context.short_of_memory()
        if timeout_ms := getattr(request, "timeout_ms", 0):
            deadline = self._arrival + timeout_ms / 1000
        if deadline is not None and time.monotonic() > deadline:
            raise too_late()
        return self._method.handle(request, payload, deadline)

    def _charge(self, size_bytes: int) -> None:
        self._context.memory.used += size_bytes - self._charged_bytes
        self._charged_bytes = size_bytes
