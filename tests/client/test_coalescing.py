"""Concurrent small reads share messages, and each caller still gets just its own answer."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from embedserve import AsyncClient, InvalidArgument, MissingKey, Normal, Overloaded
from embedserve.client import coalescer
from embedserve.routing.reads import read_rows
from tests.support.checks import Scrape

pytestmark = pytest.mark.routes("direct")

KEYS = np.arange(1_000)
ROWS = np.arange(2_000, dtype=np.float32).reshape(-1, 2)


@pytest.fixture(autouse=True)
def soon_busy(monkeypatch):
    monkeypatch.setattr(coalescer, "_BUSY_AT", 2)
    monkeypatch.setattr(coalescer, "_SLOW_S", 60)  # or a busy machine would split batches


@pytest.fixture
def table(new_table):
    table = new_table(2, initializer=Normal(), key_limit=2_000)
    table.set(KEYS, ROWS)
    return table


@pytest.fixture
def together(server, table):
    """Runs the calls that `make` gives for a client and the table, all at once."""

    async def run(make):
        async with AsyncClient(server.address, timeout_s=60) as client:
            same = await client.table(table.name)
            await same.get([0])
            return await asyncio.gather(*make(client, same), return_exceptions=True)

    return lambda make: asyncio.run(run(make))


def test_they_share_messages_but_no_memory(server, together):
    batches = np.random.default_rng(0).integers(len(KEYS), size=(64, 4, 4))
    before = Scrape(server).total("requests_total", method="LookupStream")
    results = together(lambda _, table: map(table.get, batches))
    assert Scrape(server).total("requests_total", method="LookupStream") - before <= 1 + 3 * 3
    np.testing.assert_array_equal(results, ROWS[batches])
    assert all(rows.flags.writeable and rows.base.size == rows.size for rows in results)


def test_each_keeps_its_own_options(together, table, new_table):
    other, keys = new_table(3, "int32"), np.array([5, 1_500, 7])
    other.set([7], [[1, 2, 3]])
    table.set_projection("half", np.eye(2, 1) / 2)
    calls = [
        lambda _, t: t.get(keys),
        lambda _, t: t.get(keys[1:], missing="zeros"),
        lambda _, t: t.get(keys[::-1], return_found=True),
        lambda _, t: t.get(keys, projection="half", return_version=True),
        lambda _, t: t.get([]),
        lambda _, t: t.contains(keys),
        lambda _, t: t.pool(keys, [0, 1]),
        lambda c, t: c.get_many({other.name: keys, t.name: keys[:1]}),
    ]
    alone = [together(lambda *given, call=call: [call(*given)])[0] for call in calls]
    np.testing.assert_equal(together(lambda *given: [c(*given) for c in 3 * calls]), 3 * alone)


def test_a_callers_mistake_is_its_alone(together):
    batches = [[1], [2], [3], [4, 1_999], [5_000], [6]]
    results = together(lambda _, table: (table.get(keys, missing="error") for keys in batches))
    absent, too_large = results.pop(3), results.pop(3)
    assert isinstance(absent, MissingKey) and "keys[1] is 1999" in str(absent)
    assert isinstance(too_large, InvalidArgument)
    np.testing.assert_array_equal(results, ROWS[[[1], [2], [3], [6]]])


@pytest.mark.parametrize("turns", [1, 5, 20])
def test_a_cancelled_caller_takes_no_other_with_it(together, turns):
    async def read(table):
        tasks = [asyncio.create_task(table.get(key)) for key in range(8)]
        for _ in range(turns):
            await asyncio.sleep(0)
        tasks.pop(2).cancel()  # the first to find two underway
        return await asyncio.gather(*tasks)

    (rows,) = together(lambda _, table: [read(table)])
    np.testing.assert_array_equal(rows, ROWS[[0, 1, 3, 4, 5, 6, 7]])


def sharing_fails_with(monkeypatch, failure):
    """Has the first batch fail. Gives the time and the key count of each message."""
    sent = []

    async def noting(runtime, shard_map, reads, deadline):
        sent.append((time.monotonic(), len(reads[0].keys)))
        if [count for _, count in sent if count > 1] == [sent[-1][1]]:
            await failure()
        return await read_rows(runtime, shard_map, reads, deadline)

    monkeypatch.setattr(coalescer, "read_rows", noting)
    return sent


def test_a_refused_batch_keeps_to_the_hint_and_is_not_split(together, monkeypatch):
    async def refuse():
        raise Overloaded("busy", retry_after_s=0.5)

    sent = sharing_fails_with(monkeypatch, refuse)
    rows = together(lambda _, table: map(table.get, range(192)))
    np.testing.assert_array_equal(rows, ROWS[:192])
    (refused_at, shared), *later = sent[3:]  # after the fixture's own read, and two that went alone
    assert shared == 190
    assert min(at for at, _ in later) >= refused_at + 0.5


def test_the_callers_of_a_stuck_batch_go_alone_one_after_another(together, monkeypatch):
    sent = sharing_fails_with(monkeypatch, asyncio.Future)
    monkeypatch.setattr(coalescer, "_SLOW_S", 0.05)
    began = time.monotonic()
    rows = together(lambda _, table: map(table.get, range(22)))
    np.testing.assert_array_equal(rows, ROWS[:22])
    assert sorted(count for _, count in sent) == [1] * 23 + [20]
    for number, at in enumerate([at for at, count in sent if count == 1][3:]):
        assert at >= began + number * coalescer._HEDGE_INTERVAL_S


def test_each_thread_reads_what_it_has_just_written(table):
    def write_and_read(key):
        for step in range(15):
            table.set(key, [key, step])
            assert table.get(key).tolist() == [key, step]

    with ThreadPoolExecutor(12) as threads:
        list(threads.map(write_and_read, range(12)))
