"""Optimizer state, recency and sightings come back, and evicted rows do not."""

import itertools

import numpy as np
import pytest

from embedserve.core.errors import Overloaded
from embedserve.core.optimizers import Adam
from embedserve.engine.index import slots
from embedserve.engine.storage import schedule
from tests.engine.helpers import drain, update
from tests.storage.cluster import Cluster
from tests.storage.training import digests_with_state, expire, train


def picky_keys(cluster):
    return sorted(cluster.contents()["picky"])


@pytest.mark.parametrize("shard_count", [2, 3])
@pytest.mark.parametrize("checkpoint", ["never", "midway", "last"])
def test_training_goes_on_from_where_it_was(disk, checkpoint, shard_count):
    with Cluster(disk, 2) as cluster:
        train(cluster, cluster.checkpoint if checkpoint == "midway" else lambda: None)
        if checkpoint == "last":
            cluster.checkpoint()
        before = cluster.catalog, digests_with_state(cluster)
    with Cluster(disk, shard_count) as cluster:
        assert (cluster.catalog, digests_with_state(cluster)) == before
        assert picky_keys(cluster) == [2, 4, 7]  # 3 has expired
        cluster.spread(
            update(cluster.catalog.by_name["picky"], "add", [1, 5], np.ones((2, 3))), time_ms=9000
        )
        assert picky_keys(cluster) == [1, 2, 4, 7]  # 1 had been seen twice, and 5 once
        expire(cluster, now_ms=17_000)
        assert picky_keys(cluster) == [1]


def test_a_snapshot_taken_while_new_keys_are_trained_is_of_one_moment(disk, monkeypatch):
    monkeypatch.setattr(slots, "CHUNK_BYTES", 500)
    with Cluster(disk) as cluster:
        cluster.create("users", 2, optimizer=Adam(1))
        sizes, moments = itertools.count(40, 3), []

        def step():
            keys = np.arange(next(sizes))
            cluster.push("users", "gradients", keys, np.ones((len(keys), 2)))
            moments.append(digests_with_state(cluster))

        def between_steps(work):
            step()
            return work()

        step()
        folder = cluster.directory.begin_snapshot("busy")
        cluster.shards[0].save_snapshot(folder, cluster.catalog.version, between_steps)
        cluster.directory.finish_snapshot(folder, "busy", cluster.catalog)
        cluster.shards[0].checkpoint(between_steps)
    with Cluster(disk) as cluster:
        assert digests_with_state(cluster) == moments[-1]
        cluster.restore("busy")
        assert digests_with_state(cluster) in moments[:-4]
        (table,) = cluster.shards[0].store.tables.values()
        for _, arrays in drain(table.cursor()):  # with a steady gradient, Adam moves by lr a step
            np.testing.assert_allclose(-arrays["rows"][:, 0], arrays["state"][:, -1], 1e-4)


def test_state_is_no_surplus_and_pushes_cannot_outrun_checkpoints(disk, monkeypatch):
    monkeypatch.setattr(schedule, "MIN_SURPLUS_BYTES", 1000)
    keys, gradients = np.arange(100), np.ones((100, 8))
    with Cluster(disk) as cluster:
        (shard,) = cluster.shards
        cluster.create("users", 8, optimizer=Adam(1))
        cluster.push("users", "gradients", keys, gradients)
        cluster.checkpoint()
        assert not shard.checkpoint_due
        with pytest.raises(Overloaded):
            for _ in range(20):
                cluster.push("users", "gradients", keys, gradients)
        assert shard.checkpoint_due
        cluster.checkpoint()
        cluster.push("users", "gradients", keys, gradients)
