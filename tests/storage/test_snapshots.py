"""Named snapshots: kept until dropped, copied anywhere, restored while serving."""

import shutil

import numpy as np
import pytest

from embedserve.core.errors import (
    AlreadyExists,
    DataLoss,
    FailedPrecondition,
    InvalidArgument,
    NotFound,
    ResourceExhausted,
    Unavailable,
)
from embedserve.engine.index import slots
from embedserve.engine.storage.jobs import directly
from tests.engine.helpers import read
from tests.storage.cluster import ROOT, Cluster, count, counted, total, total_on
from tests.storage.everything import knowledge, write_everything


def names(cluster):
    return [snapshot.name for snapshot in cluster.directory.snapshots()]


@pytest.mark.parametrize("name", ["../../up", "a/b", ".", "manifest", "é " * 80])
def test_any_name_is_kept_until_dropped_and_never_a_path(disk, name):
    with counted(disk, 1) as cluster:
        before = disk.files().keys()
        snapshot = cluster.snapshot(name)
        saved = {path: data for path, data in disk.files().items() if path not in before}
        assert {path.parent for path in saved} == {ROOT / snapshot.path}
        assert snapshot.tables == ["n"]
        assert snapshot.size_bytes == len(saved[ROOT / snapshot.path / "shard-0000"])
    with Cluster(disk.after_power_cut(), 2) as cluster:
        assert cluster.directory.snapshots() == [snapshot]
        with pytest.raises(AlreadyExists):
            cluster.directory.begin_snapshot(name)
        cluster.directory.drop_snapshot(name)
        assert cluster.disk.names(ROOT / "snapshots") == []
        for attempt in (cluster.directory.find_snapshot, cluster.directory.drop_snapshot):
            with pytest.raises(NotFound, match="there is no snapshot"):
                attempt(name)


@pytest.mark.parametrize("folder", ["", "..", ".", "../generation-0001", "/etc", "a\0b"])
def test_a_folder_id_cannot_lead_elsewhere(disk, folder):
    with counted(disk) as cluster:
        for attempt in (
            lambda: cluster.shards[0].save_snapshot(folder, cluster.catalog.version, directly),
            lambda: cluster.shards[0].prepare_restore(folder, cluster.catalog, directly),
            lambda: cluster.directory.finish_snapshot(folder, "s", cluster.catalog),
            lambda: cluster.directory.abandon_snapshot(folder),
        ):
            with pytest.raises(InvalidArgument, match="not the id"):
                attempt()


def test_an_unfinished_snapshot_holds_its_name_but_is_not_listed(disk):
    with counted(disk, shard_count=2) as cluster:
        directory, catalog = cluster.directory, cluster.catalog
        folder = directory.begin_snapshot("s")
        cluster.shards[0].save_snapshot(folder, cluster.catalog.version, directly)
        with pytest.raises(AlreadyExists):
            directory.begin_snapshot("s")
        with pytest.raises(FailedPrecondition, match="shard 1 has not saved"):
            directory.finish_snapshot(folder, "s", catalog)
        cluster.create("late")
        with pytest.raises(FailedPrecondition, match="tables changed"):
            cluster.shards[1].save_snapshot(folder, catalog.version, directly)
        assert names(cluster) == []
        with Cluster(disk.after_kill()) as restarted:
            assert restarted.disk.names(ROOT / "snapshots") == []

        directory.abandon_snapshot(folder)
        with pytest.raises(NotFound):
            cluster.shards[0].save_snapshot(folder, cluster.catalog.version, directly)
        assert disk.names(ROOT / "snapshots") == []
        cluster.snapshot("s")


def test_a_snapshot_that_does_not_fit_leaves_nothing(disk):
    with counted(disk, 1) as cluster:
        cluster.push("n", "add", np.arange(100), np.ones((100, 1), np.int32))
        used_bytes = disk.used_bytes()
        disk.capacity_bytes = used_bytes + 500
        with pytest.raises(ResourceExhausted, match="No space left"):
            cluster.snapshot("s")
        assert disk.used_bytes() == used_bytes
        count(cluster)


def test_a_snapshot_takes_one_moment_whatever_is_written_meanwhile(disk, monkeypatch):
    monkeypatch.setattr(slots, "CHUNK_BYTES", 200)
    rng = np.random.default_rng(0)

    def exclusively(step):
        result = step()
        for name in ("n", "other"):
            cluster.push(name, "delete", rng.integers(0, 150, 5))
            cluster.push(name, "add", rng.integers(0, 150, 9), np.ones((9, 1), int))
        return result

    with counted(disk) as cluster:
        cluster.create("other", 1)
        for name in ("n", "other"):
            cluster.push(name, "set", np.arange(100), np.arange(100)[:, None])
        expected, folder = cluster.contents(), cluster.directory.begin_snapshot("s")
        cluster.shards[0].save_snapshot(folder, cluster.catalog.version, exclusively)
        cluster.directory.finish_snapshot(folder, "s", cluster.catalog)
        assert cluster.contents() != expected
        cluster.restore("s")
        assert cluster.contents() == expected


def test_a_restore_rolls_back_the_chosen_tables_alone(disk):
    with Cluster(disk, 2) as cluster:
        saved = {}
        write_everything(cluster, lambda: (cluster.snapshot("s"), saved.update(cluster.contents())))
        cluster.project("items/é", "tower", np.zeros((3, 5)))
        expected = cluster.contents() | {name: saved[name] for name in ("users", "items/é")}
        assert expected != cluster.contents()
        cluster.restore("s", ["users", "items/é"])

        assert cluster.contents() == expected
        assert not any(shard.store.groups for shard in cluster.shards)
        for shard in cluster.shards:
            items = shard.store.table(cluster.catalog.by_name["items/é"])
            projected = read(items, range(4), projection="tower")
            assert (projected == read(items, range(4)) @ [[1, 0], [0, 2], [1, 1]]).all()
        with Cluster(disk.after_power_cut()) as recovered:
            assert knowledge(recovered) == knowledge(cluster)


@pytest.mark.parametrize(("saved_on", "restored_on"), [(1, 3), (3, 2), (2, 2), (4, 1)])
def test_a_copied_folder_restores_on_a_running_server(tmp_path, saved_on, restored_on):
    with Cluster(root=tmp_path / "old", shard_count=saved_on) as cluster:
        write_everything(cluster)
        cluster.push("users", "add", np.arange(300), np.ones((300, 3)))
        source, expected = cluster.root / cluster.snapshot("s").path, cluster.contents()
    with counted(root=tmp_path / "new", shard_count=restored_on) as cluster:
        cluster.create("users", 9, "int32")
        copy = shutil.copytree(source, cluster.root / "snapshots/backup of Monday")
        (copy / "shard-0000").write_bytes((source / "shard-0000").read_bytes()[:-1])
        assert names(cluster) == []
        with pytest.raises(NotFound, match="shard-0000 is missing or cut short"):
            cluster.restore("s")

        shutil.copy(source / "shard-0000", copy)
        cluster.restore("s")
        assert cluster.contents() == expected | {"n": {}}
        shutil.copytree(source, copy.with_name("again"))
        with pytest.raises(FailedPrecondition, match="again and backup of Monday"):
            cluster.directory.drop_snapshot("s")


def test_every_flipped_byte_of_a_snapshot_fails_the_restore_and_changes_nothing(disk):
    with counted(disk, 1) as cluster:
        folder = ROOT / cluster.snapshot("s").path
        count(cluster)
        own_files = disk.files(cluster.folder())
        for path, data in disk.files(folder).items():
            for at in range(len(data)):
                disk.put(path, data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :])
                with pytest.raises((DataLoss, FailedPrecondition, NotFound), match=str(path)):
                    cluster.restore("s")
            disk.put(path, data)
        assert (total(cluster), disk.files(cluster.folder())) == (2, own_files)


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("shard_count", [None, 3])
def test_a_restore_that_reached_shard_0_is_finished_without_its_snapshot(
    disk, checkpointed, shard_count
):
    with Cluster(disk, 2) as cluster:
        write_everything(cluster)
        expected = cluster.contents()
        cluster.snapshot("s")
        cluster.push("users", "set", np.arange(50), np.ones((50, 3)))
        install = cluster.prepare_restore("s")
        cluster.directory.drop_snapshot("s")
        if checkpointed:
            cluster.checkpoint()
        behind = cluster.shards.pop()
        cluster.install(*install)
        assert behind.store.catalog != cluster.catalog
        with Cluster(disk.after_power_cut(), shard_count) as recovered:
            assert recovered.contents() == expected


def test_of_two_restores_prepared_for_one_version_the_later_counts(disk):
    with counted(disk, 1) as cluster:
        cluster.snapshot("one")
        count(cluster)
        cluster.snapshot("two")
        count(cluster)
        cluster.prepare_restore("two")
        assert total_on(disk.after_kill()) == 3
        cluster.restore("one")
        assert total(cluster) == total_on(disk.after_power_cut()) == 1


@pytest.mark.parametrize("installed", [False, True])
def test_a_restores_file_goes_with_the_checkpoint_after_it_is_settled(disk, installed):
    def restore_files():
        return [name for name in disk.names(cluster.folder()) if name.startswith("restore")]

    with counted(disk, 1) as cluster:
        cluster.snapshot("s")
        count(cluster)
        install = cluster.prepare_restore("s")
        assert not cluster.shards[0].checkpoint_due
        if installed:
            cluster.install(*install)
        else:
            cluster.create("unrelated")
        assert restore_files()
        assert cluster.shards[0].checkpoint_due
        cluster.checkpoint()
        assert not restore_files()
        assert not cluster.shards[0].checkpoint_due
    assert total_on(disk) == (1 if installed else 2)


def test_a_restore_out_of_step_with_the_catalog_is_refused(disk):
    with counted(disk, 1) as cluster:
        cluster.snapshot("s")
        (shard,), (folder, saved, _) = cluster.shards, cluster.directory.find_snapshot("s")
        restoring = cluster.catalog.restore(saved.tables)
        with pytest.raises(FailedPrecondition, match="was not prepared"):
            cluster.install(restoring)
        with pytest.raises(Unavailable, match="has not reached"):
            shard.prepare_restore(folder, restoring.restore(saved.tables), directly)

        def overtaken(step):
            result = step()
            if "late" not in cluster.catalog.by_name:
                cluster.create("late")
            return result

        with pytest.raises(FailedPrecondition, match="tables changed"):
            shard.prepare_restore(folder, restoring, overtaken)
    assert total_on(disk) == 1


def test_what_the_disk_refused_to_remove_of_a_dropped_snapshot_goes_later(disk):
    with counted(disk) as cluster:
        cluster.snapshot("s")
        disk.fail("remove", "shard-")
        with pytest.raises(ResourceExhausted):
            cluster.directory.drop_snapshot("s")
        disk.heal()
        assert cluster.directory.may_have_leftovers
        cluster.directory.remove_leftovers()
        assert not disk.names(cluster.root / "snapshots")
