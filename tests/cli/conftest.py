import json
import socket
from typing import NamedTuple

import pytest

from embedserve import Client
from embedserve.cli.app import run


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def text(self):
        assert (self.status, self.err) == (0, "")
        return self.out

    @property
    def json(self):
        return json.loads(self.text, parse_constant=lambda word: pytest.fail(f"{word} in JSON"))

    @property
    def complaint(self):
        assert self.status != 0
        (line,) = self.err.splitlines()
        assert line.startswith("embedserve: ")
        return line


@pytest.fixture
def client(server, patient):
    """One route is enough here: it only sets the scene."""
    with Client(server.address, timeout_s=60) as client:
        yield client


@pytest.fixture
def nowhere():
    """An address of our own at which nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


@pytest.fixture
def offline(capsys, monkeypatch, nowhere):
    """Runs a command in this process, with no server to call."""
    monkeypatch.setenv("EMBEDSERVE_ADDRESS", nowhere)
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    return lambda *words: Outcome(run([str(word) for word in words]), *capsys.readouterr())


@pytest.fixture
def cli(offline, monkeypatch, server):
    """Runs a command in this process, against the shared server."""
    monkeypatch.setenv("EMBEDSERVE_ADDRESS", server.address)
    return offline
