"""The empty gRPC server's turns. Requests are embedserve's own, packed before the clock starts."""

import asyncio
import statistics
import time
from collections.abc import Callable
from contextlib import closing
from itertools import repeat

from embedserve import TableDefinition
from embedserve.core.dtypes import Array, Keys
from embedserve.core.reads import Read
from embedserve.core.tickets import Push
from embedserve.core.updates import Operation, Update
from embedserve.engine.table.repeats import without_repeats
from embedserve.wire.messages.lookups import encode_lookup
from embedserve.wire.messages.pushes import encode_push
from loadtests.bench.bench import EMPTY
from loadtests.bench.turns import Turn, timed
from loadtests.peers.empty_grpc import AsyncEmptyStream, EmptyStream, asking_for
from loadtests.peers.pipelining import finish_all

_ACKNOWLEDGEMENT_BYTES = 2
_BLOCKING, _ASYNCIO = f"{EMPTY}, blocking", f"{EMPTY}, asyncio"


class Ceiling:
    """A long-lived stream on each of gRPC's clients. A turn repeats its first batch's request."""

    def __init__(
        self, address: str, loop: asyncio.Runner, request_for: Callable[[Keys], bytes]
    ) -> None:
        async def connect() -> AsyncEmptyStream:
            return AsyncEmptyStream(address)

        self._loop, self._request_for = loop, request_for
        self._blocking, self._async = EmptyStream(address), loop.run(connect())

    def rates(self, window: int) -> dict[str, Turn]:
        def blocking(batches: Keys) -> float:
            calls = map(self._blocking.send, repeat(self._request_for(batches[0]), len(batches)))
            return timed(finish_all, calls, window) / len(batches)

        def on_asyncio(batches: Keys) -> float:
            exchange = self._async.exchange(self._request_for(batches[0]), len(batches), window)
            return timed(self._loop.run, exchange) / len(batches)

        return {_BLOCKING: blocking, _ASYNCIO: on_asyncio}

    def latencies(self) -> dict[str, Turn]:
        def blocking(batches: Keys) -> float:
            request = self._request_for(batches[0])
            return statistics.median(timed(lambda: self._blocking.send(request)()) for _ in batches)

        async def on_asyncio(batches: Keys) -> float:
            request, seconds = self._request_for(batches[0]), []
            for _ in batches:
                start = time.perf_counter()
                await self._async.exchange(request, 1, 1)
                seconds.append(time.perf_counter() - start)
            return statistics.median(seconds)

        return {_BLOCKING: blocking, _ASYNCIO: lambda batches: self._loop.run(on_asyncio(batches))}

    def close(self) -> None:
        self._blocking.close()
        self._loop.run(self._async.close())


def empty_pushes(
    address: str, loop: asyncio.Runner, table: TableDefinition, values: Array
) -> "closing[Ceiling]":
    def request_for(keys: Keys) -> bytes:
        request = encode_push(1, Push([Update(table, Operation.ADD, keys, values)]))
        return asking_for(_ACKNOWLEDGEMENT_BYTES, request)

    return closing(Ceiling(address, loop, request_for))


def empty_lookups(address: str, loop: asyncio.Runner, table: TableDefinition) -> "closing[Ceiling]":
    def request_for(keys: Keys) -> bytes:
        """The reply is as small as a shard's, which leaves out the rows that repeat."""
        row_bytes = table.dim * table.numpy_dtype.itemsize
        sent, places = without_repeats(keys, row_bytes)
        reply_bytes = len(sent) * row_bytes + (0 if places is None else places.nbytes)
        return asking_for(reply_bytes, encode_lookup(1, [Read(table, keys)]))

    return closing(Ceiling(address, loop, request_for))
