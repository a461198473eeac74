"""Many callers of a few keys who share one client, against a unary call for each."""

from typing import Any

import grpc

from embedserve.core.dtypes import Array, Keys
from embedserve.core.reads import Read
from embedserve.v1 import cluster_pb2, rows_pb2
from embedserve.wire.addresses import CHANNEL_OPTIONS, PATHS, Address
from embedserve.wire.messages.lookups import decode_results, encode_lookup
from embedserve.wire.messages.payload import parse
from loadtests.bench.bench import OURS, Bench
from loadtests.bench.ours import Ours, by_tasks
from loadtests.bench.scenarios.bulk import shared_lookups
from loadtests.bench.subject import Subject
from loadtests.bench.turns import shortened

_CALLERS, _ROWS = 64, 16
_UNARY = "unary calls"


def callers(bench: Bench, ours: Subject[Ours]) -> None:
    table, shard = ours.store.table.definition, _first_shard(ours.store.address)

    async def connect() -> grpc.aio.Channel:  # a channel belongs to the loop that it is made on
        return grpc.aio.insecure_channel(str(shard), CHANNEL_OPTIONS)

    channel = bench.loop.run(connect())
    call: Any = channel.unary_unary(PATHS["Lookup"])

    async def get(keys: Keys) -> Array:
        read = Read(table, keys)
        reply, payload = parse(rows_pb2.LookupResponse, await call(encode_lookup(1, [read])))
        return decode_results([read], reply, payload)[0].rows

    turns = shared_lookups(ours, callers=_CALLERS)
    turns[_UNARY] = shortened(ours.reading(by_tasks(bench.loop, get, _CALLERS)), 2)
    title = f"{_CALLERS} callers of {_ROWS} rows each"
    lookups = bench.compare(title, turns, rows=_ROWS, length=12)
    lookups.speed_at_least(5, over=_UNARY, side=f"{OURS}, tasks")
    bench.loop.run(channel.close(None))


def _first_shard(gateway: str) -> Address:
    with grpc.insecure_channel(gateway, CHANNEL_OPTIONS) as channel:
        call: Any = channel.unary_unary(PATHS["GetShardMap"])
        shard = cluster_pb2.GetShardMapResponse.FromString(call(b"")).shards[0]
    return Address(shard.host or Address.parse(gateway).host, shard.port)
