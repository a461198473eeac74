"""The port that grpcio serves: every method, with TLS, health and reflection."""

import asyncio
import io
import socket
import time
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from embedserve.core.allocator import release_freed_memory
from embedserve.core.errors import Error, FailedPrecondition, InvalidArgument
from embedserve.core.limits import MIB
from embedserve.server.rpc.context import ServerContext
from embedserve.server.rpc.descriptors import connections_per_port
from embedserve.server.rpc.method import HEAVY_BYTES, OVERHEAD_BYTES, Deferred, Method, RequestScope
from embedserve.server.rpc.stream import DRAIN_S, RowStream, stream_error
from embedserve.wire.addresses import DESCRIPTORS, SERVER_OPTIONS, Address
from embedserve.wire.messages.errors import DETAILS_KEY, as_status
from embedserve.wire.messages.payload import Encoded

# After a request this large, freed memory is returned to the system. grpcio copies a request twice,
# in small pieces, and the allocator would keep them.
_HUGE_BYTES = 64 * MIB


class GrpcPort:
    """Health and reflection need no token."""

    def __init__(self, methods: Iterable[Method], context: ServerContext) -> None:
        self._context = context
        self._server = grpc.aio.server(
            options=[
                *SERVER_OPTIONS,
                ("grpc.max_receive_message_length", context.most_read_bytes),
                ("grpc.max_allowed_incoming_connections", connections_per_port()),
            ],
            maximum_concurrent_rpcs=context.most_connections,
        )
        self._health = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        self._services: dict[str, dict[str, Any]] = {}
        for method in methods:
            service = DESCRIPTORS[method.name].containing_service.full_name
            self._services.setdefault(service, {})[method.name] = self._bind(method)
        self._server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(*service) for service in self._services.items()]
        )
        listed = [*self._services, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(listed, self._server)

    async def start(self, address: Address) -> Address:
        """Listen, not yet healthy. Returns the address with its real port."""
        access = self._context.access
        access.check_exposure(address)
        check_port(address)
        try:
            if access.tls:
                port = self._server.add_secure_port(str(address), access.tls.credentials())
            else:
                port = self._server.add_insecure_port(str(address))
        except RuntimeError:
            raise FailedPrecondition(f"cannot listen on {address}") from None
        await self.set_healthy(False)
        await self._server.start()
        return Address(address.host, port)

    async def set_healthy(self, healthy: bool) -> None:
        statuses = health_pb2.HealthCheckResponse
        for service in ("", *self._services):
            await self._health.set(service, statuses.SERVING if healthy else statuses.NOT_SERVING)

    async def stop(self) -> None:
        """Refuse new calls, and answer those under way."""
        await self._health.enter_graceful_shutdown()
        for stream in list(self._context.streams):
            stream.end_requests(stream_error("the server is stopping"))
        await self._server.stop(DRAIN_S)

    def _bind(self, method: Method) -> Any:
        if DESCRIPTORS[method.name].client_streaming:
            return grpc.stream_stream_rpc_method_handler(partial(self._serve_stream, method))
        # Declared as a stream of one message, so that access is checked before the message is read.
        return grpc.stream_unary_rpc_method_handler(partial(self._serve_unary, method))

    async def _serve_unary(self, method: Method, _requests: Any, call: Any) -> bytes:
        await self._admit(method, call)
        scope = RequestScope(method, self._context, time.monotonic())
        try:
            answer = scope.begin(await _only_request(method, call), _deadline_of(call))
            while isinstance(answer, Deferred):
                scope.defer(answer)
                answer = await answer.answer
        except BaseException as fault:
            error = scope.fail(fault)
            if not isinstance(fault, Exception):
                raise
        else:
            scope.end()
            return await _joined(answer[0])
        finally:
            self._context.calls.release(1)
        return await _abort(call, error)

    async def _serve_stream(self, method: Method, _requests: Any, call: Any) -> None:
        await self._admit(method, call)
        if error := await _StreamCall(method, self._context, call).serve():
            await _abort(call, error)

    async def _admit(self, method: Method, call: Any) -> None:
        try:
            self._context.admit(method.name, dict(call.invocation_metadata()))
        except Error as error:
            await _abort(call, RequestScope(method, self._context, time.monotonic()).fail(error))


class _StreamCall:
    """A `Transport` over one of grpcio's calls, which one task reads and another writes."""

    partial_bytes = 0  # grpcio hands over whole messages only

    def __init__(self, method: Method, context: ServerContext, call: Any) -> None:
        self.unsent_bytes = 0
        self._call, self._stream = call, RowStream(method, context, self, _deadline_of(call))
        self._outbox: deque[Encoded] = deque()
        self._may_read, self._may_write = asyncio.Event(), asyncio.Event()
        self._may_read.set()
        self._is_finished = False
        self._error: Error | None = None
        self._writing = asyncio.create_task(self._write_all())

    async def serve(self) -> Error | None:
        """Gives the error that the stream ends with."""
        reading = asyncio.create_task(self._read_all())
        try:
            await asyncio.wait([self._writing])
        finally:
            reading.cancel()
            self._writing.cancel()
            self._stream.close()
        return self._error

    def send(self, reply: Encoded) -> None:
        self._outbox.append(reply)
        self.unsent_bytes += sum(map(len, reply)) + OVERHEAD_BYTES
        self._may_write.set()

    def send_now(self, reply: Encoded) -> bool:
        self.send(reply)
        return False

    def flush(self) -> None:
        """Nothing to do: the writing task flushes."""

    def set_paused(self, paused: bool) -> None:
        (self._may_read.clear if paused else self._may_read.set)()

    def finish(self, error: Error | None) -> None:
        self._is_finished, self._error = True, error
        self._may_write.set()

    def abort(self, error: Error) -> None:
        self._error = error
        self._writing.cancel()

    async def _read_all(self) -> None:
        with suppress(grpc.aio.BaseError):
            while (request := await self._call.read()) is not grpc.aio.EOF:
                if len(request) > _HUGE_BYTES:
                    await asyncio.to_thread(release_freed_memory)
                self._stream.receive_and_advance(request)
                del request
                await asyncio.sleep(0)  # for its reply to be sent before the next read is set up
                await self._may_read.wait()
        self._stream.end_requests()

    async def _write_all(self) -> None:
        with suppress(grpc.aio.BaseError):  # the client has gone
            while self._outbox or not self._is_finished:
                if not self._outbox:
                    self._may_write.clear()
                    await self._may_write.wait()
                    continue
                await self._call.write(b"".join(self._outbox[0]))
                self.unsent_bytes -= sum(map(len, self._outbox.popleft())) + OVERHEAD_BYTES
                self._stream.advance()


def check_port(address: Address) -> None:
    """Say why an address cannot be listened on, which gRPC does only in its log."""
    try:
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        with socket.socket(family) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(address)
    except OSError as error:
        raise FailedPrecondition(f"cannot listen on {address}: {error.strerror}") from None


async def _only_request(method: Method, call: Any) -> Any:
    if (request := await call.read()) is grpc.aio.EOF:
        raise InvalidArgument(f"{method.name} was called without a request")
    if len(request) > _HUGE_BYTES:
        await asyncio.to_thread(release_freed_memory)
    return request


async def _joined(reply: Encoded) -> bytes:
    """A large one is copied on a thread, in steps, since a copy holds the interpreter."""

    def join() -> bytes:
        whole, pause_at = io.BytesIO(), MIB
        for piece in reply:
            for start in range(0, len(piece), MIB):
                whole.write(memoryview(piece)[start : start + MIB])
                if whole.tell() >= pause_at:
                    pause_at += MIB
                    time.sleep(0)
        return whole.getvalue()

    return await asyncio.to_thread(join) if sum(map(len, reply)) > HEAVY_BYTES else b"".join(reply)


def _deadline_of(call: Any) -> float | None:
    timeout_s = call.time_remaining()
    return None if timeout_s is None else time.monotonic() + timeout_s


async def _abort(call: Any, error: Error) -> NoReturn:
    status = as_status(error)
    with suppress(grpc.aio.InternalError):  # the client has gone
        await call.abort(error.status, status.message, ((DETAILS_KEY, status.details),))
    raise asyncio.CancelledError
