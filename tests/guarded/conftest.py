"""A server with mutual TLS, tokens, a JSON log and small limits."""

import json
import os

import pytest

from embedserve import Client, Tls
from embedserve.cluster.local import LocalServer
from tests.support.authority import Authority
from tests.support.patience import PATIENT_SERVE
from tests.support.raw import RawClient

LIMITS = {
    "message-bytes": "8MiB",
    "reply-bytes": "32MiB",
    "bytes-in-flight": "8MiB",
    "streams": 24,
    "tables": 4,
    "writers": 48,
    "shard-memory-bytes": "16MiB",
}


@pytest.fixture(scope="package")
def tokens():
    return {role: f"{role}-{os.urandom(12).hex()}" for role in ("read", "write", "admin")}


@pytest.fixture(scope="package")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("tls"), "authority")


@pytest.fixture(scope="package")
def tls(authority):
    return Tls(authority.cert, *authority.issue("trainer", for_client=True), "localhost")


@pytest.fixture(scope="package")
def server(authority, tokens):
    cert, key = authority.issue("localhost")
    file = cert.with_name("tokens")
    file.write_text(f"# rankers\nread:{tokens['read']}\n\nwrite {tokens['write']}\n")
    flags = ["--shards", "2", "--in-memory", "--log-format", "json", "--tokens-file", file]
    flags += ["--tls-cert", cert, "--tls-key", key, "--tls-client-ca", authority.cert]
    flags += [f"--max-{name}={value}" for name, value in LIMITS.items()]
    environment = os.environ | {"EMBEDSERVE_TOKENS": f"admin:{tokens['admin']}"}
    with LocalServer(*flags, command=PATIENT_SERVE, environment=environment) as server:
        yield server
        assert server.stop() == 0
        assert not any(token in server.log for token in tokens.values())
        assert {json.loads(line)["level"] for line in server.log.splitlines()} == {"info"}, (
            server.log
        )


@pytest.fixture
def connect(server, tls, tokens, patient):
    def connect(role="admin", **options):
        return Client(server.address, **{"token": tokens.get(role), "tls": tls} | options)

    return connect


@pytest.fixture
def client(connect):
    with connect() as client:
        yield client


@pytest.fixture
def raw(server, tls):
    with RawClient(server.address, tls) as raw:
        yield raw


@pytest.fixture
def admin(tokens):
    """The options of a raw call."""
    return {"metadata": [("authorization", f"Bearer {tokens['admin']}")]}
