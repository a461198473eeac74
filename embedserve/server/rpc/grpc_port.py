"""A gRPC server with TLS, health and reflection."""

import socket
from collections.abc import Mapping
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from embedserve.core.errors import FailedPrecondition
from embedserve.core.limits import MIB
from embedserve.server.rpc.access import Access
from embedserve.server.rpc.method import Door, Handler, Method
from embedserve.wire.addresses import SERVER_OPTIONS, SERVICES, Address

_DRAIN_S = 10.0


class RpcServer:
    """Serves `handlers`, by method name. Health and reflection need no token."""

    def __init__(self, handlers: Mapping[str, Handler], access: Access, door: Door) -> None:
        self._access, self._door = access, door
        # Our own limits refuse with a cause and a metric. Past them, gRPC's are a backstop.
        most_bytes = min(door.limits.max_message_bytes + 16 * MIB, 2**31 - 1)
        self._server = grpc.aio.server(
            options=[*SERVER_OPTIONS, ("grpc.max_receive_message_length", most_bytes)],
            maximum_concurrent_rpcs=2 * door.limits.max_streams + 64,
        )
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
        self._access.check_exposure(address)
        check_port(address)
        try:
            if tls := self._access.tls:
                port = self._server.add_secure_port(str(address), tls.credentials())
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
        for stream in self._door.streams:
            stream.drain()
        await self._server.stop(_DRAIN_S)

    def _bind(self, descriptor: Any, handle: Handler) -> Any:
        method = Method(descriptor, handle, self._door)
        if descriptor.client_streaming:
            return grpc.stream_stream_rpc_method_handler(method.serve_stream)
        return grpc.stream_unary_rpc_method_handler(method.serve_unary)


def check_port(address: Address) -> None:
    """Say why an address cannot be listened on, which gRPC does only in its log."""
    try:
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        with socket.socket(family) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(address)
    except OSError as error:
        raise FailedPrecondition(f"cannot listen on {address}: {error.strerror}") from None
