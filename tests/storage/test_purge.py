"""After a purge, or a drop and a minute, no file holds a row's bytes, wherever the server died."""

import asyncio
import signal
import subprocess
import sys
from contextlib import asynccontextmanager
from random import Random

import numpy as np
import pytest

import embedserve
from embedserve import Adagrad, DataLoss, NotFound
from embedserve.core.errors import ResourceExhausted
from embedserve.engine.settings import EngineSettings
from embedserve.engine.shard import ShardEngine
from embedserve.engine.storage import shard_storage
from embedserve.engine.storage.disk import REAL_DISK, Disk
from embedserve.engine.storage.purges import read_purges
from embedserve.server.gateway.coordinator import Coordinator
from embedserve.server.gateway.erasure import Erasure
from embedserve.server.gateway.registry import ShardRegistry
from embedserve.server.shard.control import ShardControl
from embedserve.v1.tables_pb2 import PurgeRequest
from loadtests.simulation.machine.disk import keep_some
from tests.storage.cluster import Cluster, count, counted, total

KEYS = np.arange(20)
ROWS, STATE, UPDATES = np.random.default_rng(0).uniform(1, 2, (3, 20, 4)).astype(np.float32)
PERSON, OTHER = 7, 8


def holders(root, row):
    files = (path for path in root.rglob("*") if path.is_file())
    return {path.name.split("-")[0] for path in files if row.tobytes() in path.read_bytes()}


def fill(client, name="users"):
    table = client.create_table(name, 4, optimizer=Adagrad(0.1), ttl_s=3600, min_count=1)
    table.add(KEYS, UPDATES)
    table.set(KEYS, ROWS)
    table.set_state(KEYS, STATE)
    return table


def assert_erased(root):
    assert [holders(root, each[PERSON]) for each in (ROWS, STATE, UPDATES)] == [set()] * 3
    assert holders(root, ROWS[OTHER]) == holders(root, STATE[OTHER]) >= {"shard"}


def test_a_purged_row_is_in_no_file_whatever_its_table_has_been_through(tmp_path):
    with embedserve.open(tmp_path, shards=3) as client:
        staged = fill(client, "staged")
        client.snapshot("as staged")
        live = fill(client, "live")
        client.snapshot("both")
        staged.rename("live", replace=True)
    with embedserve.open(tmp_path, shards=2) as client:
        live = client.table("live")
        client.snapshot("on two shards")
        client.restore("on two shards")
        live.rename("users")
        live.add(KEYS[[PERSON]], UPDATES[[PERSON]])
        assert holders(tmp_path, UPDATES[PERSON]) == {"log"}
        client.purge("users", [PERSON, 12345])
        assert_erased(tmp_path)
        assert live.contains(KEYS).tolist() == (KEYS != PERSON).tolist()
        client.purge(live, [OTHER + 1])  # which gives some images their first names again
        for name in ("as staged", "both", "on two shards"):
            client.restore(name)
        for table in map(client.table, ("staged", "live", "users")):
            assert table.count() == 18
            assert (table.get([OTHER]) == ROWS[OTHER]).all()
        assert_erased(tmp_path)


def test_a_dropped_table_is_purged_by_its_name_and_an_unknown_one_is_refused(tmp_path):
    with embedserve.open(tmp_path) as client:
        table = fill(client)
        client.snapshot("s")
        table.drop()
        client.purge("users", [PERSON])
        assert_erased(tmp_path)
        with pytest.raises(NotFound, match="no table 'user'"):
            client.purge("user", [PERSON])


def test_a_handle_purges_its_own_table_under_every_name_that_it_has_had(tmp_path):
    with embedserve.open(tmp_path) as client:
        handle = fill(client, "a")
        client.snapshot("as a")
        client.table("a").rename("b")
        client.snapshot("as b")
        namesake = client.create_table("a", 1)
        namesake.set([PERSON, OTHER + 1], [[1], [1]])
        client.purge(handle, [PERSON])
        assert_erased(tmp_path)
        client.drop_table("b")
        client.restore("as b")  # under a new id
        client.purge("b", [OTHER + 1])
        assert not holders(tmp_path, ROWS[OTHER + 1])
        assert namesake.count() == 2


def test_a_table_that_has_just_been_dropped_leaves_the_log_with_a_purge(tmp_path):
    with embedserve.open(tmp_path) as client:
        fill(client).drop()
        with pytest.raises(NotFound):
            client.purge("users", [PERSON])
        assert not holders(tmp_path, ROWS[PERSON])


def test_a_purge_without_room_for_a_snapshot_deletes_holds_up_no_other_and_is_resumed(
    tmp_path, monkeypatch
):
    with embedserve.open(tmp_path) as client, monkeypatch.context() as patched:
        users, place = fill(client), tmp_path / client.snapshot("s").path
        unsaved = client.create_table("unsaved", 1)
        patched.setattr(Disk, "free_bytes", lambda _, folder: 0 if folder == place else 2**40)
        for _ in range(2):
            with pytest.raises(ResourceExhausted, match="and 0 are free"):
                client.purge(users, [PERSON])
        client.purge(unsaved, [1])
        assert users.count() == 19
        assert len(read_purges(REAL_DISK, tmp_path).unfinished) == 1
    with embedserve.open(tmp_path):
        assert_erased(tmp_path)


def test_in_memory_it_deletes():
    with embedserve.open() as client:
        table = fill(client)
        client.purge("users", np.array([[PERSON, 2**64 - 1]], np.uint64))
        assert table.count() == 19


def test_a_snapshot_that_cannot_be_read_is_named_and_the_rest_is_purged(tmp_path):
    with embedserve.open(tmp_path) as client:
        table = fill(client)
        damaged, _ = tmp_path / client.snapshot("damaged").path, client.snapshot("whole")
        image = damaged / "shard-0000"
        image.write_bytes(image.read_bytes().replace(ROWS[0].tobytes(), bytes(16)))
        with pytest.raises(DataLoss, match=f"purge again: {image} is damaged"):
            client.purge("users", [PERSON])
        assert table.count() == 19
        client.drop_snapshot("damaged")
        assert_erased(tmp_path)


KILLED_IN_MID_PURGE = """
import os, signal, sys, embedserve
from embedserve.engine.shard import ShardEngine
ShardEngine.purge = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
embedserve.open(sys.argv[1]).purge("users", [7])
"""


def test_the_next_start_finishes_a_purge_that_a_kill_cut_short(tmp_path):
    with embedserve.open(tmp_path, shards=2) as client:
        fill(client)
        client.snapshot("s")
    killed = subprocess.run([sys.executable, "-c", KILLED_IN_MID_PURGE, tmp_path], check=False)
    assert killed.returncode == -signal.SIGKILL
    assert holders(tmp_path, ROWS[PERSON]) == {"log"}
    with embedserve.open(tmp_path) as client:
        assert_erased(tmp_path)
        assert client.table("users").count() == 19
        client.table("users").set([PERSON], ROWS[:1])
    with embedserve.open(tmp_path) as client:  # and only that start
        assert client.table("users").count() == 20


@asynccontextmanager
async def erasure_of(cluster):
    count = len(cluster.shards)
    engines = [
        ShardEngine(EngineSettings(shard, count), storage.store, storage)
        for shard, storage in enumerate(cluster.shards)
    ]
    coordinator = Coordinator(ShardRegistry(list(map(ShardControl, engines))), in_memory=False)
    for shard in coordinator.shards:
        await coordinator.admit(shard)
    yield Erasure(coordinator, cluster.directory)


def test_a_crash_at_any_step_leaves_all_rows_or_a_purge_that_the_next_start_finishes(disk):
    def has(disk, key):
        return any(ROWS[key].tobytes() in data for data in disk.files().values())

    async def scenario():
        rng, crashes = Random(0), []
        with Cluster(disk, 2) as cluster:
            cluster.create("users", 4)
            cluster.push("users", "set", KEYS, ROWS)
            cluster.snapshot("s")
            disk.before = lambda *_: crashes.append(disk.after_power_cut(keep_some(rng)))
            async with erasure_of(cluster) as erasure:
                request = PurgeRequest(table={"name": "users"}, keys=[0, 1, 2, PERSON])
                await erasure.handlers()["Purge"](request, memoryview(b""))
            disk.heal()
            assert not has(disk.after_power_cut(), PERSON)
        outcomes = []
        for crashed in crashes:
            with Cluster(crashed) as cluster:
                async with erasure_of(cluster) as erasure:
                    await erasure.resume()
                outcomes.append((len(cluster.contents()["users"]), has(crashed, PERSON)))
                cluster.restore("s")
                assert len(cluster.contents()["users"]) == outcomes[-1][0]
        assert set(outcomes) == {(20, True), (16, False)}
        assert outcomes.count((20, True)) < 8 < 50 < len(outcomes)

    asyncio.run(scenario())


@pytest.mark.parametrize("restarted", [False, True])
def test_a_dropped_table_leaves_the_files_after_a_minute(disk, monkeypatch, restarted):
    cluster = counted(disk, 1)
    table = cluster.create("users", 4)
    cluster.push("users", "set", KEYS, ROWS)
    cluster.checkpoint()
    cluster.install(cluster.catalog.drop(table))
    if restarted:
        cluster.close()
        cluster = Cluster(disk)
    with cluster:
        (storage,), clock = cluster.shards, shard_storage.time.monotonic
        assert storage.checkpoint_due == restarted
        monkeypatch.setattr(shard_storage.time, "monotonic", lambda: clock() + 60)
        ShardEngine(EngineSettings(), storage.store, storage).checkpoint_if_due()
        assert not any(ROWS[PERSON].tobytes() in data for data in disk.files().values())
        assert not storage.checkpoint_due


@pytest.mark.parametrize("restarted", [False, True])
def test_a_table_can_be_dropped_on_a_full_disk_and_its_room_comes_back(disk, caplog, restarted):
    cluster = counted(disk, 1)
    large = cluster.create("large", 256)
    cluster.push("large", "set", np.arange(1000), np.ones((1000, 256)))
    cluster.shards[0].reserve.fill()
    disk.capacity_bytes = disk.used_bytes()
    with pytest.raises(ResourceExhausted, match="No space left"):
        count(cluster)
    assert "the disk is full" in caplog.text
    if restarted:
        cluster.close()
        cluster = Cluster(disk)
    with cluster:
        engine = ShardEngine(EngineSettings(), cluster.shards[0].store, cluster.shards[0])
        engine.install(cluster.catalog.drop(large), {})
        engine.checkpoint_if_due()
        count(cluster)
        assert total(cluster) == 2
        assert disk.free_bytes(cluster.root) > 900_000
        assert disk.size(cluster.folder() / "reserve") == 256 * 1024
