"""A history of tables with optimizers and policies."""

from collections import Counter

import numpy as np

from embedserve.core.definition import altered
from embedserve.core.gradients import checked_gradients
from embedserve.core.optimizers import SGD, Adagrad, Adam, RowwiseAdagrad
from embedserve.engine.changes import Commit
from embedserve.engine.eviction import evictions
from embedserve.engine.table.digest import digest_rows
from tests.engine.helpers import drain


def train(cluster, midway):
    for optimizer in (SGD(0.5), Adagrad(0.5), RowwiseAdagrad(0.5, weight_decay=0.25), Adam(0.5)):
        cluster.create(optimizer.kind, 3, optimizer=optimizer, deterministic=True)
    cluster.create("picky", 3, "float16", optimizer=SGD(1), min_count=3, ttl_s=10, max_rows=100)
    for step in range(2):
        keys = [1, 2, 2, 3, 3, 3, 4, 4, 4] if step == 0 else [1, 2, 4, 5, 6, 6, 7, 7, 7]
        for table in cluster.catalog.tables:
            bags = checked_gradients(table, keys, [[1, 2, 3], [-4, 0, 1]], [0, 4, 9], np.arange(9))
            cluster.spread(bags, time_ms=1000 + 5000 * step)
        if step == 0:
            midway()
            cluster.install(
                cluster.catalog.alter(altered(cluster.catalog.by_name["adam"], lr=0.25))
            )
    expire(cluster, now_ms=12_000)
    catalog = cluster.catalog
    cluster.install(catalog.rename(catalog.by_name["adagrad"], "sgd", replacing=True))


def expire(cluster, now_ms):
    for number, shard in enumerate(cluster.shards):
        due = evictions(shard.store.tables.values(), number, len(cluster.shards), now_ms, 1000)
        cluster.commit(shard, Commit(now_ms, due))


def digests_with_state(cluster):
    totals = Counter()
    for table in (table for shard in cluster.shards for table in shard.store.tables.values()):
        for keys, arrays in drain(table.cursor()):
            totals[table.definition.name] += digest_rows(keys, arrays["rows"], arrays.get("state"))
    return {name: f"{total % 2**128:032x}" for name, total in totals.items()}
