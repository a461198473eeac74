"""A full or failed disk refuses writes, keeps the rows readable and loses nothing acknowledged."""

import errno
import itertools
import os
import subprocess
import threading
from contextlib import suppress

import numpy as np
import pytest

from embedserve.core.errors import ResourceExhausted
from embedserve.engine.storage import schedule
from embedserve.engine.storage.jobs import directly
from loadtests.simulation.machine.disk import SimulatedDisk
from tests.engine.helpers import ticket
from tests.storage.cluster import Cluster, commit, count, counted, one_more, total, total_on


@pytest.fixture(autouse=True)
def no_backoff(monkeypatch):
    monkeypatch.setattr(schedule, "_FIRST_PAUSE_S", 0)


@pytest.mark.parametrize("room_bytes", [0, 1, 39, 200])
def test_a_full_disk_refuses_a_push_until_there_is_room(disk, room_bytes):
    with counted(disk, 2) as cluster:
        (shard,) = cluster.shards
        disk.capacity_bytes = disk.used_bytes() + room_bytes
        with pytest.raises(ResourceExhausted, match=r"log-\d+: No space left"):
            cluster.push("n", "add", [7], [[100]], tickets=[ticket("w", 1)])
        assert total(cluster) == total_on(disk.after_kill()) == 2
        assert not shard.store.dedup.positions
        assert "No space left" in shard.failure

        disk.heal()
        count(cluster)
        assert shard.failure is None
        assert total(cluster) == total_on(disk.after_power_cut()) == 3


def test_a_shard_starts_on_a_full_disk_and_takes_writes_once_it_can(disk):
    counted(disk, 2).close()
    disk.capacity_bytes = disk.used_bytes()
    with Cluster(disk) as cluster:
        (shard,) = cluster.shards
        for attempt in (lambda: count(cluster), cluster.checkpoint):
            with pytest.raises(ResourceExhausted, match="No space left"):
                attempt()
        assert total(cluster) == 2

        disk.heal()
        assert shard.checkpoint_due
        cluster.checkpoint()
        count(cluster)
        assert total_on(disk.after_power_cut()) == 3


def test_a_checkpoint_that_cannot_fit_leaves_the_room_to_the_log(disk, monkeypatch):
    monkeypatch.setattr(schedule, "_FIRST_PAUSE_S", 3600)
    monkeypatch.setattr(schedule, "_LONGEST_PAUSE_S", 3600)
    monkeypatch.setattr(schedule, "MIN_UPDATES", 0)
    with counted(disk) as cluster:
        cluster.push("n", "set", np.arange(1000), np.zeros((1000, 1), int))
        disk.capacity_bytes = disk.used_bytes() + 5000
        assert cluster.shards[0].checkpoint_due
        with pytest.raises(ResourceExhausted, match="needs 12000 bytes"):
            cluster.checkpoint()
        assert not cluster.shards[0].checkpoint_due
        count(cluster)
        assert "needs 12000 bytes" in cluster.shards[0].failure


def test_a_failed_sync_is_never_trusted_again(disk):
    with counted(disk, 2) as cluster:
        (shard,) = cluster.shards
        disk.fail("sync", "log-")
        with pytest.raises(ResourceExhausted, match=r"cannot sync .*log-"):
            count(cluster)
        with pytest.raises(ResourceExhausted):
            cluster.checkpoint()

        disk.heal()
        with pytest.raises(ResourceExhausted, match="writes are refused"):
            commit(shard, one_more(cluster))
        # A retry of the third push finds it applied, and still may not be acknowledged.
        assert isinstance(shard.durable().exception(), ResourceExhausted)
        assert total(cluster) == 3

        assert shard.checkpoint_due
        cluster.checkpoint()
        assert (shard.durable(), shard.failure, shard.checkpoint_due) == (None, None, False)
        count(cluster)
        assert total_on(disk.after_power_cut()) == 4


def test_a_replacement_writes_again_what_a_failed_sync_left_in_the_cache(disk):
    with counted(disk, 2) as cluster:
        disk.fail("sync", "log-")
        with pytest.raises(ResourceExhausted):
            count(cluster)
        disk.heal()
        killed = disk.after_kill()
    with Cluster(killed) as cluster:
        count(cluster)
        assert total_on(killed.after_power_cut()) == 4


def test_closing_saves_acknowledged_pushes_whose_sync_fails(disk):
    def fail_once(operation, path):
        disk.heal()
        raise OSError(errno.EIO, "Input/output error")

    with counted(disk, 3, fsync="interval"):
        disk.before = fail_once
    assert total_on(disk.after_power_cut()) == 3


def test_closing_says_so_if_it_cannot_save_them_and_still_unlocks(disk):
    cluster = counted(disk, 3, fsync="interval")
    disk.fail("sync")
    with pytest.raises(ResourceExhausted):
        cluster.close()
    disk.heal()
    assert total_on(disk) == 3


def test_a_failed_sync_fails_those_who_wait_for_the_next_one_too(disk):
    syncing, proceed = threading.Event(), threading.Event()
    with counted(disk) as cluster:
        (shard,) = cluster.shards
        disk.before_sync = lambda path: (syncing.set(), proceed.wait())
        disk.fail("sync")
        commit(shard, one_more(cluster))
        first = shard.durable()
        syncing.wait()
        commit(shard, one_more(cluster))
        second = shard.durable()
        proceed.set()
        assert all(isinstance(f.exception(60), ResourceExhausted) for f in (first, second))
        disk.heal()


@pytest.mark.parametrize("failures", [1, 3])
def test_an_error_at_any_disk_operation_loses_nothing_and_passes(failures):
    for first_failing in itertools.count():
        disk, operations = SimulatedDisk(), itertools.count()

        def fail(operation, path, operations=operations, first=first_failing):
            if first <= next(operations) < first + failures:
                raise OSError(errno.EIO, "Input/output error", str(path))

        with counted(disk, 1) as cluster:
            disk.before, acknowledged = fail, 1
            for step in (count, Cluster.checkpoint, count, Cluster.checkpoint, count):
                with suppress(ResourceExhausted):
                    step(cluster)
                    acknowledged += step is count
                assert acknowledged <= total_on(disk.after_power_cut()) <= total(cluster)
            disk.heal()
            if cluster.shards[0].checkpoint_due:
                cluster.checkpoint()
            count(cluster)
            assert total_on(disk.after_power_cut()) == total(cluster)
            cluster.checkpoint()
            names = sorted(name.partition("-")[0] for name in disk.names(cluster.folder()))
            assert names == ["checkpoint", "lock", "log", "manifest"]
        if next(operations) <= first_failing:
            break
    assert first_failing > 40


@pytest.fixture
def small_volume(tmp_path):
    mount = ["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", tmp_path]
    if os.geteuid() or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("mounting a tmpfs takes root")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_a_real_volume_that_fills_up(small_volume):
    keys, ones, root = np.arange(1000), np.ones((1000, 16)), small_volume / "data"
    (small_volume / "filler").write_bytes(bytes(6 * 2**20))
    pushes = 0
    with Cluster(root=root) as cluster:
        cluster.create("t", 16)
        with pytest.raises(ResourceExhausted, match="No space left"):
            for _ in range(100):
                cluster.push("t", "add", keys, ones)
                pushes += 1
    with suppress(OSError), (small_volume / "filler").open("ab", buffering=0) as filler:
        while filler.write(bytes(4096)):
            pass
    with Cluster(root=root) as cluster:
        assert set(cluster.contents()["t"].values()) == {np.full(16, pushes, "f4").tobytes()}
        (small_volume / "filler").unlink()
        for _ in range(300):  # three times what the volume holds
            if cluster.shards[0].checkpoint_due:
                cluster.shards[0].checkpoint(directly)
            cluster.push("t", "add", keys, ones)
    with Cluster(root=root) as cluster:
        assert set(cluster.contents()["t"].values()) == {np.full(16, pushes + 300, "f4").tobytes()}
