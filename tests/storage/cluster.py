"""A data directory with all its shards in one process, driven as the server drives them."""

from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np

from embedserve.core.hashing import shard_of
from embedserve.engine.changes import Commit, Install
from embedserve.engine.settings import EngineSettings
from embedserve.engine.shard import ShardEngine
from embedserve.engine.storage.data_directory import DataDirectory
from embedserve.engine.storage.disk import REAL_DISK
from embedserve.engine.storage.jobs import directly
from embedserve.engine.storage.shard_storage import ShardStorage
from tests.engine.helpers import DEVICE, defined, rows_of, update

ROOT = Path("/volume/data")


def commit(storage, change):
    """By the engine's own function. It does not wait for the sync."""
    engine = vars(storage).get("engine") or ShardEngine(EngineSettings(), storage.store, storage)
    storage.engine = engine
    engine.commit(change)


class Cluster:
    def __init__(self, disk=REAL_DISK, shard_count=None, fsync="always", root=ROOT):
        self.disk, self.root, self.fsync = disk, root, fsync
        with ExitStack() as stack:
            self.directory = DataDirectory.open(root, shard_count, 1, disk)
            stack.enter_context(closing(self.directory))
            self.shards = [
                stack.enter_context(closing(self.open_shard(shard)))
                for shard in range(self.directory.shard_count)
            ]
            for shard in self.shards:
                if shard.store.catalog.version < self.catalog.version:
                    matrices = self.shards[0].store.matrices()
                    self.commit(shard, Install(self.catalog, matrices))
            self.close = stack.pop_all().close

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    @property
    def catalog(self):
        return self.shards[0].store.catalog

    def open_shard(self, shard):
        count, run = self.directory.shard_count, self.directory.run
        return ShardStorage.open(self.root, shard, count, DEVICE, self.fsync, run, self.disk)

    def folder(self, shard=0):
        return self.shards[shard]._folder.path

    def commit(self, shard, change):
        commit(shard, change)
        if pending := shard.durable():
            pending.result(timeout=60)

    def install(self, catalog, matrices=None):
        for shard in self.shards:
            self.commit(shard, Install(catalog, matrices or {}))

    def create(self, *arguments, **settings):
        definition = defined(*arguments, **settings)
        self.install(self.catalog.create(definition))
        return self.catalog.by_name[definition.name]

    def project(self, name, projection, matrix):
        table = self.catalog.by_name[name]
        catalog = self.catalog.set_projection(table, projection, len(matrix[0]))
        self.install(catalog, {(table.id, projection): np.array(matrix, table.numpy_dtype)})

    def push(self, name, operation, keys, values=None, *, tickets=(), members=(), **options):
        whole = update(self.catalog.by_name[name], operation, keys, values, **options)
        self.spread(whole, tickets, members)

    def spread(self, whole, tickets=(), members=(), time_ms=1):
        owners = shard_of(whole.keys, len(self.shards))
        for number, shard in enumerate(self.shards):
            share = whole.take((owners == number).nonzero()[0])
            self.commit(shard, Commit(time_ms, [share], tickets, members))

    def checkpoint(self):
        for shard in self.shards:
            shard.checkpoint(directly)

    def snapshot(self, name):
        folder = self.directory.begin_snapshot(name)
        for shard in self.shards:
            shard.save_snapshot(folder, self.catalog.version, directly)
        return self.directory.finish_snapshot(folder, name, self.catalog)

    def prepare_restore(self, name, tables=None):
        """Returns the arguments of the `install` that completes it."""
        folder, saved, saved_matrices = self.directory.find_snapshot(name)
        chosen = [table for table in saved.tables if tables is None or table.name in tables]
        catalog = self.catalog.restore(chosen)
        for shard in self.shards:
            shard.prepare_restore(folder, catalog, directly)
        return catalog, {
            (catalog.by_name[table.name].id, p.name): saved_matrices[table.id, p.name]
            for table in chosen
            for p in table.projections
        }

    def restore(self, name, tables=None):
        self.install(*self.prepare_restore(name, tables))

    def contents(self):
        """Each table's rows, by its name. Every row must be on the shard that owns it."""
        tables = {table.name: {} for table in self.catalog.tables}
        for number, shard in enumerate(self.shards):
            assert shard.store.catalog == self.catalog
            shard.store.check_integrity()
            for table in shard.store.tables.values():
                rows = rows_of(table)
                keys = np.array(list(rows), np.uint64).view(np.int64)
                assert (shard_of(keys, len(self.shards)) == number).all()
                tables[table.definition.name] |= rows
        return tables


def counted(disk=REAL_DISK, pushes=0, **options):
    """A cluster whose table "n" has counted so many pushes."""
    cluster = Cluster(disk, **options)
    cluster.create("n", 1, "int32")
    count(cluster, pushes)
    return cluster


def count(cluster, pushes=1):
    for _ in range(pushes):
        cluster.push("n", "add", [7], [[1]])


def total(cluster):
    return int.from_bytes(cluster.contents()["n"].get(7, b""), "little")


def total_on(disk, **options):
    with Cluster(disk, **options) as cluster:
        return total(cluster)


def one_more(cluster):
    return Commit(1, [update(cluster.catalog.by_name["n"], "add", [7], [[1]])])
