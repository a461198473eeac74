"""Many callers' requests on one long-lived stream, which has a connection to itself."""

import math
import time
from collections import deque
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from typing import Any

from embedserve.core.errors import DeadlineExceeded, Error
from embedserve.core.limits import MIB
from embedserve.wire.addresses import PATHS, Address
from embedserve.wire.http2 import headers
from embedserve.wire.http2.headers import Status
from embedserve.wire.http2.stream import Stream
from embedserve.wire.messages.errors import broken, decode_error, from_status
from embedserve.wire.messages.payload import Encoded
from embedserve.wire.messages.replies import encode_id, parse_reply
from embedserve.wire.runtime.interface import Metadata, Runtime

# Past this much unwritten, requests wait in a queue, from which they can still be dropped.
_UNSENT_BYTES = 2 * MIB


@dataclass(slots=True)
class Request:
    """`done` gets an error, or else what `decode` makes of the reply; None without `decode`."""

    message: Encoded
    deadline: float | None
    done: Callable[[Any], None]
    decode: Callable[[Any, memoryview], Any] | None


class Link:
    """Connects when first needed, and again after it breaks. Use it under the runtime's lock."""

    def __init__(
        self,
        runtime: Runtime,
        address: Address,
        method: str,
        metadata: Metadata,
        parse: Callable[[memoryview], tuple[Any, memoryview]] = parse_reply,
    ) -> None:
        """`parse` gives a reply that has an `id` and an `error` or None, and its payload."""
        self.has_failed = False  # since it last got a reply
        self._runtime, self._address, self._parse = runtime, address, parse
        credentials = runtime.credentials
        scheme = "https" if credentials.server_name else "http"
        authority = str(address._replace(host=credentials.server_name or address.host))
        self._headers = headers.request(
            scheme, authority, PATHS[method], metadata + credentials.metadata
        )
        self._stream: Stream | None = None
        self._is_connecting = self._is_retired = False
        self._queue: deque[Request] = deque()
        self._awaited: dict[int, Request] = {}
        # Ids are used again, so that messages of one shape have the same bytes, and are remembered.
        self._free_ids: list[int] = []
        self._on_probed: Callable[[bool], None] | None = None

    def send(self, request: Request) -> None:
        stream = self._stream
        try:
            if stream is None or self._queue or stream.queued_bytes or stream.connection.is_blocked:
                self._queue.append(request)
                self._advance()
            else:
                stream.send_now(self._with_id(request))
        except BaseException:  # it may have stopped in the middle of a frame
            self._fail(broken(str(self._address), "the connection was interrupted"))
            raise

    def probe(self, done: Callable[[bool], None]) -> None:
        """Learn whether the server takes such a stream, by opening one and ending it at once."""
        self._on_probed, self._is_connecting = done, True
        self._runtime.spawn(self._connect())

    def retire(self) -> None:
        """Disconnect once every request is answered."""
        self._is_retired = True
        self._advance()

    # What the stream reports.

    def on_headers(self, headers: dict[str, str], *, is_last: bool) -> None:
        if not is_last and headers.get(":status") == "200":
            return
        status = Status.of(headers)
        if status.code:
            self._fail(from_status(status, str(self._address)))
        elif self._on_probed:
            self._on_probed(True)

    def on_message(self, message: memoryview, is_alone: bool = False) -> None:
        try:
            reply, payload = self._parse(message)
            request = self._awaited[reply.id]
            outcome: Any = reply.error and decode_error(reply.error)
            if outcome is None and request.decode:
                outcome = request.decode(reply, payload)
        except (Error, KeyError) as fault:
            error = Error(
                f"embedserve at {self._address} sent a reply that fits no request: {fault}"
            )
            error.maybe_applied = True
            self._fail(error)
            return
        self.has_failed = False
        request.done(outcome)  # first, so that an interrupt leaves it awaited, and it is failed
        if self._awaited.pop(reply.id, None):
            self._free_ids.append(reply.id)
        if self._is_retired and is_alone:
            self._advance()

    def on_bad_message(self, status: Status) -> None:
        self.on_reset(status.message)

    def on_end(self) -> None:
        self.on_reset("the stream was closed")

    def on_reset(self, reason: str) -> None:
        self._fail(broken(str(self._address), reason))

    def on_progress(self) -> None:
        if self._queue or self._is_retired:
            self._advance()

    def _advance(self) -> None:
        """Drop the queued requests that are too late, and write those that there is room for."""
        while self._queue:
            stream, request = self._stream, self._queue[0]
            if (request.deadline or math.inf) < time.monotonic():
                request.done(DeadlineExceeded("the deadline passed before the request was sent"))
                self._queue.popleft()
            elif stream is None:
                if not self._is_connecting:
                    self._runtime.spawn(self._connect())
                    self._is_connecting = True
                return
            elif stream.unsent_bytes < _UNSENT_BYTES:
                stream.send(self._with_id(request))
                self._queue.popleft()
            else:
                stream.connection.flush()
                if stream.unsent_bytes >= _UNSENT_BYTES:
                    return
        if stream := self._stream:
            stream.connection.flush()
            if self._is_retired and not self._awaited:
                stream.connection.close()

    def _with_id(self, request: Request) -> Encoded:
        """Its message, whose reply is then awaited."""
        request_id = self._free_ids.pop() if self._free_ids else len(self._awaited) + 1
        self._awaited[request_id] = request
        return [*request.message, encode_id(request_id)]

    async def _connect(self) -> None:
        try:
            connection = await self._runtime.connect(self._address)
        except Exception as error:
            with self._runtime.lock:
                self._is_connecting = False
                self.on_reset(getattr(error, "strerror", None) or str(error))
            return
        with self._runtime.lock:
            self._is_connecting = False
            if self._stream or connection.is_closed:
                connection.close()
                self._advance()
                return
            self._stream = connection.open_stream(self._headers, self)
            if self._on_probed:
                self._stream.finish([])
            self._advance()

    def _fail(self, error: Error) -> None:
        """Answer every request with the error. If an interrupt cuts this short, call it again."""
        self.has_failed = True
        for request in self._awaited.values():
            request.done(copy(error))
        unsent = copy(error)
        unsent.maybe_applied = False
        for request in self._queue:
            request.done(copy(unsent))
        if self._on_probed:
            self._on_probed(False)
        self._awaited, self._free_ids, self._queue = {}, [], deque()
        if stream := self._stream:
            self._stream = None
            stream.connection.close()  # which reports a reset, and so calls this once more
