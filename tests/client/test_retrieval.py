import asyncio
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import embedserve
from embedserve import AsyncClient, InvalidArgument, Normal, NotFound, ResourceExhausted
from loadtests.durability.victim import wait_until
from tests.support.ranking import best, pairs_of, small_rows

KEYS, ROWS = small_rows(1000, 11)
QUERIES = small_rows(8, 11, seed=1)[1]


@pytest.fixture
def items(new_table):
    table = new_table(11)
    table.set(KEYS, ROWS)
    return table


@pytest.mark.routes("embedded", "direct", "gateway")
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_the_best_come_first_and_ties_go_by_key(new_table, dtype):
    table = new_table(11, dtype)
    table.set(KEYS, ROWS)
    keys, scores = table.top_k(QUERIES, k=50)
    assert (keys.dtype, scores.dtype, keys.shape) == (np.int64, np.float32, (8, 50))
    assert list(map(pairs_of, keys, scores)) == [best(KEYS, ROWS, query, 50) for query in QUERIES]
    assert pairs_of(*table.top_k(torch.tensor(QUERIES[0]))) == best(KEYS, ROWS, QUERIES[0], 100)


def test_results_are_as_short_as_the_table(new_table):
    table = new_table(2, initializer=Normal())
    assert [each.shape for each in table.top_k([1, 0])] == [(0,), (0,)]
    table.set([7, 8, 9], [[-1, 0], [-2, 0], [-3, 0]])
    table.delete([8])  # its slot holds zeros, which would score best
    assert table.top_k([[1, 0], [-1, 0]], k=10**5)[0].tolist() == [[7, 9], [9, 7]]
    assert table.top_k([1, 0], among=[8, 9, 10])[0].tolist() == [9]
    assert table.top_k([[1, 0]], among=[])[0].shape == (1, 0)
    assert table.top_k(np.empty((0, 2)), k=3)[0].shape == (0, 3)


@pytest.mark.parametrize("metric", ["dot", "cosine"])
def test_the_bytes_depend_on_neither_the_shards_nor_the_other_queries(new_table, metric):
    random = np.random.default_rng(0)
    rows, queries = random.normal(size=(1000, 37)), random.normal(size=(9, 37))
    three_shards = new_table(37)
    three_shards.set(KEYS, rows)
    keys, scores = three_shards.top_k(queries, metric=metric)
    with embedserve.open(shards=1) as client:
        one_shard = client.create_table("items", 37)
        one_shard.set(KEYS[::-1], rows[::-1])
        for i, query in enumerate(queries):
            for among in (None, keys[i]):
                alone = one_shard.top_k(query, metric=metric, among=among)
                assert pairs_of(*alone) == pairs_of(keys[i], scores[i])
    exact = queries @ rows.T
    if metric == "cosine":
        exact /= np.outer(np.linalg.norm(queries, axis=1), np.linalg.norm(rows, axis=1))
    np.testing.assert_allclose(scores, -np.sort(-exact)[:, :100], rtol=1e-5)
    np.testing.assert_array_equal(keys[:, :5], KEYS[np.argsort(-exact)[:, :5]])


def test_cosine_of_zero_tiny_and_huge_vectors(new_table):
    table = new_table(2)
    table.set([1, 2, 3, 4], [[0, 0], [3e-30, 4e-30], [4e30, 3e30], [-1, 0]])
    for size in (1e-30, 1, 1e30):
        keys, scores = table.top_k([size, 0], metric="cosine")
        assert keys.tolist() == [3, 2, 1, 4]
        np.testing.assert_allclose(scores, [0.8, 0.6, 0, -1], rtol=1e-6)
    assert pairs_of(*table.top_k([0, 0], 2, "cosine")) == [(1, 0), (2, 0)]


@pytest.mark.parametrize("metric", ["dot", "cosine"])
def test_overflowed_rows_and_the_padding_key_are_never_returned(new_table, metric):
    table = new_table(2, "float16", padding_key=0, initializer=Normal())
    table.set([0, 1, 2, 3], [[5, 5], [6e4, 0], [-6e4, 0], [-1, 0]])
    table.add([1, 2], [[6e4, 0], [-6e4, 0]])
    for query, among in itertools.product(([1, 0], [0, 1]), (None, range(4))):
        assert table.top_k(query, metric=metric, among=among)[0].tolist() == [3]


def test_a_projection_is_scored_as_it_is_now(items):
    matrix, query = small_rows(11, 5)[1], QUERIES[0, :5]
    items.set_projection("tower", matrix)
    items.add(KEYS[:500], ROWS[500:])
    rows = ROWS + np.concatenate([ROWS[500:], 0 * ROWS[500:]])
    assert pairs_of(*items.top_k(query, 9, projection="tower")) == best(
        KEYS, rows @ matrix, query, 9
    )
    with pytest.raises(InvalidArgument, match=r"expected \(5,\)"):
        items.top_k(QUERIES[0], projection="tower")
    with pytest.raises(NotFound, match="no projection 'other'"):
        items.top_k(query, projection="other")


@pytest.mark.routes("embedded", "direct", "gateway")
def test_exclude_and_among_are_for_all_queries_or_for_each(items):
    def found(**lists):
        return list(map(pairs_of, *items.top_k(QUERIES, 20, **lists)))

    tops = items.top_k(QUERIES, 10)[0]
    some = [*KEYS[:300].tolist(), *KEYS[:10].tolist(), 12345]
    ragged = [set(top[:i].tolist()) for i, top in enumerate(tops)]
    each = [KEYS[100 * i : 100 * i + 40].repeat(2) for i in range(8)]
    assert found(exclude=tops.ravel()) == [best(KEYS, ROWS, q, 20, tops.flat) for q in QUERIES]
    for exclude in (tops, ragged):
        pairs = zip(QUERIES, exclude, strict=True)
        assert found(exclude=exclude) == [best(KEYS, ROWS, q, 20, own) for q, own in pairs]
    pairs = zip(QUERIES, tops, strict=True)
    assert found(exclude=tops, among=some) == [best(KEYS, ROWS, q, 20, t, some) for q, t in pairs]
    pairs = zip(QUERIES, each, strict=True)
    assert found(among=each) == [best(KEYS, ROWS, q, 20, among=own.tolist()) for q, own in pairs]


def test_a_query_with_fewer_results_is_padded(new_table):
    table = new_table(1)
    table.set(range(9), np.arange(9.0)[:, None])
    keys, scores = table.top_k([[1], [1], [1]], exclude=[range(7), range(1, 9), range(9)])
    assert keys.tolist() == [[8, 7], [0, -1], [-1, -1]]
    assert scores.tolist() == [[8, 7], [0, -np.inf], [-np.inf, -np.inf]]


@pytest.mark.parametrize(
    ("options", "error", "complaint"),
    [
        ({"queries": np.ones(22)}, InvalidArgument, r"shape \(22,\); expected \(11,\) or"),
        ({"queries": np.ones((1, 1, 11))}, InvalidArgument, "queries have shape"),
        ({"queries": [np.nan] * 11}, InvalidArgument, r"queries\[0\] is nan"),
        ({"k": 0}, InvalidArgument, "k must be an integer from 1"),
        ({"k": 2.5}, InvalidArgument, "k must be an integer"),
        ({"metric": "l2"}, InvalidArgument, "metric must be dot or cosine"),
        ({"exclude": [[1], [2]]}, InvalidArgument, "one for each of the 8 queries; got 2"),
        ({"among": np.ones((8, 1, 1), int)}, InvalidArgument, "not all flat"),
        ({"among": [1.5]}, InvalidArgument, "64-bit integer"),
        ({"k": 2**18}, ResourceExhausted, "1048576 results"),
        ({"exclude": np.arange(2**20 + 1)}, ResourceExhausted, "1048576 keys"),
    ],
)
def test_bad_calls_are_refused_with_the_cause(items, options, error, complaint):
    with pytest.raises(error, match=complaint):
        items.top_k(**{"queries": QUERIES} | options)


def test_integers_and_dropped_tables_are_refused(new_table, items):
    with pytest.raises(InvalidArgument, match="needs rows of floats"):
        new_table(1, "int32").top_k([1])
    items.drop()
    with pytest.raises(NotFound):
        items.top_k(QUERIES)


@pytest.mark.routes("embedded", "direct", "gateway")
def test_no_answer_mixes_two_published_versions(client, route):
    name, signs, answers, has_ended = f"ranked-{route}", {}, [], threading.Event()

    def publish(number):
        client.create_table(f"{name}-next", 1).set(range(60), np.full((60, 1), number))
        signs[client.publish(name, {name: f"{name}-next"}, keep=0)] = number

    def search():
        while not has_ended.is_set():
            answers.append(table.top_k([1], return_version=True))

    def has_seen_the_latest():
        return searching.done() or (answers and answers[-1][2] == max(signs))

    publish(0)
    table = client.table(name)
    with ThreadPoolExecutor(1) as pool:
        searching = pool.submit(search)
        try:
            for number in range(1, 8):
                publish(number)
                wait_until(has_seen_the_latest, "a search has seen it")
        finally:
            has_ended.set()
    client.drop_table(name)
    searching.result()
    for _, scores, version in answers:
        assert scores.tolist() == [signs[version]] * 60


@pytest.mark.routes("direct")
def test_many_calls_at_once_from_an_event_loop(server, items):
    async def search():
        async with AsyncClient(server.address) as client:
            table = await client.table(items.name)
            return await asyncio.gather(*(table.top_k(query, 5) for query in QUERIES))

    found = [pairs_of(*each) for each in asyncio.run(search())]
    assert found == [best(KEYS, ROWS, query, 5) for query in QUERIES]


@pytest.mark.routes("direct", "gateway")
def test_a_reply_of_many_megabytes_and_one_of_nothing(items):
    keys, scores = items.top_k(QUERIES.repeat(125, axis=0), k=1000)
    assert pairs_of(keys[-1], scores[-1]) == best(KEYS, ROWS, QUERIES[-1], 1000)
    assert items.top_k(QUERIES, among=[])[0].shape == (8, 0)
