"""The API as a client in another language sees it: generated stubs and nothing else."""

import grpc
import pytest

from embedserve.v1 import cluster_pb2, cluster_pb2_grpc, rows_pb2_grpc, tables_pb2_grpc


class RawClient:
    def __init__(self, address, tls=None, options=()):
        options = [("grpc.enable_http_proxy", 0), *options]
        if tls:
            pems = [path and path.read_bytes() for path in (tls.ca, tls.key, tls.cert)]
            options.append(("grpc.ssl_target_name_override", "localhost"))
            self.channel = grpc.secure_channel(
                address, grpc.ssl_channel_credentials(*pems), options
            )
        else:
            self.channel = grpc.insecure_channel(address, options)
        self.address, self._tls = address, tls
        self.rows = rows_pb2_grpc.RowServiceStub(self.channel)
        self.tables = tables_pb2_grpc.TableServiceStub(self.channel)
        self.cluster = cluster_pb2_grpc.ClusterServiceStub(self.channel)

    def shard(self, shard, port="port", **options):
        """A client of that shard's `port`, or of its "stream_port"."""
        listed = self.cluster.GetShardMap(cluster_pb2.GetShardMapRequest(), **options).shards
        return RawClient(f"{listed[shard].host}:{getattr(listed[shard], port)}", self._tls)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.channel.close()


def failure(call, *arguments, **options):
    """The status name and message that a unary call fails with."""
    with pytest.raises(grpc.RpcError) as caught:
        call(*arguments, **options)
    return caught.value.code().name, caught.value.details()
