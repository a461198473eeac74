"""The empty gRPC server's turns. Requests are embedserve's own, packed before the clock starts."""

import statistics
from collections.abc import Callable
from contextlib import closing
from itertools import repeat

from embedserve import TableDefinition
from embedserve.core.dtypes import Array, Keys
from embedserve.core.reads import Read
from embedserve.core.tickets import Push
from embedserve.core.updates import Operation, Update
from embedserve.table.repeats import without_repeats
from embedserve.wire.lookups import encode_lookup
from embedserve.wire.pushes import encode_push
from loadtests.bench.turns import Turn, timed
from loadtests.peers.empty_grpc import EmptyStream, asking_for
from loadtests.peers.pipelining import finish_all

_ACKNOWLEDGEMENT_BYTES = 2


class Ceiling:
    """One long-lived stream, as a client has. It repeats the request for a turn's first batch."""

    def __init__(self, address: str, request_for: Callable[[Keys], bytes]) -> None:
        self._stream, self._request_for = EmptyStream(address), request_for

    def rate(self, window: int) -> Turn:
        def turn(batches: Keys) -> float:
            calls = map(self._stream.send, repeat(self._request_for(batches[0]), len(batches)))
            return timed(finish_all, calls, window) / len(batches)

        return turn

    def latency(self, batches: Keys) -> float:
        request = self._request_for(batches[0])
        return statistics.median(timed(lambda: self._stream.send(request)()) for _ in batches)

    def close(self) -> None:
        self._stream.close()


def empty_pushes(address: str, table: TableDefinition, values: Array) -> "closing[Ceiling]":
    def request_for(keys: Keys) -> bytes:
        request = encode_push(1, Push([Update(table, Operation.ADD, keys, values)]))
        return asking_for(_ACKNOWLEDGEMENT_BYTES, request)

    return closing(Ceiling(address, request_for))


def empty_lookups(address: str, table: TableDefinition) -> "closing[Ceiling]":
    def request_for(keys: Keys) -> bytes:
        """The reply is as small as a shard's, which leaves out the rows that repeat."""
        row_bytes = table.dim * table.numpy_dtype.itemsize
        sent, places = without_repeats(keys, row_bytes)
        reply_bytes = len(sent) * row_bytes + (0 if places is None else places.nbytes)
        return asking_for(reply_bytes, encode_lookup(1, [Read(table, keys)]))

    return closing(Ceiling(address, request_for))
