"""top_k on the NPU device, from the engine down: its results, and what it costs."""

import numpy as np
import pytest

from embedserve.core.retrieval import KeyLists, Search
from embedserve.core.tickets import Push
from embedserve.core.updates import Operation, Update
from embedserve.engine import search as searching
from embedserve.engine.device import scoring
from embedserve.engine.search import RunningSearch
from tests.support.ranking import best, pairs_of, small_rows

from .test_requests import DIM, UNIQUE, Shard

KEYS, ROWS = small_rows(4000, DIM)
QUERIES = small_rows(3, DIM, seed=1)[1]


def filled(count, rows=ROWS, dtype="float32"):
    shard = Shard(dtype=dtype)
    (table,) = shard.tables
    for engine in (shard.engine, shard.on_cpu):
        engine.push(Push([Update(table, Operation.SET, KEYS[:count], rows[:count])]))
        engine.push(Push([Update(table, Operation.DELETE, UNIQUE)]))
    return shard, table


@pytest.fixture(autouse=True)
def short_steps(monkeypatch):
    monkeypatch.setattr(scoring, "_PIECE_ELEMENTS", 256 * DIM)
    for name in ("_ALONE_S", "_SHARING_S"):
        monkeypatch.setattr(searching, name, (0, 0))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_it_finds_what_the_cpu_does(dtype):
    shard, table = filled(600, dtype=dtype)
    each = KeyLists(KEYS[:90], np.array([0, 0, 40, 90]))
    for options in ({}, {"exclude": each}, {"among": each}, {"metric": "cosine"}):
        search = Search(table, QUERIES, 9, **options)
        got, expected = (
            RunningSearch(e, search).finish(lambda: None) for e in (shard.engine, shard.on_cpu)
        )
        np.testing.assert_array_equal(got.keys, expected.keys)
        np.testing.assert_allclose(got.scores, expected.scores, rtol=1e-6 * ("metric" in options))


def test_it_sees_the_table_of_its_first_step():
    shard, table = filled(600)
    changes = iter([None, Update(table, Operation.SET, KEYS[400:450], -ROWS[400:450])])

    def change():
        if update := next(changes, None):
            shard.engine.push(Push([update]))

    ranking = RunningSearch(shard.engine, Search(table, QUERIES, 600)).finish(change)
    expected = [best(KEYS[:600], ROWS[:600], query, 600) for query in QUERIES]
    assert list(map(pairs_of, *ranking)) == expected


def test_rows_are_read_once_and_few_scores_come_to_the_host():
    shard, table = filled(4000, np.random.default_rng(0).normal(size=ROWS.shape).astype("f4"))
    search = Search(table, QUERIES, 1)
    cost, _ = shard.cost_of(
        lambda each: RunningSearch(shard.engine, each).finish(lambda: None), search
    )
    scorings = [launch for launch in shard.kernels if launch.kernel == "score_blocks"]
    gathers = [launch for launch in shard.kernels if launch not in scorings]
    assert len(scorings) == 5, "each piece is as large as all before it"
    assert sum(launch.count("source", "read") for launch in scorings) == (4000 + 13) * DIM
    assert 0 < sum(launch.count("out", "write") for launch in gathers) < 4000 * len(QUERIES) / 4
    assert cost.waits == cost.copies_out == len(cost.launches) == len(scorings) + len(gathers)
    assert len(gathers) <= len(scorings)
