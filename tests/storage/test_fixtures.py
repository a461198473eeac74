"""The committed data directories, one for each format version, still open and mean the same."""

import json
import shutil

import pytest

from embedserve.core.initializers import Normal, Uniform, seed_from_name
from embedserve.engine.ordering.groups import Group, GroupKey
from embedserve.engine.storage.records import FORMAT_VERSION
from tests.engine.helpers import ticket
from tests.storage.cluster import Cluster
from tests.storage.make_fixture import FIXTURES, digests
from tests.storage.training import digests_with_state


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def copy(request, tmp_path):
    return shutil.copytree(FIXTURES / f"version-{request.param}", tmp_path / "copy")


@pytest.mark.parametrize("shard_count", [None, 3])
def test_its_rows_and_its_snapshot_have_their_digests(copy, shard_count):
    expected = json.loads((copy / "digests.json").read_text())
    with Cluster(root=copy / "data", shard_count=shard_count) as cluster:
        assert digests(cluster) == expected["latest"]
        cluster.restore("midway")
        assert digests(cluster) == expected["midway"] != expected["latest"]


def test_its_trained_tables_have_their_state(copy):
    with Cluster(root=copy / "trained") as cluster:
        assert (
            digests_with_state(cluster)
            == json.loads((copy / "digests.json").read_text())["trained"]
        )


def test_its_definitions_matrices_writers_and_groups_are_there(copy):
    with Cluster(root=copy / "data") as cluster:
        assert [
            (t.id, t.name, t.dtype, t.initializer, t.key_limit) for t in cluster.catalog.tables
        ] == [
            (2, "users", "float32", Normal(std=0.1, seed=7), None),
            (3, "items/é", "float16", None, None),
            (4, "tags", "bfloat16", Uniform(-1, 1, seed=seed_from_name("tags")), None),
            (5, "counts", "int32", None, 100),
        ]
        for store in (shard.store for shard in cluster.shards):
            assert {key: matrix.tolist() for key, matrix in store.matrices().items()} == {
                (3, "tower"): [[1, 0], [0, 2], [1, 1]],
                (4, "sum"): [[1], [1], [1]],
            }
            assert store.dedup.positions[ticket("steady", 1).writer][:4] == (6, 2, False, 2000)
            assert store.dedup.is_past(ticket("once-0", 1))
            assert store.groups == {GroupKey(2, "job"): Group(10, [12, 10, 10], {2})}
