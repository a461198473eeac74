"""Commits, acknowledgements and checkpoints on a disk that works."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from embedserve.core.catalog import Catalog
from embedserve.core.errors import Unavailable
from embedserve.engine.changes import Commit, DropGroup
from embedserve.engine.ordering.groups import GroupKey
from embedserve.engine.storage import log, schedule
from embedserve.engine.table.table import Table
from tests.engine.helpers import defined, ticket, update
from tests.storage.cluster import Cluster, commit, count, counted, one_more, total_on
from tests.storage.everything import knowledge, write_everything


@pytest.mark.parametrize("checkpointed", [False, True])
def test_everything_that_a_shard_knows_comes_back(disk, checkpointed):
    with Cluster(disk, 2) as cluster:
        write_everything(cluster)
        if checkpointed:
            cluster.shards[0].store.dedup.forgotten.floor_ms = 77
            cluster.checkpoint()
        with Cluster(disk.after_power_cut()) as recovered:
            assert knowledge(recovered) == knowledge(cluster)
            assert len(recovered.shards[0].store.fences.epochs) == 2
            assert bool(recovered.shards[0].checkpoint_time_ms) == checkpointed
            assert recovered.shards[0].checkpoint_time_ms == cluster.shards[0].checkpoint_time_ms


def test_a_full_ledger_comes_back_in_order(disk):
    with counted(disk) as cluster:
        tickets = [ticket(str(n), 2**64 - 1 - n, first_sent_ms=n + 1) for n in range(66_000)]
        cluster.shards[0].store.apply(Commit(1, tickets=tickets))
        cluster.checkpoint()
        with Cluster(disk.after_kill()) as recovered:
            dedup, expected = recovered.shards[0].store.dedup, cluster.shards[0].store.dedup
            assert dedup.positions == expected.positions
            bounds = [dedup.forgotten.latest_ms(each.writer) for each in tickets]
            assert bounds[:464] == list(range(1, 465))
            assert np.count_nonzero(bounds[464:]) < 10


def test_commits_made_during_a_sync_share_the_next(disk):
    syncs, proceed = threading.Semaphore(0), threading.Semaphore(0)
    with counted(disk) as cluster:
        (shard,) = cluster.shards
        assert shard.durable() is None
        disk.before_sync = lambda path: (syncs.release(), proceed.acquire())
        commit(shard, one_more(cluster))
        first = shard.durable()
        syncs.acquire()
        later = []
        for _ in range(5):
            commit(shard, one_more(cluster))
            later.append(shard.durable())
        assert not first.cancel()

        proceed.release()
        first.result(60)
        syncs.acquire()
        assert not any(future.done() for future in later)
        disk.before_sync = lambda path: None
        proceed.release()
        assert [future.result(60) for future in later] == [None] * 5
        assert total_on(disk.after_power_cut()) == 6


def test_in_interval_mode_only_pushes_are_acknowledged_before_their_sync(disk):
    with counted(disk, 2, fsync="interval") as cluster:
        assert cluster.shards[0].durable() is None
        assert (total_on(disk.after_power_cut()), total_on(disk.after_kill())) == (0, 2)
        cluster.commit(cluster.shards[0], DropGroup(GroupKey(1, "job")))
        assert total_on(disk.after_power_cut()) == 2


def test_in_interval_mode_the_log_syncs_unasked(disk, monkeypatch):
    monkeypatch.setattr(log, "SYNC_INTERVAL_S", 0.01)
    syncing = threading.Event()
    with counted(disk, fsync="interval") as cluster:
        disk.before_sync = lambda path: syncing.set()
        count(cluster)
        assert syncing.wait(60)


def test_in_interval_mode_acknowledgements_wait_for_a_disk_that_lags(disk, monkeypatch):
    with counted(disk, 2, fsync="interval") as cluster:
        monkeypatch.setattr(log, "MAX_LAG_S", 0)
        cluster.shards[0].durable().result(60)
        assert total_on(disk.after_power_cut()) == 2


def test_altering_one_of_many_tables_logs_that_table_alone(disk):
    catalog = Catalog()
    for number in range(200):
        catalog = catalog.create(defined(f"table-{number}"))
    with Cluster(disk) as cluster:
        cluster.install(catalog)
        cluster.project("table-7", "tower", np.ones((2, 500)))
        (shard,), before = cluster.shards, cluster.shards[0].log_bytes
        altered = cluster.catalog.alter(cluster.catalog.by_name["table-7"], deterministic=True)
        cluster.install(altered, shard.store.matrices())
        assert shard.log_bytes - before < 1000  # the matrix alone takes 4,000
        shard.engine.install(catalog, {})  # a late copy of an earlier one
        with Cluster(disk.after_power_cut()) as recovered:
            assert recovered.catalog == cluster.catalog == altered


def test_a_push_that_fails_halfway_halts_the_shard_so_that_it_counts_once(disk, monkeypatch):
    def run_out(*_):
        raise MemoryError("no room for a temporary array")

    with counted(disk) as cluster:
        with monkeypatch.context() as patch:
            patch.setattr(Table, "_write", run_out)
            with pytest.raises(Unavailable, match="no room"):
                count(cluster)
        for attempt in (count, Cluster.checkpoint):
            with pytest.raises(Unavailable, match="must restart"):
                attempt(cluster)
        assert cluster.shards[0].halted
    assert total_on(disk) == 1


def test_checkpoints_bound_the_disk_and_add_little_to_what_is_written(disk, monkeypatch):
    monkeypatch.setattr(schedule, "MIN_SURPLUS_BYTES", 0)
    keys, ones = np.arange(500), np.ones((500, 14))
    row_bytes, checkpoints, most_bytes = 4 * 500 * 64, 0, 0
    with Cluster(disk, fsync="interval") as cluster:
        cluster.create("t", 14)
        for push in range(100):
            cluster.push("t", "add", keys + push % 4 * 500, ones)
            most_bytes = max(most_bytes, disk.used_bytes())
            if cluster.shards[0].checkpoint_due:
                assert push > 8, "new rows are no reason to write them again"
                cluster.checkpoint()
                checkpoints += 1
        assert most_bytes < 3.5 * row_bytes
        assert checkpoints * row_bytes <= 0.5 * 100 * 500 * 64

        monkeypatch.setattr(schedule, "MIN_SURPLUS_BYTES", 5000)
        cluster.checkpoint()
        cluster.install(cluster.catalog.drop(cluster.catalog.by_name["t"]))
        assert cluster.shards[0].checkpoint_due


def test_many_small_pushes_or_restarts_call_for_a_checkpoint(disk, monkeypatch):
    monkeypatch.setattr(schedule, "MIN_UPDATES", 10)
    monkeypatch.setattr(schedule, "MAX_SEGMENTS", 2)
    counted(disk, 9).close()
    with Cluster(disk) as cluster:
        assert not cluster.shards[0].checkpoint_due
        count(cluster)
        assert cluster.shards[0].checkpoint_due
        cluster.checkpoint()
    for due in (False, False, True):
        with Cluster(disk) as cluster:
            count(cluster)
            assert cluster.shards[0].checkpoint_due == due


def test_a_checkpoint_never_touches_the_disk_under_the_lock(disk):
    under_lock, thread = [], threading.current_thread()

    def exclusively(step):
        disk.before = lambda *what: threading.current_thread() is thread and under_lock.append(what)
        try:
            return step()
        finally:
            disk.heal()

    with counted(disk, 3, fsync="interval") as cluster:
        cluster.shards[0].checkpoint(exclusively)
        cluster.shards[0].save_snapshot(
            cluster.directory.begin_snapshot("s"), cluster.catalog.version, exclusively
        )
    assert under_lock == []


def test_checkpoints_beside_four_writers_keep_exact_sums(tmp_path, monkeypatch):
    monkeypatch.setattr(log, "SYNC_INTERVAL_S", 0.005)
    lock, rows = threading.Lock(), 20_000

    def exclusively(step):
        with lock:
            return step()

    def write(seed):
        batches = np.random.default_rng(seed).integers(0, rows, (100, 50))
        for keys in batches:
            with lock:
                commit(shard, Commit(1, [update(table, "add", keys, np.ones((50, 64)))]))
            if pending := shard.durable():
                pending.result(60)
        return np.bincount(batches.ravel(), minlength=rows)

    with Cluster(root=tmp_path) as cluster, ThreadPoolExecutor(4) as pool:
        (shard,), table = cluster.shards, cluster.create("t", 64)
        cluster.push("t", "set", np.arange(rows), np.zeros((rows, 64)))
        writers = [pool.submit(write, seed) for seed in range(4)]
        while not all(writer.done() for writer in writers):
            shard.checkpoint(exclusively)
    sums = sum(writer.result() for writer in writers)
    with Cluster(root=tmp_path) as cluster:
        expected = {key: np.full(64, sums[key], "f4").tobytes() for key in range(rows)}
        assert cluster.contents()["t"] == expected


@pytest.mark.parametrize("closed_at", range(4))
def test_closing_ends_a_checkpoint_without_needing_it_to_get_the_lock(disk, closed_at):
    """The shard closes just before or after one of the checkpoint's steps."""
    moments = iter(range(4))

    def maybe_close():
        if next(moments, None) == closed_at:
            shard.close()

    def exclusively(step):
        maybe_close()
        result = step()
        maybe_close()
        return result

    with counted(disk, 2, fsync="interval") as cluster:
        (shard,) = cluster.shards
        for attempt in (lambda: shard.checkpoint(exclusively), lambda: count(cluster)):
            with pytest.raises(Unavailable, match="closing"):
                attempt()
        assert total_on(disk.after_power_cut()) == 2
