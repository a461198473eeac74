import itertools

import numpy as np
import pytest

from embedserve.core.errors import OutcomeUnknown, ResourceExhausted
from embedserve.core.hashing import shard_of
from embedserve.core.tickets import Membership
from embedserve.engine.changes import Commit, Install
from embedserve.engine.storage.capture import overlapping
from tests.engine.helpers import defined, ticket
from tests.storage.cluster import ROOT, Cluster, counted, total_on
from tests.storage.everything import knowledge, write_everything


def test_rows_matrices_and_groups_survive_any_change_of_shard_count(disk):
    with Cluster(disk, 2) as cluster:
        write_everything(cluster, cluster.checkpoint)
        cluster.push("users", "add", np.arange(500), np.ones((500, 3)))
        before = knowledge(cluster)
    for shard_count in (3, 7, 4, 1, 2):
        with Cluster(disk, shard_count) as cluster:
            after = knowledge(cluster)
            assert (after["catalog"], after["rows"]) == (before["catalog"], before["rows"])
            assert after["groups"] == before["groups"][:1] * shard_count
    assert after["projected"] == before["projected"]
    assert [name for name in disk.names(ROOT) if "generation" in name] == ["generation-0006"]


def test_overlapping_names_just_the_shards_that_share_keys():
    keys = np.arange(20_000)
    for count, other_count in itertools.product([1, 2, 3, 4, 6, 7, 16], repeat=2):
        owners, others = shard_of(keys, count), shard_of(keys, other_count)
        for shard in range(count):
            assert set(others[owners == shard]) == set(overlapping(shard, count, other_count))


def test_a_retry_from_before_is_refused_on_every_shard_and_a_new_push_is_not(disk):
    with counted(disk, shard_count=2) as cluster:
        cluster.commit(cluster.shards[0], Commit(1, tickets=[ticket("a", 1, first_sent_ms=400)]))
        cluster.commit(cluster.shards[1], Commit(1, tickets=[ticket("b", 1, first_sent_ms=900)]))
    for shard_count in (3, 1):
        with Cluster(disk, shard_count) as cluster:
            for dedup in (shard.store.dedup for shard in cluster.shards):
                with pytest.raises(OutcomeUnknown):
                    dedup.check_turn(ticket("b", 1, first_sent_ms=900, retry=True), 0)
                dedup.check_turn(ticket("b", 2, first_sent_ms=901, retry=True), 0)
                dedup.check_turn(ticket("a", 2, first_sent_ms=401, retry=True), 0)


def test_a_group_that_the_shards_disagree_on_is_torn(disk):
    with counted(disk, shard_count=2) as cluster:
        table, (first, second) = cluster.catalog.by_name["n"], cluster.shards
        for shard, group, step in [
            (first, "level", 0),
            (second, "level", 0),
            (first, "uneven", 0),
            (second, "uneven", 1),
            (second, "half open", 0),
        ]:
            member = Membership(table, group, 0, 1, "step", step, 0)
            cluster.commit(shard, Commit(1, members=[member]))
    with Cluster(disk, 3) as cluster:
        for shard in cluster.shards:
            torn = {key.name: group.torn for key, group in shard.store.groups.items()}
            assert torn == {"level": False, "uneven": True, "half open": True}


@pytest.mark.parametrize("ahead", [0, 1])
def test_shards_are_first_rolled_forward_to_the_newest_catalog(disk, ahead):
    with counted(disk, 1, shard_count=2) as cluster:
        newest = cluster.catalog.drop(cluster.catalog.by_name["n"]).create(defined("new"))
        cluster.commit(cluster.shards[ahead], Install(newest, {}))
    with Cluster(disk, 3) as cluster:
        assert (cluster.catalog, cluster.contents()) == (newest, {"new": {}})


def test_a_repartition_that_does_not_fit_leaves_the_old_shards(disk):
    counted(disk, 4, shard_count=2).close()
    used_bytes = disk.used_bytes()
    disk.capacity_bytes = used_bytes + 1500
    with pytest.raises(ResourceExhausted, match="No space left"):
        Cluster(disk, 3)
    assert disk.used_bytes() == used_bytes
    disk.heal()
    assert total_on(disk) == 4
