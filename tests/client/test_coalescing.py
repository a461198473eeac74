"""Concurrent small reads share messages, and each caller still gets just its own answer."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from embedserve import AsyncClient, Client, InvalidArgument, MissingKey, Normal
from embedserve.client import coalescer
from embedserve.routing.reads import read_rows
from tests.support.checks import Scrape

KEYS = np.arange(1_000)
ROWS = np.arange(2_000, dtype=np.float32).reshape(-1, 2)


@pytest.fixture(autouse=True)
def soon_busy(monkeypatch):
    monkeypatch.setattr(coalescer, "_BUSY_AT", 2)


@pytest.fixture
def client(server):
    with Client(server.address, timeout_s=60) as client:
        yield client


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


def test_a_slow_trip_still_answers_those_who_have_also_gone_alone(together, monkeypatch):
    async def read(table):
        release, sizes = asyncio.Event(), []

        async def held(runtime, route, reads, deadline):
            sizes.append(len(reads[0].keys))
            if len(sizes) == 2 + 1 + 3:
                release.set()
            await (asyncio.Future() if len(sizes) > 2 + 1 else release.wait())
            return await read_rows(runtime, route, reads, deadline)

        monkeypatch.setattr(coalescer, "read_rows", held)
        monkeypatch.setattr(coalescer, "_SLOW_S", 0.05)
        rows = await asyncio.gather(*map(table.get, range(5)))
        assert sizes == [1, 1, 3, 1, 1, 1]
        return rows

    np.testing.assert_array_equal(together(lambda _, table: [read(table)])[0], ROWS[:5])


def test_each_thread_reads_what_it_has_just_written(table):
    def write_and_read(key):
        for step in range(15):
            table.set(key, [key, step])
            assert table.get(key).tolist() == [key, step]

    with ThreadPoolExecutor(12) as threads:
        list(threads.map(write_and_read, range(12)))
