"""Serves one long-lived stream, on either port: requests in order, answers as they are ready.

Memory is bounded by pushing back. A client that leaves its replies unread, or has too much under
way, has no further request begun. Once those have piled up, it is no longer read from.
"""

import asyncio
import time
from collections import deque
from functools import partial
from typing import Protocol

from embedserve.core.errors import Error, Unavailable
from embedserve.core.limits import KIB, MIB, STREAM_BACKLOG_BYTES
from embedserve.server.rpc.context import ServerContext
from embedserve.server.rpc.method import OVERHEAD_BYTES, Answer, Deferred, Method, RequestScope
from embedserve.wire.http2.frames import Buffer
from embedserve.wire.messages.payload import Encoded
from embedserve.wire.messages.replies import encode_refusal

# How long a server that is stopping waits for the requests under way.
DRAIN_S = 10.0
# A deadline starts when its request is read, so the stream reads ahead while requests wait.
_READ_AHEAD_BYTES = 2 * MIB
_QUEUED_REQUEST_BYTES = 512  # Python's memory for each
# Flow control allows this many queued requests only if they are nearly empty.
_MAX_QUEUED, _MAX_QUEUED_WHEN_FULL = 2**18, 2**15
# A stream begins requests for this long, and then lets the other streams have their turn.
_TURN_S = 0.000_5
# A client that moves less than this is not making progress.
_PROGRESS_BYTES = 64 * KIB


class Transport(Protocol):
    """The client's end of a stream, as a port offers it."""

    @property
    def unsent_bytes(self) -> int: ...

    @property
    def partial_bytes(self) -> int:
        """What has come of a request that is not yet whole."""

    def send(self, reply: Encoded) -> None: ...

    def send_now(self, reply: Encoded) -> bool:
        """`send` and `flush`. True only if nothing is left unsent."""

    def flush(self) -> None: ...

    def set_paused(self, paused: bool) -> None: ...

    def finish(self, error: Error | None) -> None:
        """End the stream after the replies."""

    def abort(self, error: Error) -> None:
        """End the stream without the replies that are unsent."""


class RowStream:
    """The port calls `advance` whenever it has read or written, and `close` at the end."""

    def __init__(
        self, method: Method, context: ServerContext, transport: Transport, deadline: float | None
    ) -> None:
        self.inbox: deque[tuple[Buffer, float]] = deque()  # with their times of arrival
        # Since when the client has held up memory, by not reading or by not sending the rest.
        self.stalled_since: float | None = None
        self._method, self._context, self._transport = method, context, transport
        self._deadline = deadline
        self._inbox_bytes = self._deferred_bytes = self._charged_bytes = self._held_up_bytes = 0
        self._deferred: set[asyncio.Future[Answer]] = set()
        self._is_paused = self._awaits_turn = self._has_all_requests = False
        self._is_over = False  # no further reply is sent, though some may still be on their way
        self._is_closed = False
        self._ending: Error | None = None
        context.streams.add(self)

    def receive(self, request: Buffer) -> None:
        if not self._has_all_requests:
            self.inbox.append((request, time.monotonic()))
            self._inbox_bytes += len(request) + _QUEUED_REQUEST_BYTES

    def receive_and_advance(self, request: Buffer) -> None:
        """`receive` and `advance`, with a fast path for when no other request is under way."""
        if self.inbox or self._charged_bytes or self._deferred_bytes or self._has_all_requests:
            self.receive(request)
        else:
            scope = RequestScope(self._method, self._context, time.monotonic())
            try:
                answer = scope.begin(request, self._deadline)
            except Exception as fault:
                self._refuse(scope, fault)
            else:
                if type(answer) is not list or len(answer) > 1:
                    self._answer(scope, answer)
                else:
                    is_sent = self._transport.send_now(answer[0])
                    scope.end()
                    if is_sent:
                        return
        self.advance()

    def end_requests(self, error: Error | None = None) -> None:
        """Take no more, and end once those taken are answered.

        With an `error` it ends with that, and without waiting for any group.
        """
        self._has_all_requests, self._ending = True, self._ending or error
        self.advance()

    def advance(self) -> None:
        """Begin the requests that there is room for, and send what is ready."""
        transport, inbox = self._transport, self.inbox
        if inbox and not self._awaits_turn:
            turn_ends_at = time.monotonic() + _TURN_S if len(inbox) > 1 else 0
            while self._has_room():
                self._begin(*inbox.popleft())
                if not inbox or time.monotonic() > turn_ends_at:
                    break
        transport.flush()
        if not self._is_closed:
            self._account()
        if inbox:
            if not self._awaits_turn and self._has_room():
                self._awaits_turn = True
                asyncio.get_running_loop().call_soon(self._take_turn)
        elif self._has_all_requests and not self._is_over:
            is_waiting = self._deferred_bytes if self._ending else self._deferred
            if not is_waiting:
                self._is_over = True
                transport.finish(self._ending)

    def cut_off(self, error: Error | None = None) -> None:
        self._drop_requests()
        self._transport.abort(
            error or stream_error("this client stalled while the server was short of memory")
        )
        self.close()

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            self._context.streams.remove(self)
            self._context.calls.release(1)
            self._drop_requests()

    def _has_room(self) -> bool:
        return self._deferred_bytes + self._transport.unsent_bytes < STREAM_BACKLOG_BYTES

    def _take_turn(self) -> None:
        self._awaits_turn = False
        self.advance()

    def _begin(self, request: Buffer, arrival: float) -> None:
        size_bytes = len(request) + _QUEUED_REQUEST_BYTES
        self._inbox_bytes -= size_bytes
        if self._charged_bytes:  # it is no longer this stream's, and must not count against itself
            self._charge(max(0, self._charged_bytes - size_bytes))
        scope = RequestScope(self._method, self._context, arrival)
        try:
            answer = scope.begin(request, self._deadline)
        except Exception as fault:
            self._refuse(scope, fault)
        else:
            self._answer(scope, answer)

    def _answer(self, scope: RequestScope, answer: Answer) -> None:
        if isinstance(answer, Deferred):
            scope.defer(answer)
            weight = 0 if answer.backlog_bytes is None else answer.backlog_bytes + OVERHEAD_BYTES
            self._deferred_bytes += weight
            future = asyncio.ensure_future(answer.answer)
            self._deferred.add(future)
            future.add_done_callback(partial(self._resolved, scope, weight))
            if self._is_over:
                future.cancel()
            return
        for reply in () if self._is_over else answer:
            self._transport.send(reply)
        scope.end()

    def _refuse(self, scope: RequestScope, fault: BaseException) -> None:
        error = scope.fail(fault)
        if not self._is_over:
            self._transport.send(encode_refusal(scope.id, error))

    def _resolved(self, scope: RequestScope, weight: int, future: "asyncio.Future[Answer]") -> None:
        self._deferred.discard(future)
        self._deferred_bytes -= weight
        try:
            answer = future.result()
        except (Exception, asyncio.CancelledError) as fault:
            self._refuse(scope, fault)
        else:
            self._answer(scope, answer)
        if not self._is_over:
            self.advance()

    def _account(self) -> None:
        """Count what this stream holds against the server's memory, and push back if need be."""
        transport = self._transport
        held_up_bytes = transport.unsent_bytes + transport.partial_bytes
        if not (held_up_bytes or self._inbox_bytes or self._charged_bytes or self._is_paused):
            self.stalled_since = None
            return
        self._charge(self._inbox_bytes + held_up_bytes)
        if not held_up_bytes:
            self.stalled_since = None
        elif not self.stalled_since or abs(held_up_bytes - self._held_up_bytes) >= _PROGRESS_BYTES:
            self.stalled_since, self._held_up_bytes = time.monotonic(), held_up_bytes
        if self._is_paused != (self._inbox_bytes >= _READ_AHEAD_BYTES):
            self._is_paused = not self._is_paused
            transport.set_paused(self._is_paused)
            transport.flush()
        # A request's id is at its end, so a partial one cannot be refused alone. End the stream.
        if self._holds_too_much():
            scope = RequestScope(self._method, self._context, time.monotonic())
            refusal = scope.fail(self._context.short_of_memory())
            refusal.maybe_applied = True
            self.cut_off(refusal)

    def _holds_too_much(self) -> bool:
        """Whether it holds input that flow control cannot bound: one huge request, or many tiny."""
        memory = self._context.memory
        if self._transport.partial_bytes > STREAM_BACKLOG_BYTES:
            return memory.used - self._charged_bytes >= memory.capacity
        is_full = memory.used >= memory.capacity
        return len(self.inbox) > (_MAX_QUEUED_WHEN_FULL if is_full else _MAX_QUEUED)

    def _charge(self, size_bytes: int) -> None:
        self._context.memory.used += size_bytes - self._charged_bytes
        self._charged_bytes = size_bytes

    def _drop_requests(self) -> None:
        self._has_all_requests = self._is_over = True
        self._inbox_bytes, self.stalled_since = 0, None
        self.inbox.clear()
        self._charge(0)
        for future in self._deferred:
            future.cancel()


def stream_error(message: str) -> Error:
    """The error of a stream that ends early. Its pushes may or may not have been applied."""
    error = Unavailable(message)
    error.maybe_applied = True
    return error
