"""A shard's stream port: the streams of pushes, lookups and searches, as gRPC on plain sockets."""

import asyncio
import logging
import socket
import time
from collections.abc import Iterable

from embedserve.core.errors import DeadlineExceeded, Error, FailedPrecondition
from embedserve.server.rpc.context import ServerContext
from embedserve.server.rpc.descriptors import connections_per_port
from embedserve.server.rpc.method import Method, RequestScope
from embedserve.server.rpc.stream import DRAIN_S, RowStream, stream_error
from embedserve.wire.addresses import DESCRIPTORS, PATHS, Address
from embedserve.wire.http2 import headers
from embedserve.wire.http2.connection import Connection
from embedserve.wire.http2.headers import Fields, Status
from embedserve.wire.http2.stream import Handler, Stream
from embedserve.wire.messages.errors import as_status, from_status
from embedserve.wire.messages.payload import Encoded
from embedserve.wire.runtime.event_loop import LoopPoller

_BACKLOG = 1_024
_AFTER_FAILED_ACCEPT_S = 0.1
_STOPPING_POLL_S = 0.01
_log = logging.getLogger(__name__)


class StreamPort:
    def __init__(self, methods: Iterable[Method], context: ServerContext) -> None:
        self._methods = {PATHS[m.name]: m for m in methods if DESCRIPTORS[m.name].client_streaming}
        self._context = context
        self._tls = context.access.tls.context() if context.access.tls else None
        self._poller = LoopPoller()
        self._accepting: asyncio.Task[None] | None = None

    def start(self, address: Address) -> int:
        """Listen, and return the real port."""
        self._context.access.check_exposure(address)
        # On every interface means on both protocols, as it does to grpcio.
        is_dual = address.is_wildcard and socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if is_dual or ":" in address.host else socket.AF_INET
        try:
            listener = socket.create_server(
                ("::", address.port) if is_dual else address,
                family=family,
                backlog=_BACKLOG,
                dualstack_ipv6=is_dual,
            )
        except OSError as error:
            raise FailedPrecondition(f"cannot listen on {address}: {error.strerror}") from None
        listener.setblocking(False)
        self._accepting = asyncio.create_task(self._accept_all(listener))
        self._accepting.add_done_callback(lambda _: listener.close())
        return int(listener.getsockname()[1])

    async def stop(self) -> None:
        """Refuse new streams, and answer the requests under way."""
        if self._accepting:
            self._accepting.cancel()
        connections, deadline = self._poller.connections, time.monotonic() + DRAIN_S
        for connection in list(connections):
            connection.go_away()
            if not connection.streams and connection.is_blocked:  # as before a TLS handshake
                connection.close()
        for stream in list(self._context.streams):
            stream.end_requests(stream_error("the server is stopping"))
        # Each ends when its peer has read all, or soon after. A close before that resets it.
        while connections and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(_STOPPING_POLL_S)
        self._poller.close()

    async def _accept_all(self, listener: socket.socket) -> None:
        loop, is_failing = asyncio.get_running_loop(), False
        while True:
            try:
                peer, _ = await loop.sock_accept(listener)
            except OSError as error:  # out of descriptors, most likely
                if not is_failing:
                    _log.warning("cannot accept a connection: %s", error.strerror)
                is_failing = True
                self._close_an_idle_connection()
                await asyncio.sleep(_AFTER_FAILED_ACCEPT_S)
                continue
            is_failing = False
            most = min(self._context.most_connections, connections_per_port())
            if len(self._poller.connections) < most or self._close_an_idle_connection():
                self._adopt(peer)
            else:
                self._context.metrics.refusals["connections"] += 1
                peer.close()
            await asyncio.sleep(0)  # or a flood of connections would keep requests waiting

    def _adopt(self, peer: socket.socket) -> None:
        try:
            peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if self._tls:  # its first reads then shake hands
                peer = self._tls.wrap_socket(peer, server_side=True, do_handshake_on_connect=False)
        except OSError:  # the client has gone already
            peer.close()
            return
        most_bytes = self._context.most_read_bytes
        Connection(peer, self._poller, self._accept_stream, most_bytes, self._count_refusal)

    def _count_refusal(self) -> None:
        self._context.metrics.refusals["http2"] += 1

    def _close_an_idle_connection(self) -> bool:
        """The oldest without a stream. Returns whether there was one."""
        if idle := next((each for each in self._poller.connections if not each.streams), None):
            idle.close()
        return idle is not None

    def _accept_stream(self, stream: Stream, request: dict[str, str]) -> Handler | Fields:
        method = self._methods.get(request[":path"])
        if method is None:
            text = "this port serves only PushStream, LookupStream and TopKStream"
            return headers.RESPONSE + Status(headers.UNIMPLEMENTED, text).trailers()
        try:
            self._context.admit(method.name, request)
        except Error as error:
            RequestScope(method, self._context, time.monotonic()).fail(error)
            return headers.RESPONSE + as_status(error).trailers()
        return _StreamCall(method, self._context, stream, headers.timeout_s(request))


class _StreamCall:
    """Joins an HTTP/2 stream, as its `Handler`, to a `RowStream`, as its `Transport`."""

    def __init__(
        self, method: Method, context: ServerContext, stream: Stream, timeout_s: float | None
    ) -> None:
        deadline = None if timeout_s is None else time.monotonic() + timeout_s
        self._stream, self._rows = stream, RowStream(method, context, self, deadline)
        self._timer, self._metrics = None, context.metrics
        if timeout_s is not None:
            error = DeadlineExceeded("the stream's deadline has passed")
            error.maybe_applied = True
            self._timer = asyncio.get_running_loop().call_later(
                timeout_s, self._rows.cut_off, error
            )

    def on_headers(self, headers: dict[str, str], *, is_last: bool) -> None:
        """gRPC gives a request's trailers no meaning."""

    def on_message(self, message: memoryview, is_alone: bool = False) -> None:
        (self._rows.receive_and_advance if is_alone else self._rows.receive)(message)

    def on_bad_message(self, status: Status) -> None:
        if status.code == headers.RESOURCE_EXHAUSTED:
            self._metrics.refusals["max_message_bytes"] += 1
        self._rows.end_requests(from_status(status, "a stream port"))

    def on_end(self) -> None:
        self._rows.end_requests()

    def on_reset(self, reason: str) -> None:
        if self._timer:
            self._timer.cancel()
        self._rows.close()

    def on_progress(self) -> None:
        self._rows.advance()

    @property
    def unsent_bytes(self) -> int:
        return self._stream.unsent_bytes

    @property
    def partial_bytes(self) -> int:
        return self._stream.partial_bytes

    def send(self, reply: Encoded) -> None:
        self._stream.send(reply)

    def send_now(self, reply: Encoded) -> bool:
        return self._stream.send_now(reply)

    def flush(self) -> None:
        self._stream.connection.flush()

    def set_paused(self, paused: bool) -> None:
        self._stream.set_paused(paused)

    def finish(self, error: Error | None) -> None:
        self._stream.finish((as_status(error) if error else Status()).trailers())
        self.flush()

    def abort(self, error: Error) -> None:
        self._stream.abort(as_status(error).trailers())
        self.flush()
