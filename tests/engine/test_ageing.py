"""Rows age by the time that has passed, whatever the wall clock says."""

import time
from contextlib import closing, contextmanager

import numpy as np
import pytest

from embedserve.core.tickets import Push
from embedserve.engine.settings import EngineSettings
from embedserve.engine.shard import ShardEngine
from embedserve.engine.storage.data_directory import DataDirectory
from tests.engine.helpers import DEVICE, defined, rows_of, update

HOUR, DAY = 3_600, 86_400


class Clocks:
    def __init__(self, monkeypatch):
        self._passed_s = self._wrong_by_s = 0
        wall_ns, monotonic_ns = time.time_ns, time.monotonic_ns
        ahead_ns = lambda: 10**9 * (self._passed_s + self._wrong_by_s)  # noqa: E731
        monkeypatch.setattr(time, "time_ns", lambda: wall_ns() + ahead_ns())
        monkeypatch.setattr(time, "monotonic_ns", lambda: monotonic_ns() + 10**9 * self._passed_s)

    def wait(self, seconds):
        self._passed_s += seconds

    def jump(self, seconds):
        self._wrong_by_s += seconds


@pytest.fixture
def clocks(monkeypatch):
    return Clocks(monkeypatch)


@contextmanager
def opened(root, shard_count=1):
    """The last shard of a directory with one table, whose rows live for a day."""
    with closing(DataDirectory.open(root, shard_count, 1)) as directory:
        settings = EngineSettings(shard_count - 1, shard_count, root, directory.run)
        with closing(ShardEngine.open(settings, DEVICE)) as engine:
            if not engine.store.catalog.version:
                engine.install(engine.store.catalog.create(defined(dim=1, ttl_s=DAY)), {})
            engine.directory = directory
            yield engine


def write(engine, key):
    engine.push(Push([update(engine.store.catalog.tables[0], "set", [key], np.ones((1, 1)))]))


def keys_after_sweep(engine):
    engine.sweep()
    (table,) = engine.store.tables.values()
    return sorted(rows_of(table))


@pytest.mark.parametrize("jump_s", [2 * DAY, -2 * DAY])
def test_a_brief_jump_loses_no_row_stops_no_expiry_and_is_logged(tmp_path, clocks, caplog, jump_s):
    with opened(tmp_path) as engine:
        write(engine, 1)
        clocks.jump(jump_s)
        write(engine, 2)
        assert keys_after_sweep(engine) == [1, 2]
        clocks.jump(-jump_s)
        clocks.wait(2 * HOUR)
        write(engine, 3)
        assert keys_after_sweep(engine) == [1, 2, 3]
    assert [each.getMessage()[:31] for each in caplog.records] == [
        f"the clock has jumped by {by_s:+}" for by_s in (jump_s, -jump_s)
    ]
    clocks.wait(23 * HOUR)
    with opened(tmp_path) as engine:
        assert keys_after_sweep(engine) == [3]


@pytest.mark.parametrize("jump_s", [2 * DAY, -2 * DAY])
@pytest.mark.parametrize("then", ["restart", "checkpoint", "repartition"])
@pytest.mark.parametrize("put_right", [False, True])
def test_a_jump_does_not_show_after_a_restart(tmp_path, clocks, jump_s, then, put_right):
    with opened(tmp_path) as engine:
        write(engine, 1)  # of two shards, the last owns it
        clocks.jump(jump_s)
        engine.sweep()
        if then == "checkpoint":
            engine.storage.checkpoint(engine.step)
    clocks.jump(-jump_s * put_right)
    clocks.wait(23 * HOUR)
    with opened(tmp_path, 2 if then == "repartition" else 1) as engine:
        assert keys_after_sweep(engine) == [1]
        clocks.wait(2 * HOUR)
        assert keys_after_sweep(engine) == []


def test_rows_dated_in_the_future_expire_a_ttl_after_the_start(tmp_path, clocks):
    clocks.jump(100 * DAY)
    with opened(tmp_path) as engine:
        write(engine, 1)
    clocks.jump(-100 * DAY)
    with opened(tmp_path) as engine:
        write(engine, 2)
        assert keys_after_sweep(engine) == [1, 2]
        clocks.wait(25 * HOUR)
        assert keys_after_sweep(engine) == []


def test_restored_rows_have_the_ages_that_they_had_in_the_snapshot(tmp_path, clocks):
    with opened(tmp_path) as engine:
        write(engine, 1)
        clocks.wait(20 * HOUR)
        write(engine, 2)
        clocks.jump(5 * DAY)  # which no sweep has noticed yet
        folder, catalog = engine.directory.begin_snapshot("s"), engine.store.catalog
        engine.save_snapshot(folder, catalog.version)
        engine.directory.finish_snapshot(folder, "s", catalog)
        clocks.wait(30 * DAY)
        assert keys_after_sweep(engine) == []
        engine.prepare(catalog.restore(catalog.tables), {}, folder)
        engine.install(catalog.restore(catalog.tables), {})
        assert keys_after_sweep(engine) == [1, 2]
    clocks.wait(5 * HOUR)
    with opened(tmp_path) as engine:
        assert keys_after_sweep(engine) == [2]
