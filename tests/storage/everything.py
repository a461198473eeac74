"""A history with every kind of change in it, and all that a cluster then knows."""

import numpy as np

from embedserve.core.dtypes import BFLOAT16
from embedserve.core.initializers import Normal, Uniform
from embedserve.core.tickets import Membership
from embedserve.engine.changes import DropGroup, TakeRank
from embedserve.engine.ordering.groups import GroupKey, Holder
from tests.engine.helpers import read, ticket

KEYS = [0, 1, 2, 3, -1, 2**62, -(2**63), 1]


def write_everything(cluster, midway=lambda: None):
    """Whole numbers and quarters only, so that no machine rounds a matrix product otherwise."""
    cluster.create("gone", 1)
    cluster.create("users", 3, initializer=Normal(std=0.1, seed=7), deterministic=True)
    cluster.create("items/é", 3, "float16", deterministic=True)
    cluster.create("tags", 3, "bfloat16", initializer=Uniform(-1, 1), deterministic=True)
    cluster.create("counts", 3, "int32", key_limit=100)
    cluster.install(cluster.catalog.drop(cluster.catalog.by_name["gone"]))
    cluster.project("items/é", "tower", [[1, 0], [0, 2], [1, 1]])
    for step in range(2):
        _push_each_operation(cluster, np.arange(24).reshape(8, 3) / 4 - 2 - step)
        _step_groups(cluster, step)
        if step == 0:
            job = GroupKey(cluster.catalog.by_name["users"].id, "job")
            for shard in cluster.shards:
                cluster.commit(shard, TakeRank(job, 1, Holder(3, (b"earlier", b"present"))))
            midway()
    for shard in cluster.shards:
        cluster.commit(shard, DropGroup(GroupKey(cluster.catalog.by_name["users"].id, "dropped")))


def _push_each_operation(cluster, values):
    columns = [0, 1, 2, 0, 1, 2, 0, 1]
    for name in ("users", "items/é", "tags"):
        cluster.push(name, "add", KEYS, values, alpha=-0.5)
        cluster.push(name, "set", KEYS[:2], values[:2].astype(BFLOAT16))
        for at, reduction in enumerate(["mul", "min", "max", "mean"]):
            cluster.push(name, reduction, KEYS[at : at + 3], values[:3].astype(np.float16))
        cluster.push(name, "add_elements", KEYS, values[:, 0], columns=columns, alpha=2)
        cluster.push(name, "set_elements", [9], [5], columns=[2])
        cluster.push(name, "delete", [0, 77])
    cluster.push("items/é", "transform", [1, 2], [[0, 1, 0], [2, 0, 0], [0, 0, 1]])
    cluster.push("counts", "add", [5, 99, 5], [[1, 2, 2**31 - 1]] * 3, alpha=-3)


def _step_groups(cluster, step):
    users = cluster.catalog.by_name["users"]
    members = [
        Membership(users, "job", 0, 3, "step", 10 + step, 10),
        Membership(users, "job", 2, 3, "leave", 10, 10),
        Membership(users, "dropped", 0, 1, "step", step, 0),
    ]
    tickets = [
        ticket("steady", 5 + step, part=2, last_part=False, first_sent_ms=2000 - step),
        ticket(f"once-{step}", 1, first_sent_ms=1000, client=2**64 - 1 - step, epoch=3),
    ]
    cluster.push("users", "delete", [], tickets=tickets, members=members)


def knowledge(cluster):
    stores = [shard.store for shard in cluster.shards]
    return {
        "catalog": cluster.catalog,
        "rows": cluster.contents(),
        "projected": [
            read(store.tables[id_], KEYS, projection=name).tobytes()
            for store in stores
            for id_, name in store.matrices()
        ],
        "epochs": [store.fences.epochs for store in stores],
        "holders": [[group.holders for group in s.groups.values()] for s in stores],
        "ledgers": [(s.dedup.forgotten.floor_ms, list(s.dedup.positions.items())) for s in stores],
        "groups": [store.groups for store in stores],
    }
