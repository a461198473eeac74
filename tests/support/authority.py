"""A certificate authority of the tests' own."""

from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509 import ExtendedKeyUsageOID

PEM = serialization.Encoding.PEM


class Authority:
    def __init__(self, folder, name):
        self._folder, self._name = folder, name
        self._key = ec.generate_private_key(ec.SECP256R1())
        self.cert = self._sign(name, self._key, x509.BasicConstraints(True, None))

    def issue(self, host, *, for_client=False):
        """The paths of a certificate that is fit for one end only, and of its key."""
        key, key_path = ec.generate_private_key(ec.SECP256R1()), self._folder / f"{host}.key"
        plain = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        key_path.write_bytes(key.private_bytes(PEM, *plain))
        use = ExtendedKeyUsageOID.CLIENT_AUTH if for_client else ExtendedKeyUsageOID.SERVER_AUTH
        names = x509.SubjectAlternativeName([x509.DNSName(host)])
        return self._sign(host, key, names, x509.ExtendedKeyUsage([use])), key_path

    def _sign(self, subject, key, *extensions):
        issuer, name = (x509.Name.from_rfc4514_string(f"CN={n}") for n in (self._name, subject))
        now, day = datetime.now(UTC), timedelta(days=1)
        builder = x509.CertificateBuilder(
            issuer, name, key.public_key(), x509.random_serial_number(), now - day, now + day
        )
        for extension in extensions:
            builder = builder.add_extension(extension, critical=False)
        path = self._folder / f"{subject}.crt"
        path.write_bytes(builder.sign(self._key, hashes.SHA256()).public_bytes(PEM))
        return path
