"""A search, with the table changed between every two of its steps."""

import asyncio
import itertools
import threading
import time

import numpy as np
import pytest

from embedserve.core.errors import DeadlineExceeded, Overloaded, StaleTable
from embedserve.core.retrieval import KeyLists, Search
from embedserve.core.tickets import Push
from embedserve.engine import search as searching
from embedserve.engine.device import scoring
from embedserve.engine.search import RunningSearch
from embedserve.engine.settings import EngineSettings
from embedserve.engine.shard import ShardEngine
from embedserve.server.shard import searches
from loadtests.durability.victim import wait_until
from tests.engine.helpers import DEVICE, defined, update
from tests.support.ranking import best, pairs_of, small_rows

KEYS, ROWS = small_rows(2000, 16)
QUERIES = small_rows(2, 16, seed=1)[1]
MATRIX = np.eye(16, dtype=np.float32)


@pytest.fixture
def engine(monkeypatch):
    """Each step of a search is 64 rows."""
    monkeypatch.setattr(scoring, "_PIECE_ELEMENTS", 64 * 16)
    monkeypatch.setattr(scoring, "_GROWTH_ALONE", 1)
    for name in ("_ALONE_S", "_SHARING_S"):
        monkeypatch.setattr(searching, name, (0, 0))
    engine = ShardEngine.open(EngineSettings(), DEVICE)
    engine.install(engine.store.catalog.create(defined(dim=16)), {})
    set_matrix(engine, MATRIX)
    push(engine, "set", KEYS, ROWS)
    return engine


def items(engine):
    return engine.store.catalog.by_name["items"]


def push(engine, *operands):
    engine.push(Push([update(items(engine), *operands)]))


def set_matrix(engine, matrix):
    later = engine.store.catalog.set_projection(items(engine), "p", 16)
    engine.install(later, {(items(engine).id, "p"): matrix})


def found(engine, between_steps, k=KEYS.size, **options):
    steps = itertools.count()

    def check_wanted():
        if step := next(steps):
            between_steps(step)

    ranking = RunningSearch(engine, Search(items(engine), QUERIES, k, **options)).finish(
        check_wanted
    )
    assert next(steps) > 10
    return list(map(pairs_of, *ranking))


def as_it_was(k=KEYS.size):
    return [best(KEYS, ROWS, query, k) for query in QUERIES]


@pytest.mark.parametrize("projection", ["", "p"])
def test_it_sees_the_table_of_its_first_step(engine, projection):
    random = np.random.default_rng(0)

    def change(step):
        moved = random.choice(KEYS, 30)
        push(engine, "delete", moved)
        push(engine, "set", random.permutation(moved), np.full((30, 16), 9))  # into other slots
        push(engine, "add", random.choice(KEYS, 30), np.ones((30, 16)))
        push(engine, "set", np.arange(500) + 500 * step, np.ones((500, 16)))  # the arrays move
        if step == 9:
            set_matrix(engine, -MATRIX)

    assert found(engine, change, projection=projection) == as_it_was()


def test_it_outlasts_a_compaction_and_a_drop(engine):
    first = engine.store.table(items(engine))

    def change(step):
        if step == 3:
            push(engine, "delete", KEYS[50:])
            engine.sweep()
            assert engine.store.table(items(engine)) is not first
            push(engine, "set", KEYS, -ROWS)
        if step == 6:
            engine.install(engine.store.catalog.drop(items(engine)), {})

    assert found(engine, change, k=100) == as_it_was(100)


def test_a_search_among_keys_notices_a_new_matrix(engine):
    options = {"projection": "p", "among": KeyLists(KEYS)}
    assert found(engine, lambda step: None, **options) == as_it_was()
    with pytest.raises(StaleTable, match="projection was replaced"):
        found(engine, lambda step: set_matrix(engine, -MATRIX), **options)


def test_an_earlier_version_of_the_table_is_refused(engine):
    search = Search(items(engine), QUERIES, 1)
    set_matrix(engine, -MATRIX)
    with pytest.raises(StaleTable):
        RunningSearch(engine, search).finish(lambda: None)


def test_a_search_that_is_given_up_leaves_no_cursor(engine):
    def give_up(step):
        raise DeadlineExceeded

    with pytest.raises(DeadlineExceeded) as caught:
        found(engine, give_up)
    assert caught.traceback, "its frames are still alive"
    assert not engine.store.table(items(engine)).slots._open_cursors()


@pytest.mark.parametrize("owns_loop", [False, True])
def test_a_shard_refuses_too_many_searches_and_ends_late_ones(engine, monkeypatch, owns_loop):
    monkeypatch.setattr(searches, "MAX_SEARCHES", 2)
    shard = searches.ShardSearches(engine, owns_loop=owns_loop)
    search = Search(items(engine), QUERIES, 5)

    async def three_at_once():
        deadlines = (None, time.monotonic() - 1, None)
        calls = (shard.rank(search, deadline) for deadline in deadlines)
        return await asyncio.gather(*calls, return_exceptions=True)

    for _ in range(2):  # the places are given back
        ranking, late, refused = asyncio.run(three_at_once())
        assert list(map(pairs_of, *ranking)) == as_it_was(5)
        assert isinstance(late, DeadlineExceeded)
        assert isinstance(refused, Overloaded)


async def begun_on_the_loop(engine):
    shard = searches.ShardSearches(engine, owns_loop=True)
    task = asyncio.create_task(shard.rank(Search(items(engine), QUERIES, KEYS.size), None))
    await asyncio.sleep(0)
    return task


def test_a_search_that_leaves_the_loop_still_sees_the_table_of_its_first_step(engine):
    async def main():
        task = await begun_on_the_loop(engine)
        push(engine, "set", KEYS, -ROWS)
        return await task

    assert list(map(pairs_of, *asyncio.run(main()))) == as_it_was()


def test_a_search_that_is_cancelled_on_the_loop_leaves_no_cursor(engine):
    open_cursors = engine.store.table(items(engine)).slots._open_cursors

    async def main():
        task = await begun_on_the_loop(engine)
        assert open_cursors()
        task.cancel()
        with pytest.raises(asyncio.CancelledError) as caught:
            await task
        wait_until(lambda: not open_cursors(), "the cursor is given up")
        assert caught.traceback, "its frames are still alive"

    asyncio.run(main())


def test_the_loop_does_not_wait_for_a_lock_that_a_thread_holds(engine):
    has_lock, may_release, released_when_told = threading.Event(), threading.Event(), []

    def hold():
        with engine.lock:
            has_lock.set()
            released_when_told.append(may_release.wait(30))

    async def main():
        task = await begun_on_the_loop(engine)
        may_release.set()
        return await task

    threading.Thread(target=hold).start()
    has_lock.wait()
    assert list(map(pairs_of, *asyncio.run(main()))) == as_it_was()
    assert released_when_told == [True]
