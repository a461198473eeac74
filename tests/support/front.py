"""A gRPC proxy for a real gateway. It passes for a follower, with the faults that a test sets."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import grpc

from embedserve.core.errors import NotFound, TooStale, Unavailable
from embedserve.v1 import cluster_pb2, rows_pb2, tables_pb2
from embedserve.wire.addresses import PATHS
from embedserve.wire.messages.errors import encode_error, from_rpc_error

_READS = {"Count", "DescribeTable", "Digest", "GetShardMap", "GetStatus", "ListTables", "Scan"}
_READS |= {"TopK", "Changes"}


class Front(grpc.GenericRpcHandler):
    """Use it with `direct=False`. With a `lag_s` of None it passes for the primary."""

    def __init__(self, target, lag_s=0.0):
        self.lag_s, self.has_shard_down, self.lacks = lag_s, False, set()
        self.knows_lag = True
        self.calls = Counter()  # by method; each lookup counts as "Lookup"
        self.thawed, self.holds_rows = threading.Event(), False
        self.thawed.set()
        self._target, self._channel = target, grpc.insecure_channel(target)
        # Asked once: on a busy machine, the gateway's answer can take longer than a probe waits.
        self._status = self._channel.unary_unary(PATHS["GetStatus"])(b"")
        self.address = "127.0.0.1:0"
        self.start()

    def start(self):
        self._server = grpc.server(ThreadPoolExecutor(32), [self])
        self.address = f"127.0.0.1:{self._server.add_insecure_port(self.address)}"
        self._server.start()

    def kill(self):
        self._server.stop(None).wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.thawed.set()
        self.kill()
        self._channel.close()

    def service(self, details):
        path = details.method
        if path.endswith("LookupStream"):
            return grpc.stream_stream_rpc_method_handler(lambda each, _: map(self._look_up, each))
        if path.endswith("TopKStream"):
            top_k = partial(self._call, PATHS["TopK"])
            return grpc.stream_stream_rpc_method_handler(
                lambda each, context: (top_k(data, context) for data in each)
            )
        if path.endswith("PushStream"):
            return grpc.stream_stream_rpc_method_handler(lambda each, _: self._push(path, each))
        return grpc.unary_unary_rpc_method_handler(lambda *given: self._call(path, *given))

    def _push(self, path, requests):
        self.calls["PushStream"] += 1
        assert self.lag_s is None
        return self._channel.stream_stream(path)(requests)

    def _look_up(self, data):
        self.thawed.wait()
        self.calls["Lookup"] += 1
        request, error = rows_pb2.LookupRequest.FromString(data), None
        if 0 < request.max_staleness_s < (self.lag_s or 0):
            error = TooStale(f"{self.address} is too stale")
        elif self.has_shard_down:
            error = Unavailable(f"a shard of {self.address} is down")
        elif any(read.table.name in self.lacks for read in request.reads):
            error = NotFound("there is no such table")
        try:
            if not error:
                return self._channel.unary_unary(PATHS["Lookup"])(data)
        except grpc.RpcError as failure:
            error = from_rpc_error(failure, self._target)
        return rows_pb2.LookupResponse(id=request.id, error=encode_error(error)).SerializeToString()

    def _call(self, path, data, context):
        method = path.rpartition("/")[2]
        if not (self.holds_rows and method == "GetStatus"):
            self.thawed.wait()
        self.calls[method] += 1
        assert self.lag_s is None or method in _READS
        if method in ("DescribeTable", "Count") and any(n.encode() in data for n in self.lacks):
            context.abort(grpc.StatusCode.NOT_FOUND, "there is no such table")
        if method == "GetStatus":
            status = cluster_pb2.GetStatusResponse.FromString(self._status)
            status.shards[0].up = not self.has_shard_down
            if self.lag_s is not None:
                status.primary, status.lag_s = self._target, self.lag_s
            if not self.knows_lag:
                status.ClearField("lag_s")
            return status.SerializeToString()
        try:
            reply = self._channel.unary_unary(path)(data)
        except grpc.RpcError as failure:
            context.abort(failure.code(), failure.details())
        if method == "ListTables":
            tables = tables_pb2.ListTablesResponse.FromString(reply).tables
            kept = [table for table in tables if table.name not in self.lacks]
            return tables_pb2.ListTablesResponse(tables=kept).SerializeToString()
        return reply
