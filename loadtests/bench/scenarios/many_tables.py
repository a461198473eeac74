"""A ranker's call for a few rows of each of many tables, against one round trip to Redis."""

from contextlib import closing
from functools import partial

from embedserve.core.dtypes import Array, Keys
from loadtests.bench.bench import DISTRIBUTIONS, OURS, REDIS, Bench, Comparison, Distribution
from loadtests.bench.ours import Ours
from loadtests.bench.race import race
from loadtests.bench.subject import Subject
from loadtests.bench.tables import KEYS_PER_CALL, KEYS_PER_TABLE, TABLES, Tables
from loadtests.bench.turns import Send, Turn, each_key_once, latency
from loadtests.peers.redis_rows import RedisRows

MANY_TABLES = f"{TABLES} tables of {KEYS_PER_TABLE} keys, median latency"


def many_tables(bench: Bench, ours: Subject[Ours], redis: Subject[RedisRows]) -> None:
    def from_redis(send: Send) -> Turn:
        def get(request: Keys) -> Array:
            return send(request)()

        return latency(get, redis.reference.check)

    with closing(Tables(ours.store.client, bench.size.keys)) as tables:

        def draw(keys: Distribution) -> Keys:
            shape = (bench.size.batches, KEYS_PER_CALL)
            return tables.requests(keys(bench.random, bench.size.keys // TABLES, shape), TABLES)

        turns = {OURS: latency(partial(tables.get, TABLES), tables.check)}
        # Smaller commands let Redis and its client overlap; larger ones cost fewer system calls.
        for commands in (1, 3, 6):
            send = partial(redis.store.send_get, keys_per_command=KEYS_PER_CALL // commands)
            turns[f"{REDIS}, {commands} MGET"] = from_redis(send)
            turns[f"{REDIS}, {commands} MGET of distinct keys"] = from_redis(each_key_once(send))
        rounds = {
            name: race(turns, partial(draw, keys), bench.size.long_rounds)
            for name, keys in DISTRIBUTIONS.items()
        }
    lookups = Comparison(bench.report, MANY_TABLES, rounds).show(KEYS_PER_CALL)
    lookups.speed_at_least(1.5, over=REDIS)
