"""What a client presents, and whom it trusts."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

import grpc

from embedserve.core.errors import InvalidArgument
from embedserve.wire.addresses import CHANNEL_OPTIONS

AUTHORIZATION_KEY = "authorization"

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
    def __init__(self, host: str = "", token: str | None = None, tls: Tls | bool | None = None):
        if token is not None and not is_token(token):
            raise InvalidArgument("a token must be printable ASCII, without spaces or commas")
        if not isinstance(tls, Tls | bool | None):
            raise InvalidArgument(f"tls must be True or a Tls; got {type(tls).__name__}")
        self.metadata = ((AUTHORIZATION_KEY, f"Bearer {token}"),) if token else ()
        self._secure: tuple[Any, ...] = ()
        if tls:
            tls = Tls() if tls is True else tls
            if (tls.cert is None) != (tls.key is None):
                raise InvalidArgument("a client certificate and its key go together")
            pems = [read_pem(pem) if pem else None for pem in (tls.ca, tls.key, tls.cert)]
            name = ("grpc.ssl_target_name_override", tls.server_name or host)
            self._secure = (grpc.ssl_channel_credentials(*pems), [*CHANNEL_OPTIONS, name])

    def connect(self, flavour: Any, target: str) -> Any:
        """A channel of `grpc` or of `grpc.aio`."""
        if self._secure:
            return flavour.secure_channel(target, *self._secure)
        return flavour.insecure_channel(target, CHANNEL_OPTIONS)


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
