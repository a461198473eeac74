"""A gRPC server with health, reflection, metrics and one way of reporting errors."""

import asyncio
import logging
import socket
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import grpc
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from embedserve.core.errors import Error, FailedPrecondition, Internal, Unavailable
from embedserve.server.request_metrics import RequestMetrics
from embedserve.server.streams import Answer, Later, Stream
from embedserve.wire.errors import as_status, encode_error
from embedserve.wire.payload import parse
from embedserve.wire.transport import SERVER_OPTIONS, SERVICES, SHARD_INSTANCE_KEY, Address

# Takes the request and its payload. Unary methods may answer with a message.
Handler: TypeAlias = Callable[[Any, memoryview], Awaitable[Answer | Message]]

_DRAIN_S = 10.0
_log = logging.getLogger(__name__)


class _Method(NamedTuple):
    name: str
    request: Any
    response: Any
    handle: Handler


class RpcServer:
    """Serves `handlers`, by method name. A shard's server knows which `instance` it is."""

    def __init__(
        self, handlers: Mapping[str, Handler], metrics: RequestMetrics, instance: str = ""
    ) -> None:
        self._metrics, self._instance = metrics, instance
        self._streams: set[Stream] = set()
        self._server = grpc.aio.server(options=SERVER_OPTIONS)
        self._health = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        self._services = []
        for service in SERVICES.values():
            if service.methods[0].name in handlers:
                methods = {m.name: self._bind(m, handlers[m.name]) for m in service.methods}
                generic = grpc.method_handlers_generic_handler(service.full_name, methods)
                self._server.add_generic_rpc_handlers([generic])
                self._services.append(service.full_name)
        listed = [*self._services, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(listed, self._server)

    async def start(self, address: Address) -> Address:
        """Listen, not yet healthy. Returns the address with its real port."""
        check_port(address)
        try:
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
        for stream in self._streams:
            stream.drain()
        await self._server.stop(_DRAIN_S)

    def _bind(self, descriptor: Any, handle: Handler) -> Any:
        kinds = map(GetMessageClass, (descriptor.input_type, descriptor.output_type))
        method = _Method(descriptor.name, next(kinds), next(kinds), handle)
        if descriptor.client_streaming:
            return grpc.stream_stream_rpc_method_handler(partial(self._serve_stream, method))
        return grpc.unary_unary_rpc_method_handler(partial(self._serve_unary, method))

    async def _serve_unary(self, method: _Method, data: bytes, context: Any) -> bytes:
        await self._admit(context)
        arrival, failure = self._metrics.arrived(), None
        try:
            answer = await method.handle(*parse(method.request, data))
            if isinstance(answer, Message):
                return answer.SerializeToString()
            return (await answer.replies if isinstance(answer, Later) else answer)[0]
        except asyncio.CancelledError as cancelled:
            failure = cancelled
            raise
        except Exception as fault:
            failure = error = _as_error(method, fault)  # type: ignore[assignment]
        finally:
            self._metrics.answered(method.name, arrival, failure)
        return await context.abort(*as_status(error))  # type: ignore[no-any-return]

    async def _serve_stream(self, method: _Method, _requests: Any, context: Any) -> None:
        await self._admit(context)
        stream = Stream(context, partial(self._begin, method))
        self._streams.add(stream)
        try:
            await stream.serve()
        finally:
            self._streams.discard(stream)
        if stream.was_drained:
            await context.abort(*as_status(Unavailable("the server is stopping")))

    async def _begin(self, method: _Method, data: bytes) -> Answer:
        arrival, request_id = self._metrics.arrived(), 0
        try:
            request, payload = parse(method.request, data)
            request_id = request.id
            answer: Any = await method.handle(request, payload)
        except BaseException as fault:
            return self._refuse(method, request_id, arrival, fault)
        if isinstance(answer, Later):
            finishing = self._finish(method, request_id, arrival, answer.replies)
            return Later(finishing, answer.size_bytes)
        self._metrics.answered(method.name, arrival, None)
        return answer  # type: ignore[no-any-return]

    async def _finish(
        self, method: _Method, request_id: int, arrival: float, work: Awaitable[Sequence[bytes]]
    ) -> Sequence[bytes]:
        try:
            replies = await work
        except BaseException as fault:
            return self._refuse(method, request_id, arrival, fault)
        self._metrics.answered(method.name, arrival, None)
        return replies

    def _refuse(
        self, method: _Method, request_id: int, arrival: float, fault: BaseException
    ) -> Sequence[bytes]:
        if not isinstance(fault, Exception):
            self._metrics.answered(method.name, arrival, fault)
            raise fault
        error = _as_error(method, fault)
        self._metrics.answered(method.name, arrival, error)
        return [method.response(id=request_id, error=encode_error(error)).SerializeToString()]

    async def _admit(self, context: Any) -> None:
        for key, value in context.invocation_metadata():
            if key == SHARD_INSTANCE_KEY and value != self._instance:
                await context.abort(*as_status(Unavailable("that shard is no longer here")))


def check_port(address: Address) -> None:
    """Say why an address cannot be listened on, which gRPC does only in its log."""
    try:
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        with socket.socket(family) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(address)
    except OSError as error:
        raise FailedPrecondition(f"cannot listen on {address}: {error.strerror}") from None


def _as_error(method: _Method, fault: Exception) -> Error:
    if isinstance(fault, Error):
        return fault
    _log.error("%s failed", method.name, exc_info=fault)
    error = Internal(f"{method.name} failed in the server: {type(fault).__name__}: {fault}")
    error.maybe_applied = True
    return error
