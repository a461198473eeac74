"""One long history, with the power cut or the processes killed before every change to the disk."""

import copy
import random
import threading
from collections import Counter

import numpy as np
import pytest

from embedserve.core.errors import Error
from embedserve.core.initializers import Normal
from embedserve.engine.storage.jobs import directly
from loadtests.simulation.machine.disk import SimulatedDisk, drop_unsynced, keep_some, keep_unsynced
from tests.engine.helpers import rows_of_model, ticket
from tests.storage.cluster import Cluster, count, counted, total, total_on
from tests.support.model import ModelTable, shard_of

TABLES = {"wide": (40, "float32", None), "half": (3, "bfloat16", Normal(seed=5))}


class History:
    """`states` are all that the model has been in. No crash may go back before `promised`."""

    def __init__(self, disk, seed, fsync):
        self.disk, self.fsync = disk, fsync
        self.rng = np.random.default_rng(seed)
        self.models, self.saved, self.listed = {}, {}, set()
        self.pushes = 0
        self.states, self.promised = [], 0
        self.cluster = None
        self._note()

    def run(self):
        self.restart(2)
        for name in TABLES:
            self.create(name)
        self.push(3)
        self.checkpoint()
        self.snapshot("first")
        self.push(2)
        self.restore("first", "wide")
        self.push(1)
        self.restart(2)
        self.drop("half")
        self.restore("first", "half", then_drop_snapshot=True)
        self.push(1)
        self.restart(3)
        self.push(1)
        self.restart(1)
        self.cluster.close()

    def restart(self, shard_count):
        if self.cluster:
            self.cluster.close()
            self._promise()
        self.cluster = Cluster(self.disk, shard_count, self.fsync)

    def create(self, name):
        dim, dtype, initializer = TABLES[name]
        self.models[name] = ModelTable(dim, dtype, initializer)
        self._note()
        self.cluster.create(name, dim, dtype, initializer=initializer, deterministic=True)
        self._promise()

    def drop(self, name):
        del self.models[name]
        self._note()
        catalog = self.cluster.catalog
        self.cluster.install(catalog.drop(catalog.by_name[name]))
        self._promise()

    def push(self, times):
        for _ in range(times):
            name = self.rng.choice(sorted(self.models))
            operation = self.rng.choice(["add", "add", "set", "delete"])
            keys = self.rng.integers(-8, 8, 10)
            values = self.rng.standard_normal((10, TABLES[name][0]), np.float32)
            arguments = [keys] if operation == "delete" else [keys, values]
            getattr(self.models[name], operation)(*arguments)
            self.pushes += 1
            self._note()
            self.cluster.push(name, operation, *arguments, tickets=[ticket("w", self.pushes)])
            if self.fsync == "always":
                self._promise()

    def checkpoint(self):
        """With a push between any two of its steps."""

        def exclusively(step):
            result = step()
            self.push(1)
            return result

        for shard in self.cluster.shards:
            shard.checkpoint(exclusively)

    def snapshot(self, name):
        self.saved[name] = copy.deepcopy(self.models)
        self.cluster.snapshot(name)
        self.listed = self.listed | {name}

    def restore(self, snapshot, name, then_drop_snapshot=False):
        install = self.cluster.prepare_restore(snapshot, [name])
        restored = copy.deepcopy(self.saved[snapshot][name])
        if then_drop_snapshot:
            self.listed = self.listed - {snapshot}
            self.cluster.directory.drop_snapshot(snapshot)
            del self.saved[snapshot]
            self.cluster.shards[-1].checkpoint(directly)
        self.models[name] = restored
        self._note()
        self.cluster.install(*install)
        self._promise()

    def _note(self):
        self.states.append({"pushes": self.pushes, "tables": contents_of(self.models)})

    def _promise(self):
        self.promised = len(self.states) - 1


def contents_of(models):
    return {name: rows_of_model(model) for name, model in models.items()}


def share_of(tables, shard, shard_count):
    return {
        name: {key: row for key, row in rows.items() if shard_of(key, shard_count) == shard}
        for name, rows in tables.items()
    }


def check_recovery(disk, states, must_list, may_list):
    """Each shard must be in one of `states`, its dedup included, and each snapshot restorable."""
    with Cluster(disk) as cluster:
        tables, shard_count = cluster.contents(), len(cluster.shards)
        for number, shard in enumerate(cluster.shards):
            last = shard.store.dedup.positions.get(ticket("w", 1).writer)
            assert share_of(tables, number, shard_count) in [
                share_of(state["tables"], number, shard_count)
                for state in states
                if last is None or last.sequence == state["pushes"]
            ]
        listed = {snapshot.name for snapshot in cluster.directory.snapshots()}
        assert must_list <= listed <= may_list.keys()
        for name in listed:
            cluster.restore(name)
            assert cluster.contents() == contents_of(may_list[name])


@pytest.mark.parametrize(("seed", "fsync"), [(1, "always"), (2, "interval")])
def test_a_crash_at_any_disk_operation_leaves_a_state_that_was_promised(disk, seed, fsync):
    history, rng = History(disk, seed, fsync), random.Random(seed)
    crashes, operations = {}, Counter()

    def crash(operation, path):
        operations[operation] += 1
        expected = history.states[history.promised :], history.listed, dict(history.saved)
        for outcome in (drop_unsynced, keep_unsynced, keep_some(rng)):
            survivor = disk.after_power_cut(outcome)
            # Of crashes that leave the same files, the last has been promised the most.
            crashes[frozenset(survivor.files().items())] = (survivor, operation, path, expected)

    disk.before = crash
    history.run()
    crash("end", None)

    assert min(operations[each] for each in ("write", "sync", "rename", "remove")) > 20
    for survivor, operation, path, expected in crashes.values():
        try:
            check_recovery(survivor, *expected)
        except (AssertionError, Error) as error:
            error.add_note(f"after a crash before the {operation} of {path}")
            raise


def test_a_power_cut_during_recovery_keeps_what_the_kill_before_it_kept(disk):
    """Once a replacement serves, the records that it found in the cache are on disk."""
    rng = random.Random(3)
    with counted(disk, 2, fsync="interval") as cluster:
        cluster.checkpoint()
        count(cluster, 9)
        killed = disk.after_kill()
    assert total_on(killed.after_power_cut()) == 2

    cuts = []
    killed.before = lambda *_: cuts.extend(killed.after_power_cut(keep_some(rng)) for _ in range(4))
    with Cluster(killed) as cluster:
        killed.heal()
        assert total(cluster) == total_on(killed.after_power_cut()) == 11
    assert {total_on(cut) for cut in cuts} <= set(range(2, 12))


@pytest.mark.parametrize("seed", range(40))
def test_a_power_cut_just_after_a_switch_of_segments_leaves_a_prefix(seed):
    """The new segment's records may reach the disk before the end of the old one."""
    disk, gate, cuts = SimulatedDisk(), threading.Event(), []

    def exclusively(step):
        if gate.is_set():
            return step()
        disk.before_sync = lambda path: gate.wait()
        result = step()
        push_numbers(range(6, 10))
        cuts.append(disk.after_power_cut(keep_some(random.Random(seed))))
        gate.set()
        return result

    def push_numbers(numbers):
        for number in numbers:
            cluster.push("n", "set", [number], [[1]])

    with counted(disk, fsync="interval") as cluster:
        push_numbers(range(6))
        cluster.shards[0].checkpoint(exclusively)
    with Cluster(cuts[0]) as cluster:
        keys = sorted(cluster.contents()["n"])
        assert keys == list(range(len(keys)))
        count(cluster)
        expected = cluster.contents()
    with Cluster(cuts[0]) as cluster:
        assert cluster.contents() == expected
