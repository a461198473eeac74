"""A Redis or Valkey server on a free loopback port, which stores nothing unless asked to."""

import shutil
import socket
import subprocess
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import redis

from embedserve.core.limits import MIB
from loadtests.durability.victim import wait_until

_INSTALLED = Path(__file__).parents[2] / ".tools/redis/bin/redis-server"


class RedisServer:
    def __init__(self, port: int) -> None:
        self._port = port
        self._options = {"host": "127.0.0.1", "port": port, "protocol": 2, "socket_timeout": None}
        self.client = redis.Redis(**self._options)

    def connect(self, database: int) -> redis.Connection:
        """A bare connection, which spares each call redis-py's pool, retries and callbacks."""
        return redis.Connection(db=database, socket_read_size=MIB, **self._options)

    @contextmanager
    def append_log(self) -> Iterator[None]:
        """Synced every second. It begins with a copy of the data, which is waited for."""

        def has_begun() -> bool:
            state = self.client.info("persistence")
            return not (state["aof_rewrite_in_progress"] or state["aof_rewrite_scheduled"])

        self.client.config_set("appendfsync", "everysec")
        self.client.config_set("appendonly", "yes")
        wait_until(has_begun, "Redis has begun its log")
        yield
        self.client.config_set("appendonly", "no")

    def listens(self) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self._port)) == 0


def find_program() -> str:
    for name in ("redis-server", "valkey-server", _INSTALLED):
        if program := shutil.which(name):
            return program
    raise FileNotFoundError("there is no redis-server or valkey-server: `make bench` installs one")


def describe_version() -> str:
    return subprocess.check_output([find_program(), "--version"], text=True).partition(" sha")[0]


@contextmanager
def redis_server(folder: Path) -> Iterator[RedisServer]:
    with closing(socket.create_server(("127.0.0.1", 0))) as free:
        port = free.getsockname()[1]
    flags = ("--bind", "127.0.0.1", "--port", str(port), "--dir", str(folder), "--save", "")
    with subprocess.Popen([find_program(), *flags], stdout=subprocess.DEVNULL) as process:
        try:
            server = RedisServer(port)
            wait_until(server.listens, "Redis listens", timeout_s=30)
            yield server
        finally:
            process.terminate()
