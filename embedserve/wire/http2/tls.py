"""TLS contexts for HTTP/2."""

import os
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def context_for(
    protocol: "ssl._SSLMethod", cert: Path | bytes | None, key: Path | bytes | None
) -> ssl.SSLContext:
    """A client's or a server's, which presents this PEM certificate chain, if given one."""
    context = ssl.SSLContext(protocol)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.options |= ssl.OP_NO_RENEGOTIATION
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # trust an intermediate, as grpcio does
    context.set_alpn_protocols(["h2"])
    if cert and key:
        with _as_path(cert) as cert_path, _as_path(key) as key_path:
            context.load_cert_chain(cert_path, key_path, password="")
    return context


def trust(context: ssl.SSLContext, authorities: bytes) -> None:
    context.load_verify_locations(cadata=authorities.decode("ascii", errors="ignore"))


@contextmanager
def _as_path(pem: Path | bytes) -> Iterator[Path]:
    """`ssl` reads keys only from paths. Bytes get a pipe's, so that no key reaches a disk."""
    if isinstance(pem, Path):
        yield pem
        return
    reading, writing = os.pipe()
    try:
        with os.fdopen(writing, "wb", buffering=0) as pipe:
            os.set_blocking(writing, False)  # a chain too long for the pipe then fails to load
            pipe.write(pem)
        yield Path(f"/dev/fd/{reading}")
    finally:
        os.close(reading)
