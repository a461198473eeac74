"""What a client presents, and whom it trusts."""

import os
import socket
import ssl
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

import grpc

from embedserve.core.errors import InvalidArgument
from embedserve.wire.addresses import CHANNEL_OPTIONS, Address
from embedserve.wire.http2.tls import context_for, trust

AUTHORIZATION_KEY = "authorization"
_CONNECT_TIMEOUT_S = 10.0

# A file's path, or its contents as bytes.
Pem: TypeAlias = str | os.PathLike[str] | bytes


@dataclass(frozen=True)
class Tls:
    """Trust `ca`, or the public authorities. `cert` and `key` are for mutual TLS.

    The certificate must be for `server_name`, which defaults to the host in the client's address.
    Shards present the gateway's certificate, so it need not name them.
    """

    ca: Pem | None = None
    cert: Pem | None = None
    key: Pem | None = field(default=None, repr=False)
    server_name: str | None = None


class Credentials:
    """Opens connections, by grpcio and on plain sockets alike."""

    def __init__(self, host: str = "", token: str | None = None, tls: Tls | bool | None = None):
        if token is not None and not is_token(token):
            raise InvalidArgument("a token must be printable ASCII, without spaces or commas")
        if not isinstance(tls, Tls | bool | None):
            raise InvalidArgument(f"tls must be True or a Tls; got {type(tls).__name__}")
        self.metadata = ((AUTHORIZATION_KEY, f"Bearer {token}"),) if token else ()
        self.server_name = ""  # that the certificate must have, if there is TLS
        if tls:
            tls = Tls() if tls is True else tls
            if (tls.cert is None) != (tls.key is None):
                raise InvalidArgument("a client certificate and its key go together")
            self._ca, self._key, self._cert = (
                read_pem(pem) if pem else None for pem in (tls.ca, tls.key, tls.cert)
            )
            self.server_name = tls.server_name or host

    def open_channel(self, flavour: Any, target: str) -> Any:
        """A channel of `grpc` or of `grpc.aio`."""
        if not self.server_name:
            return flavour.insecure_channel(target, CHANNEL_OPTIONS)
        options = [*CHANNEL_OPTIONS, ("grpc.ssl_target_name_override", self.server_name)]
        credentials = grpc.ssl_channel_credentials(self._ca, self._key, self._cert)
        return flavour.secure_channel(target, credentials, options)

    def open_socket(self, address: Address) -> socket.socket:
        """Connect, and shake hands if there is TLS. It blocks, and raises `OSError`."""
        peer = socket.create_connection(address, _CONNECT_TIMEOUT_S)
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if not self.server_name:
            return peer
        with peer:  # the wrapper takes over its descriptor
            secure = self._context.wrap_socket(peer, server_hostname=self.server_name)
        if secure.selected_alpn_protocol() != "h2":
            secure.close()
            raise OSError("the server does not offer HTTP/2 in its TLS handshake")
        return secure

    @cached_property
    def _context(self) -> ssl.SSLContext:
        context = context_for(ssl.PROTOCOL_TLS_CLIENT, self._cert, self._key)
        if self._ca:
            trust(context, self._ca)
        elif roots := os.environ.get("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH"):  # as grpcio does
            context.load_verify_locations(roots)
        else:
            context.load_default_certs()
            # grpcio trusts the authorities that it ships, also on a system that has none.
            for bundle in Path(grpc.__file__).parent.glob("_cython/_credentials/*.pem"):
                context.load_verify_locations(bundle)
        return context


def is_token(text: object) -> bool:
    return isinstance(text, str) and bool(text) and all("!" <= c <= "~" and c != "," for c in text)


def read_pem(pem: Pem) -> bytes:
    if isinstance(pem, str) and "-----BEGIN" in pem:  # or a key would end up in an error message
        return pem.encode()
    try:
        data = pem if isinstance(pem, bytes) else Path(pem).expanduser().read_bytes()
    except OSError as error:
        raise InvalidArgument(f"cannot read {pem!s}: {error.strerror}") from None
    if b"-----BEGIN" not in data:
        raise InvalidArgument(f"{'the data' if isinstance(pem, bytes) else pem} is not PEM")
    return data.removeprefix(b"\xef\xbb\xbf")
