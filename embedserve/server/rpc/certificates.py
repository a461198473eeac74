"""The server's side of TLS."""

import ssl
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

import grpc
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from embedserve.core.errors import InvalidArgument
from embedserve.wire.credentials import Tls, read_pem
from embedserve.wire.http2.tls import context_for, trust

_INNER_NAME = "shards.embedserve.invalid"


@dataclass(frozen=True)
class Identity:
    cert: bytes
    key: bytes = field(repr=False)


@dataclass(frozen=True)
class ServerTls:
    """The files are read on each node, so the operator's key never travels.

    The gateway and its shards know each other by `inner`, which is made for one run. So the
    operator's certificate need neither name the shards nor be fit for a client.
    """

    cert: Path
    key: Path
    client_ca: Path | None
    inner: Identity = field(default_factory=lambda: self_signed(_INNER_NAME))

    @property
    def toward_shards(self) -> Tls:
        return Tls(self.inner.cert, self.inner.cert, self.inner.key, _INNER_NAME)

    def credentials(self) -> grpc.ServerCredentials:
        """For grpcio. A client that asks for the inner name gets the inner certificate."""
        identities = [(read_pem(self.key), read_pem(self.cert)), (self.inner.key, self.inner.cert)]
        trusted = read_pem(self.client_ca) + b"\n" + self.inner.cert if self.client_ca else None
        self.context()  # which says what is wrong with a file; grpcio would only fail to bind
        return grpc.ssl_server_credentials(identities, trusted, require_client_auth=bool(trusted))

    def context(self) -> ssl.SSLContext:
        """The same, for a stream port."""
        try:
            own = self._context_for(self.cert, self.key)
        except ssl.SSLError as error:
            raise InvalidArgument(
                f"{self.cert} and {self.key} must be a certificate and its unencrypted key, and "
                f"a client CA must be certificates: {error.reason or 'not PEM'}"
            ) from None
        inner = self._context_for(self.inner.cert, self.inner.key)

        def choose(peer: ssl.SSLObject | ssl.SSLSocket, name: str | None, _: object) -> None:
            if name == _INNER_NAME:
                peer.context = inner

        own.sni_callback = choose
        return own

    def _context_for(self, cert: Path | bytes, key: Path | bytes) -> ssl.SSLContext:
        context = context_for(ssl.PROTOCOL_TLS_SERVER, cert, key)
        if self.client_ca:
            context.verify_mode = ssl.CERT_REQUIRED
            trust(context, read_pem(self.client_ca))
            trust(context, self.inner.cert)
        return context


def self_signed(host: str) -> Identity:
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, host)])
    cert = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        .not_valid_before(datetime(2000, 1, 1, tzinfo=UTC))
        .not_valid_after(datetime(9999, 12, 31, tzinfo=UTC))
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(host)]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    return Identity(
        cert.public_bytes(pem), key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain)
    )
