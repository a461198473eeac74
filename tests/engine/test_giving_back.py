"""Memory comes back when rows or tables go, and the limit counts what is still held."""

import gc
import itertools
import weakref
from contextlib import closing
from functools import partial

import numpy as np
import pytest

import embedserve
from embedserve import Adam
from embedserve.core.errors import Overloaded, ResourceExhausted
from embedserve.core.limits import MIB, Limits
from embedserve.core.scans import ScanCursor, ScanRequest
from embedserve.core.tickets import Push
from embedserve.engine import compaction
from embedserve.engine.settings import EngineSettings
from embedserve.engine.shard import ShardEngine
from embedserve.engine.storage.data_directory import DataDirectory
from embedserve.engine.table.table import Table
from tests.engine.helpers import DEVICE, defined, drain, read, update

KEYS = np.arange(20_000)  # 5 MiB of rows


@pytest.fixture
def engine(tmp_path):
    """With tables "a" and "b", and room for one of them to have `KEYS`."""
    with closing(DataDirectory.open(tmp_path, 1, 1)) as directory:
        limits = Limits(max_shard_memory_bytes=8 * MIB)
        settings = EngineSettings(0, 1, tmp_path, directory.run, limits=limits)
        with closing(ShardEngine.open(settings, DEVICE)) as engine:
            for name in "ab":
                engine.install(engine.store.catalog.create(defined(name, 64)), {})
            engine.directory = directory
            yield engine


def push(engine, name, operation, keys):
    values = None if operation == "delete" else np.ones((len(keys), 64), np.float32)
    engine.push(Push([update(engine.store.catalog.by_name[name], operation, keys, values)]))


def test_deleted_rows_make_room_for_another_table(engine):
    push(engine, "a", "set", KEYS)
    with pytest.raises(ResourceExhausted, match="delete three quarters"):
        push(engine, "b", "set", KEYS)
    push(engine, "a", "delete", KEYS[1:])
    with pytest.raises(Overloaded):  # which clients retry
        push(engine, "b", "set", KEYS)
    engine.sweep()
    assert (engine.status().rows, engine.status().size_bytes // 10_000) == (1, 0)
    push(engine, "b", "set", KEYS)


def test_the_refusals_advice_works_for_a_table_that_fills_the_shard(engine):
    with pytest.raises(ResourceExhausted, match="delete three quarters"):
        for start in range(0, 10**6, 100):
            push(engine, "a", "set", np.arange(start, start + 100))
    push(engine, "a", "delete", np.arange(3 * start // 4))
    engine.sweep()
    push(engine, "b", "set", KEYS[:10_000])


@pytest.mark.parametrize("meanwhile", ["push", "alter", "project", "drop"])
def test_no_change_in_the_middle_of_a_compaction_is_lost(engine, monkeypatch, meanwhile):
    monkeypatch.setattr(compaction, "CHUNK_BYTES", MIB)
    push(engine, "a", "set", KEYS)
    push(engine, "a", "delete", KEYS[100:])
    catalog, step_numbers, step = engine.store.catalog, itertools.count(), engine.step
    table, matrices = catalog.by_name["a"], {}
    later = catalog.drop(table) if meanwhile == "drop" else catalog.alter(table, name="c")
    if meanwhile == "project":
        later, matrices = catalog.set_projection(table, "p", 64), {(1, "p"): np.eye(64, dtype="f4")}

    def step_and_interfere(work):
        result = step(work)
        if next(step_numbers) == 2:
            push(engine, "a", "add", KEYS[:100])
            if meanwhile != "push":
                engine.prepare(later, matrices, None)
        return result

    monkeypatch.setattr(engine, "step", step_and_interfere)
    engine.sweep()
    if meanwhile != "push":
        engine.install(later, matrices)
        engine.sweep()
    engine.store.check_integrity()
    assert engine.store.size_bytes < MIB
    if meanwhile != "drop":
        assert (
            read(engine.store.tables[1], KEYS[:100], projection="p" * bool(matrices)) == 2
        ).all()


def test_a_restore_counts_against_the_limit(engine):
    push(engine, "a", "set", KEYS)
    folder, catalog = engine.directory.begin_snapshot("s"), engine.store.catalog
    engine.save_snapshot(folder, catalog.version)
    engine.directory.finish_snapshot(folder, "s", catalog)
    with pytest.raises(ResourceExhausted, match="max_shard_memory_bytes"):
        engine.prepare(catalog.restore(catalog.tables), {}, folder)
    engine.abort()
    push(engine, "b", "set", KEYS[:2000])


def test_a_dropped_table_counts_until_its_scan_ends(engine):
    push(engine, "a", "set", KEYS)
    table = engine.store.catalog.by_name["a"]
    scan = ScanRequest(table.ref, "", False, ScanCursor(), False, scan_id=7)
    engine.scan(scan)
    engine.install(engine.store.catalog.drop(table), {})
    with pytest.raises(ResourceExhausted):
        push(engine, "b", "set", KEYS)
    engine.scan(scan._replace(abandon=True))
    push(engine, "b", "set", KEYS)


@pytest.mark.parametrize("end", ["restore", "replace", "drop", "close"])
def test_a_table_that_goes_is_freed_without_a_collection(tmp_path, end):
    gc.disable()
    try:
        with embedserve.open(tmp_path) as client:
            table, staged = (client.create_table(name, 4, min_count=2) for name in (end, "b"))
            table.set(KEYS, np.ones((len(KEYS), 4)))
            table.set_projection("p", np.eye(4))
            client.snapshot("s"), table.digest(), list(table.scan())
            (old,) = (t for t in gc.get_objects() if type(t) is Table and t.definition.name == end)
            parts = [weakref.ref(each) for each in (old, old.slots, old.admission.slots, old._rows)]
            del old
            {
                "restore": partial(client.restore, "s"),
                "replace": partial(staged.rename, end, replace=True),
                "drop": table.drop,
                "close": client.close,
            }[end]()
            assert [part() for part in parts] == [None] * 4
    finally:
        gc.enable()


def contents(table):
    """Rows, state, times of last write and counts, by key; and the projected rows."""
    saved = {
        (int(key), name): row.tobytes()
        for cursor in table.cursors()
        for keys, arrays in drain(cursor)
        for name, array in arrays.items()
        for key, row in zip(keys, array, strict=True)
    }
    return saved, read(table, range(3000), projection="p").tobytes()


@pytest.mark.parametrize("seed", range(3))
def test_a_table_that_is_compacted_while_it_changes_equals_one_that_is_not(seed, monkeypatch):
    monkeypatch.setattr(compaction, "CHUNK_BYTES", 4096)
    rng, engines = np.random.default_rng(seed), []
    matrix = rng.integers(-2, 3, (8, 3)).astype(np.float32)
    for _ in range(2):
        engines.append(engine := ShardEngine.open(EngineSettings(), DEVICE))
        wanted = defined(dim=8, optimizer=Adam(), max_rows=10**6, min_count=2)
        engine.install(engine.store.catalog.create(wanted), {})
        (table,) = engine.store.catalog.tables
        engine.install(engine.store.catalog.set_projection(table, "p", 3), {(1, "p"): matrix})
    (table,) = engine.store.catalog.tables
    plain, compacted = (engine.store.tables[1] for engine in engines)

    def apply(operation, keys):
        values = None if operation == "delete" else rng.integers(-9, 9, (len(keys), 8))
        for each in (plain, compacted):
            each.apply(update(table, operation, keys, values), time_ms=1)

    apply("set", np.arange(3000))
    apply("delete", rng.permutation(3000)[:2000])
    copying, step_count = compaction.Compaction(compacted), 0
    while not copying.step():
        apply(rng.choice(["set", "delete", "add"]), rng.integers(0, 3000, 20))
        step_count += 1
    assert step_count > 50
    assert contents(copying.new) == contents(plain)
    assert copying.new.slots.index.slot_count < 2000
    copying.new.check_integrity()
