"""Plain HTTP on the event loop: one request a connection, and no thread for a client that idles."""

import asyncio
import io
import logging
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from http.client import HTTPException, parse_headers
from typing import Any
from urllib.parse import unquote, urlsplit
from wsgiref.types import WSGIApplication, WSGIEnvironment

from embedserve.core.errors import FailedPrecondition
from embedserve.wire.addresses import Address

MOST_CONNECTIONS = 64
_CONNECTION_LIFE_S = 60.0
_BAD_REQUEST = b"HTTP/1.0 400 Bad Request\r\n\r\n"
_SERVER_ERROR = b"HTTP/1.0 500 Internal Server Error\r\n\r\n"
_log = logging.getLogger(__name__)


class HttpPort:
    """Listens from when it is made. `answer` gives a whole response, as `respond` does.

    `on_full` is called when a connection is closed to make room for another.
    """

    def __init__(
        self,
        address: Address,
        answer: Callable[[WSGIEnvironment], Awaitable[bytes]],
        on_full: Callable[[], None],
    ) -> None:
        try:
            family, *_, place = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)[0]
            is_dual = address.host == "::" and socket.has_dualstack_ipv6()
            listener = socket.create_server(place, family=family, dualstack_ipv6=is_dual)
        except OSError as error:
            raise FailedPrecondition(f"cannot listen on {address}: {error.strerror}") from None
        self.address = Address(address.host, listener.getsockname()[1])
        self._answer, self._on_full = answer, on_full
        # Oldest first, each with whether its request has arrived.
        self._connections: dict[asyncio.StreamWriter, bool] = {}
        self._server = asyncio.create_task(asyncio.start_server(self._serve, sock=listener))

    async def close(self) -> None:
        (await self._server).close()
        for writer in self._connections:
            writer.transport.abort()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if len(self._connections) >= MOST_CONNECTIONS:  # an idle one gives way, if there is one
            oldest = min(self._connections, key=self._connections.__getitem__)
            del self._connections[oldest]
            oldest.transport.abort()
            self._on_full()
        self._connections[writer] = False
        try:
            with suppress(OSError, EOFError):  # the client has gone, or is too slow
                async with asyncio.timeout(_CONNECTION_LIFE_S):
                    response = await self._response(reader, writer)
                    if not writer.is_closing():
                        writer.write(response)
                        writer.close()
                        await writer.wait_closed()
        finally:
            self._connections.pop(writer, None)
            writer.transport.abort()

    async def _response(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> bytes:
        try:
            request = _parse(await reader.readuntil(b"\r\n\r\n"))
        except (ValueError, HTTPException, asyncio.LimitOverrunError):
            return _BAD_REQUEST
        if writer in self._connections:
            self._connections[writer] = True
        try:
            return await self._answer(request)
        except Exception:
            _log.exception("cannot answer %s", request["PATH_INFO"])
            return _SERVER_ERROR


def respond(application: WSGIApplication, request: WSGIEnvironment) -> bytes:
    lines: list[str] = []

    def start(status: str, headers: list[tuple[str, str]], *_: object) -> Any:
        lines.extend([f"HTTP/1.0 {status}", *map(": ".join, headers)])

    body = b"".join(application(request, start))
    head = "\r\n".join([*lines, f"Content-Length: {len(body)}", "", ""]).encode("latin-1")
    return head if request["REQUEST_METHOD"] == "HEAD" else head + body


def _parse(head: bytes) -> WSGIEnvironment:
    lines = io.BytesIO(head)
    method, target, _ = lines.readline().decode("latin-1").split()
    url, headers = urlsplit(target), parse_headers(lines)
    return {
        "REQUEST_METHOD": method,
        "PATH_INFO": unquote(url.path),
        "QUERY_STRING": url.query,
        **{f"HTTP_{name.upper().replace('-', '_')}": value for name, value in headers.items()},
    }
