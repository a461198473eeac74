"""The empty gRPC server's turns. Requests are embedserve's own, packed before the clock starts."""

import statistics
from contextlib import closing
from itertools import repeat

from embedserve import TableDefinition
from embedserve.core.dtypes import Array, Keys
from embedserve.core.reads import Read
from embedserve.core.tickets import Push
from embedserve.core.updates import Operation, Update
from embedserve.wire.lookups import encode_lookup
from embedserve.wire.pushes import encode_push
from loadtests.bench.turns import Turn, timed
from loadtests.peers.empty_grpc import EmptyStream
from loadtests.peers.pipelining import finish_all

_ACKNOWLEDGEMENT_BYTES = 2


class Ceiling:
    """One long-lived stream, as a client has, that repeats one request."""

    def __init__(self, address: str, request: bytes, reply_bytes: int) -> None:
        self._stream, self._request = EmptyStream(address, reply_bytes), request

    def rate(self, window: int) -> Turn:
        def turn(batches: Keys) -> float:
            calls = map(self._stream.send, repeat(self._request, len(batches)))
            return timed(finish_all, calls, window) / len(batches)

        return turn

    def latency(self, batches: Keys) -> float:
        return statistics.median(timed(lambda: self._stream.send(self._request)()) for _ in batches)

    def close(self) -> None:
        self._stream.close()


def empty_pushes(
    address: str, table: TableDefinition, keys: Keys, values: Array
) -> "closing[Ceiling]":
    request = encode_push(1, Push([Update(table, Operation.ADD, keys, values)]))
    return closing(Ceiling(address, request, _ACKNOWLEDGEMENT_BYTES))


def empty_lookups(address: str, table: TableDefinition, keys: Keys) -> "closing[Ceiling]":
    reply_bytes = len(keys) * table.dim * table.numpy_dtype.itemsize
    return closing(Ceiling(address, encode_lookup(1, [Read(table, keys)]), reply_bytes))
