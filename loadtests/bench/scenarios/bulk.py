"""Batches of 4,096 rows through one in-memory shard, against every peer."""

from functools import partial
from typing import Any

from loadtests.bench.bench import ACTOR, OURS, REDIS, ROWS, STOCK, WINDOW, Bench
from loadtests.bench.ours import Ours
from loadtests.bench.subject import Subject
from loadtests.bench.turns import Send, Turn, each_key_once, in_flight, one_at_a_time, shortened
from loadtests.peers import redis_plain
from loadtests.peers.ray_actor import ActorRows
from loadtests.peers.redis_rows import RedisRows
from loadtests.peers.stock_grpc import stock_client

PUSH = f"push of {ROWS:,} rows, {WINDOW} in flight"
LOOKUP = f"lookup of {ROWS:,} rows, one at a time"
PIPELINED_LOOKUP = f"lookup of {ROWS:,} rows, {WINDOW} in flight"
_PLAIN_REDIS = f"{REDIS}, plain redis-py"

_Redis = Subject[RedisRows]
_Actor = Subject[ActorRows]


def push(bench: Bench, ours: Subject[Ours], redis: _Redis, actor: _Actor) -> None:
    plain = redis.pushing(partial(redis_plain.read_add_write, redis.store.server))
    with stock_client(ours.store.address, ours.store.table.name) as stock:
        turns = {
            OURS: ours.pushing(ours.store.add_all),
            **redis_pushes(redis, shorter=16),
            _PLAIN_REDIS: shortened(plain, 32),
            ACTOR: actor.pushing(partial(actor.store.add_all, window=WINDOW)),
            STOCK: shortened(ours.pushing(partial(stock.add_all, window=WINDOW)), 2),
        }
        pushes = bench.compare(PUSH, turns)
    pushes.speed_at_least(20, 12, over=REDIS)
    pushes.speed_at_least(2.5, over=ACTOR)


def lookup(bench: Bench, ours: Subject[Ours], redis: _Redis, actor: _Actor) -> None:
    with stock_client(ours.store.address, ours.store.table.name) as stock:

        def peers(window: int) -> dict[str, Turn]:
            def reading(peer: Subject[Any], send: Send, shorter: int) -> Turn:
                return shortened(peer.reading(in_flight(send, window)), shorter)

            from_redis, from_actor = redis.store.send_get, actor.store.send_get
            return {
                f"{REDIS}, MGET": reading(redis, from_redis, 8),
                f"{REDIS}, distinct keys": reading(redis, each_key_once(from_redis), 8),
                f"{ACTOR}, all keys": reading(actor, from_actor, 2),
                f"{ACTOR}, distinct keys": reading(actor, each_key_once(from_actor), 2),
                STOCK: reading(ours, stock.send_get, 2),
            }

        own = ours.reading(one_at_a_time(ours.store.get))
        plain = redis.reading(one_at_a_time(partial(redis_plain.get, redis.store.server)))
        single = bench.compare(LOOKUP, {OURS: own, _PLAIN_REDIS: shortened(plain, 16), **peers(1)})
        pipelined = bench.compare(PIPELINED_LOOKUP, shared_lookups(ours) | peers(WINDOW))
    single.speed_at_least(6, 4, over=REDIS)
    pipelined.speed_at_least(2.5, over=ACTOR)


def redis_pushes(redis: _Redis, shorter: int, name: str = REDIS) -> dict[str, Turn]:
    by_script = partial(redis.store.add_by_script, window=WINDOW)
    return {
        f"{name}, read-add-write": shortened(redis.pushing(redis.store.read_add_write), shorter),
        f"{name}, Lua": shortened(redis.pushing(by_script), shorter),
    }


def shared_lookups(ours: Subject[Ours], name: str = OURS) -> dict[str, Turn]:
    readers = ours.store.readers(WINDOW)
    return {f"{name}, {way}": ours.reading(reader) for way, reader in readers.items()}
