"""A ranking request shaped like MLPerf's DLRM-v2: 128 samples, pooled from each of 26 tables.

A request is one array of keys, table after table. Each table has its own range of keys, which is
the prefix that Redis needs, and lets one reference serve all.
"""

from functools import partial

import numpy as np
import torch
from torch.nn.functional import embedding_bag

from embedserve.core.dtypes import Array, Keys
from loadtests.bench.bench import DISTRIBUTIONS, OURS, REDIS, Bench, Comparison, Distribution
from loadtests.bench.ours import Ours
from loadtests.bench.race import race
from loadtests.bench.reference import Reference, check_equal
from loadtests.bench.subject import Subject, fill
from loadtests.bench.turns import latency, shortened
from loadtests.keys import zipf
from loadtests.peers.redis_rows import RedisRows

DLRM = "DLRM request, median latency"

_DIM, _SAMPLES = 128, 128
_TABLE_ROWS = (
    *(40_000_000, 39_060, 17_295, 7_424, 20_265, 3, 7_122, 1_543, 63, 40_000_000, 3_067_956),
    *(405_282, 10, 2_209, 11_938, 155, 4, 976, 14, 40_000_000, 40_000_000, 40_000_000, 590_152),
    *(12_973, 108, 36),
)
_BAG_SIZES = (3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1)
_NAMES = [f"dlrm-{number}" for number in range(len(_BAG_SIZES))]
_OFFSETS = [size * np.arange(_SAMPLES) for size in _BAG_SIZES]
_TABLE_ENDS = _SAMPLES * np.cumsum(_BAG_SIZES)
_ALL_OFFSETS = np.cumsum([0, *np.repeat(_BAG_SIZES, _SAMPLES)[:-1]])
# As in click logs, 1% of a large table's rows then take over 90% of its reads.
_DISTRIBUTIONS = DISTRIBUTIONS | {"Zipf 1.25": partial(zipf, exponent=1.25)}


def dlrm(bench: Bench, ours: Subject[Ours], redis: Subject[RedisRows]) -> None:
    heights = np.minimum(_TABLE_ROWS, bench.size.keys // 10)
    tables = [range(end - n, end) for n, end in zip(heights, np.cumsum(heights), strict=True)]
    client = ours.store.client
    peer = Subject(RedisRows(redis.store.server, _DIM, database=1), tables[-1].stop, _DIM)
    for name, keys in zip(_NAMES, tables, strict=True):
        fill(client.create_table(name, _DIM), peer.reference, keys, _DIM)

    def pool(request: Keys) -> list[Array]:
        bags = zip(np.split(request, _TABLE_ENDS[:-1]), _OFFSETS, strict=True)
        return list(client.pool_many(dict(zip(_NAMES, bags, strict=True))).values())

    def pool_all(request: Keys) -> Array:
        return _pooled(peer.store.get(request), np.arange(len(request)))

    def pool_distinct(request: Keys) -> Array:
        distinct, places = np.unique(request, return_inverse=True)
        return _pooled(peer.store.get(distinct), places)

    def draw(keys: Distribution) -> Keys:
        parts = (
            table.start + keys(bench.random, len(table), (bench.size.batches // 6, _SAMPLES * size))
            for table, size in zip(tables, _BAG_SIZES, strict=True)
        )
        return np.hstack(list(parts))

    check = partial(_check, peer.reference)
    turns = {
        OURS: latency(pool, lambda request, sums: check(request, np.concatenate(sums))),
        f"{REDIS}, MGET": shortened(latency(pool_all, check), 6),
        f"{REDIS}, distinct keys": shortened(latency(pool_distinct, check), 4),
    }
    rounds = {
        name: race(turns, partial(draw, keys), bench.size.rounds)
        for name, keys in _DISTRIBUTIONS.items()
    }
    requests = Comparison(bench.report, DLRM, rounds).show(int(_TABLE_ENDS[-1]))
    requests.speed_at_least(10, 6, over=REDIS)
    for name in _NAMES:
        client.drop_table(name)


def _pooled(rows: Array, places: Keys) -> Array:
    """All tables in one call."""
    indices, weight, offsets = map(torch.from_numpy, (places, rows, _ALL_OFFSETS))
    return embedding_bag(indices, weight, offsets, mode="sum").numpy()


def _check(reference: Reference, request: Keys, sums: Array) -> None:
    expected = np.add.reduceat(reference.first_rows(request), _ALL_OFFSETS)
    check_equal(request[_ALL_OFFSETS], sums, expected)
