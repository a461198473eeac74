"""embedserve as another language sees it: grpcio and the generated stubs, on a shard's streams.

Messages are built and parsed inside the timed call. Pushes carry no ticket, and are not retried.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count
from queue import SimpleQueue
from typing import Any

import grpc
import numpy as np

from embedserve.core.dtypes import Array, Keys
from embedserve.v1 import cluster_pb2, cluster_pb2_grpc, rows_pb2, rows_pb2_grpc
from embedserve.v1.common_pb2 import Packed, TableRef
from loadtests.peers.pipelining import finish_all

_OPTIONS = [("grpc.enable_http_proxy", 0)]


class _Stream:
    """Responses may come in any order, and several to one request."""

    def __init__(self, method: Any) -> None:
        self._requests: SimpleQueue[Any] = SimpleQueue()
        self._responses = method(iter(self._requests.get, None))
        self._ids = count(1)
        self._arrived: defaultdict[int, list[Any]] = defaultdict(list)

    def send(self, request: Any) -> Callable[[], list[Any]]:
        """Returns what waits for the request's responses."""
        request.id = next(self._ids)
        self._requests.put(request)
        return partial(self._receive, request.id)

    def close(self) -> None:
        self._requests.put(None)

    def _receive(self, request_id: int) -> list[Any]:
        own = self._arrived[request_id]
        while not own or getattr(own[-1], "more", False):
            response = next(self._responses)
            if response.error.code:
                raise RuntimeError(f"{response.error.reason}: {response.error.message}")
            self._arrived[response.id].append(response)
        return self._arrived.pop(request_id)


class StockRows:
    """One float32 table."""

    def __init__(self, channel: grpc.Channel, table: str) -> None:
        stub = _stub(rows_pb2_grpc.RowServiceStub, channel)
        self._lookups, self._pushes = _Stream(stub.LookupStream), _Stream(stub.PushStream)
        self._table = TableRef(name=table)

    def get(self, keys: Keys) -> Array:
        return self.send_get(keys)()

    def add(self, keys: Keys, values: Array) -> None:
        self._send_add(keys, values)()

    def send_get(self, keys: Keys) -> Callable[[], Array]:
        read = rows_pb2.Read(table=self._table, packed_keys=Packed(length=keys.nbytes))
        responses = self._lookups.send(rows_pb2.LookupRequest(payload=keys.tobytes(), reads=[read]))

        def rows() -> Array:
            parts = [_rows_of(each, result) for each in responses() for result in each.results]
            return parts[0] if len(parts) == 1 else np.concatenate(parts)

        return rows

    def add_all(self, batches: Iterable[Keys], values: Array, window: int) -> None:
        finish_all((self._send_add(keys, values) for keys in batches), window)

    def close(self) -> None:
        self._lookups.close()
        self._pushes.close()

    def _send_add(self, keys: Keys, values: Array) -> Callable[[], object]:
        update = rows_pb2.Update(
            table=self._table,
            operation=rows_pb2.OPERATION_ADD,
            packed_keys=Packed(length=keys.nbytes),
            packed_values=Packed(offset=keys.nbytes, length=values.nbytes),
        )
        payload = b"".join((keys.data, values.data))
        return self._pushes.send(rows_pb2.PushRequest(payload=payload, updates=[update]))


@contextmanager
def stock_client(gateway: str, table: str) -> Iterator[StockRows]:
    """The server must have one shard."""
    with grpc.insecure_channel(gateway, _OPTIONS) as channel:
        cluster = _stub(cluster_pb2_grpc.ClusterServiceStub, channel)
        (shard,) = cluster.GetShardMap(cluster_pb2.GetShardMapRequest()).shards
    address = f"{shard.host or gateway.rpartition(':')[0]}:{shard.stream_port or shard.port}"
    with grpc.insecure_channel(address, _OPTIONS) as channel:
        rows = StockRows(channel, table)
        try:
            yield rows
        finally:
            rows.close()


def _stub(kind: Any, channel: grpc.Channel) -> Any:
    """The generated stubs have no annotations."""
    return kind(channel)


def _rows_of(response: rows_pb2.LookupResponse, result: rows_pb2.Result) -> Array:
    packed = result.packed_rows
    values = np.frombuffer(response.payload, np.float32, packed.length // 4, packed.offset)
    return values.reshape(-1, result.dim)
