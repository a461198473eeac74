"""A real server that is there to be killed, and comes back at the same address."""

import os
import random
import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Self

from embedserve import Client, ShardStatus
from embedserve.cluster.local import SERVE, LocalServer

PATIENCE_S = 240.0
# Below the ports that the system hands out, so that no connection takes it during a restart.
_PORTS = range(20_000, 32_000)


class Victim:
    """`flags` are those of `embedserve serve`. The server has a session of its own."""

    def __init__(self, *flags: str | Path) -> None:
        self.address = f"127.0.0.1:{free_port()}"
        self.client = Client(self.address, timeout_s=PATIENCE_S)
        self._flags = flags
        self.start()

    def start(self, *more_flags: str) -> None:
        """Flags given here beat the earlier ones, from now on."""
        self._flags += more_flags
        flags = ("--listen", self.address, *self._flags)
        self.server = LocalServer(*flags, command=("setsid", *SERVE))

    def flag(self, name: str) -> str | Path:
        """The value that it runs with."""
        return dict(pairwise(self._flags))[name]

    def kill(self) -> None:
        self.server.process.kill()
        self.server.process.communicate()

    def shards(self) -> list[ShardStatus]:
        """Waits until all are up."""
        shards: list[ShardStatus] = []

        def all_up() -> bool:
            shards[:] = self.client.status().shards
            return all(shard.up for shard in shards)

        wait_until(all_up, "all shards are up")
        return shards

    def kill_shards(self, *ids: int) -> None:
        pids = [shard.pid for shard in self.shards() if shard.id in ids]
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
        wait_until(lambda: not {*pids} & running_processes().keys(), "the shards have died")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self.server:
            self.client.close()


def wait_until(holds: Callable[[], object], what: str, timeout_s: float = PATIENCE_S) -> None:
    deadline = time.monotonic() + timeout_s
    while not holds():
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout_s:g} s in vain until {what}")
        time.sleep(0.05)


def running_processes() -> dict[int, int]:
    """Each one's session, by process id."""
    sessions = {}
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            state, _, _, session, *_ = (path / "stat").read_text().rpartition(")")[2].split()
            if state != "Z":
                sessions[int(path.name)] = int(session)
    return sessions


def free_port() -> int:
    while True:
        with suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port := random.SystemRandom().choice(_PORTS)))
            return port
