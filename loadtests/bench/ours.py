"""embedserve as its users call it: one table, through the blocking and the asyncio client."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

from embedserve import AsyncClient, AsyncTable, Client, Table
from embedserve.cluster.local import LocalServer
from embedserve.core.dtypes import Array, Keys
from loadtests.bench.bench import DIM, WINDOW
from loadtests.bench.turns import Reader, Take

_MOST_THREADS = 64


@dataclass(frozen=True)
class Ours:
    address: str
    client: Client
    table: Table
    async_table: AsyncTable
    loop: asyncio.Runner
    threads: ThreadPoolExecutor

    def get(self, keys: Keys) -> Array:
        rows: Array = self.table.get(keys)
        return rows

    def set(self, keys: Keys, rows: Array) -> None:
        self.table.set(keys, rows)

    def add_all(self, batches: Keys, values: Array) -> None:
        with self.table.writer(window=WINDOW) as writer:
            for keys in batches:
                writer.add(keys, values)

    def readers(self, callers: int) -> dict[str, Reader]:
        """The ways for several callers to share one client."""
        return {
            "tasks": _by_tasks(self.loop, self.async_table.get, callers),
            "threads": self._by_threads(callers),
        }

    def _by_threads(self, callers: int) -> Reader:
        def read(batches: Keys, take: Take) -> None:
            def call(first: int) -> None:
                for number in range(first, len(batches), callers):
                    take(number, self.table.get(batches[number]))

            list(self.threads.map(call, range(callers)))

        return read


def _by_tasks(
    loop: asyncio.Runner, get: Callable[[Keys], Awaitable[Array]], callers: int
) -> Reader:
    async def read(batches: Keys, take: Take) -> None:
        async def call(first: int) -> None:
            for number in range(first, len(batches), callers):
                take(number, await get(batches[number]))

        await asyncio.gather(*map(call, range(callers)))

    return lambda batches, take: loop.run(read(batches, take))


def in_memory() -> LocalServer:
    return LocalServer("--shards", "1", "--in-memory")


@contextmanager
def connected(
    address: str,
    loop: asyncio.Runner,
    name: str = "rows",
    dim: int = DIM,
    *,
    direct: bool = True,
    deterministic: bool = False,
) -> Iterator[Ours]:
    """The table is made unless it is there."""
    with Client(address, direct=direct) as client, ThreadPoolExecutor(_MOST_THREADS) as threads:
        table = client.create_table(name, dim, deterministic=deterministic, exist_ok=True)
        async_client = AsyncClient(address, direct=direct)
        try:
            yield Ours(address, client, table, loop.run(async_client.table(name)), loop, threads)
        finally:
            loop.run(async_client.close())
