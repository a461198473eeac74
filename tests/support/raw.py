"""The API as a client in another language sees it: generated stubs and nothing else."""

import grpc
import pytest

from embedserve.v1 import cluster_pb2, cluster_pb2_grpc, rows_pb2_grpc, tables_pb2_grpc


class RawClient:
    def __init__(self, address):
        self.channel = grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])
        self.rows = rows_pb2_grpc.RowServiceStub(self.channel)
        self.tables = tables_pb2_grpc.TableServiceStub(self.channel)
        self.cluster = cluster_pb2_grpc.ClusterServiceStub(self.channel)

    def shard(self, shard):
        address = self.cluster.GetShardMap(cluster_pb2.GetShardMapRequest()).shards[shard]
        return RawClient(f"{address.host}:{address.port}")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.channel.close()


def failure(call, *arguments, **options):
    """The status name and message that a unary call fails with."""
    with pytest.raises(grpc.RpcError) as caught:
        call(*arguments, **options)
    return caught.value.code().name, caught.value.details()
