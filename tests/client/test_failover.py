"""A client of several addresses. tests/deploy/test_recipes.py has it read from real followers."""

import asyncio
import gc
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest

from embedserve import (
    AsyncClient,
    Client,
    FailedPrecondition,
    InvalidArgument,
    MissingKey,
    NotFound,
    Unavailable,
)
from embedserve.client.failover import reader, replica
from loadtests.durability.victim import wait_until
from tests.support.front import Front

pytestmark = pytest.mark.routes("direct")

KEYS = np.arange(8)
ROWS = np.arange(16, dtype=np.float32).reshape(8, 2)
FAULTS = {
    "dead": (Front.kill, Front.start),
    "frozen": (lambda front: front.thawed.clear(), lambda front: front.thawed.set()),
    "shard down": tuple(
        lambda front, down=down: setattr(front, "has_shard_down", down) for down in (True, False)
    ),
    "too stale": tuple(lambda front, lag=lag: setattr(front, "lag_s", lag) for lag in (99, 0)),
}


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    monkeypatch.setattr(replica, "_FIRST_AVOIDED_S", 0.1)
    monkeypatch.setattr(reader, "_PROBE_PERIOD_S", 0.05)
    # But a long one for probes, so that a busy machine does not pass for a frozen server.
    monkeypatch.setattr(reader, "_LONGEST_STEP_S", 4)


@pytest.fixture
def fronts(server):
    """Two followers and their primary."""
    with ExitStack() as stack:
        yield [stack.enter_context(Front(server.address, lag_s)) for lag_s in (0, 0, None)]


@pytest.fixture
def name(new_table):
    table = new_table(2)
    table.set(KEYS, ROWS)
    return table.name


@pytest.fixture
def ranker(fronts):
    with Client([front.address for front in fronts], direct=False, max_staleness_s=10) as ranker:
        yield ranker


def reader_of(table, fronts):
    """The index of the one that answers a read, which must be right."""
    table.get(KEYS)
    before = [front.calls["Lookup"] for front in fronts]
    assert np.array_equal(table.get(KEYS), ROWS)
    return max(i for i, front in enumerate(fronts) if front.calls["Lookup"] > before[i])


def test_reads_go_to_the_first_address_and_changes_to_the_primary(ranker, fronts, name):
    first, second, primary = fronts
    table = ranker.table(name)
    assert np.array_equal(ranker.get_many({name: KEYS})[name], ROWS)
    assert table.pool([[0, 1]]).tolist() == [[2, 4]]
    assert table.contains([1, 99]).tolist() == [True, False]
    assert sum(len(keys) for keys, _ in table.scan()) == table.count() == len(KEYS)
    digest = table.digest()
    with pytest.raises(MissingKey):
        table.get([99], missing="error")
    assert not second.calls and not primary.calls

    table.add([0], [[1, 1]])
    with table.writer() as writer:
        writer.add([0], [[1, 1]])
    table.alter(deterministic=True)
    assert table.get([0]).tolist() == [[2, 3]]
    assert primary.calls["PushStream"] and not primary.calls["Lookup"]
    assert table.digest() != digest  # of the primary, which has this client's changes for certain
    assert (first.calls["Digest"], primary.calls["Digest"]) == (1, 1)


@pytest.mark.parametrize("fault", FAULTS)
def test_reads_move_on_and_come_back(ranker, fronts, name, fault):
    begin, end = FAULTS[fault]
    table = ranker.table(name)
    assert reader_of(table, fronts) == 0
    for index in (0, 1):
        begin(fronts[index])
        assert reader_of(table, fronts) == index + 1
    assert table.count() == len(KEYS)
    end(fronts[0])
    wait_until(lambda: reader_of(table, fronts) == 0, "reads are back at the first address")


@pytest.mark.parametrize("fault", ["dead", "frozen", "too stale"])
def test_first_calls_pass_over_servers_that_cannot_answer(ranker, fronts, name, fault):
    FAULTS[fault][0](fronts[0])
    fronts[2].kill()
    table = ranker.table(name)
    assert table.count() == sum(len(keys) for keys, _ in table.scan()) == len(KEYS)
    assert table.top_k([1, 0], 2)[0].tolist() == [7, 6]
    assert sum(len(change.keys) for change in table.changes()) == len(KEYS)
    methods = {"Count", "Scan", "TopK", "Changes"}
    assert methods <= fronts[1].calls.keys() and methods.isdisjoint(fronts[0].calls)


def test_a_scan_stays_with_the_server_that_began_it(ranker, fronts, name):
    table = ranker.table(name)
    pages = table.scan()  # one for each shard
    keys = list(next(pages)[0])
    fronts[0].has_shard_down = True
    assert reader_of(table, fronts) == 1
    assert sorted(keys + [key for page, _ in pages for key in page]) == list(KEYS)
    assert fronts[0].calls["Scan"] > 1 and not fronts[1].calls["Scan"]


def test_an_async_client_moves_all_its_callers(fronts, name, monkeypatch):
    monkeypatch.setattr(reader, "_PROBE_PERIOD_S", 60)  # or slow reads add probes as time passes
    monkeypatch.setattr(reader, "_CLOSE_S", 60)
    probe = replica.Replica.probe

    async def slow_to_fail(self, timeout_s):
        if (problem := await probe(self, timeout_s)) and self.session.closed:
            await asyncio.sleep(0.2)
        return problem

    monkeypatch.setattr(replica.Replica, "probe", slow_to_fail)

    async def main():
        async with AsyncClient([front.address for front in fronts], direct=False) as ranker:
            table = await ranker.table(name)
            await table.get(KEYS)
            fronts[0].thawed.clear()
            fronts[1].kill()
            rows = await asyncio.gather(*(table.get([key % 8]) for key in range(64)))
            await table.add([0], [[1, 1]])
        assert asyncio.all_tasks() == {asyncio.current_task()}
        return rows

    assert np.array_equal(np.concatenate(asyncio.run(main())), np.tile(ROWS, (8, 1)))
    assert fronts[2].calls["GetStatus"] < 8  # and not one for each caller


def test_a_slow_read_stays_on_a_healthy_server(ranker, fronts, name):
    table, first = ranker.table(name), fronts[0]
    first.holds_rows = True
    first.thawed.clear()
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(table.get, KEYS)
        wait_until(lambda: first.calls["GetStatus"] >= 3, "it has been probed")
        first.thawed.set()
        assert np.array_equal(reading.result(), ROWS)
    assert not fronts[1].calls["Lookup"]


def test_a_table_that_followers_lack_is_read_from_the_primary(ranker, fronts, name, new_table):
    followed = new_table(2)
    followed.set(KEYS, ROWS)
    for front in fronts[:2]:
        front.lacks.add(name)
    table = ranker.table(name)
    assert (reader_of(table, fronts), table.count()) == (2, len(KEYS))
    assert reader_of(ranker.table(followed.name), fronts) == 0
    with pytest.raises(NotFound, match="no table 'absent'"):
        ranker.get_many({"absent": KEYS})
    fronts[0].lacks.clear()
    wait_until(lambda: reader_of(table, fronts) == 0, "the follower serves it")


def test_reads_never_move_to_a_server_that_is_behind_what_they_saw(ranker, fronts, name):
    table = ranker.table(name)
    fronts[1].lag_s = 9
    fronts[0].kill()
    assert reader_of(table, fronts) == 2

    fronts[0].lag_s = 9
    fronts[0].start()
    probes = fronts[0].calls["GetStatus"]
    while fronts[0].calls["GetStatus"] < probes + 3:
        assert reader_of(table, fronts) == 2
    fronts[0].lag_s = 0.05  # always behind the last read, unless reads pause for it
    wait_until(lambda: reader_of(table, fronts) == 0, "reads are back at the first address")


def test_reads_pause_until_the_new_server_has_what_they_saw(ranker, fronts, name):
    table = ranker.table(name)
    fronts[1].lag_s = 0.2
    table.get(KEYS)  # which connects
    answered_at = time.monotonic()  # or a little later
    table.get(KEYS)
    fronts[0].has_shard_down = True
    table.get(KEYS)
    assert fronts[2].calls["Lookup"] or time.monotonic() - answered_at > 0.19


def test_without_a_primary_reads_move_to_the_follower_that_is_least_behind(server, fronts, name):
    with Front(server.address, 300) as third:
        fronts = [*fronts[:2], third]
        fronts[1].lag_s = 500
        with Client([front.address for front in fronts], direct=False) as ranker:
            table = ranker.table(name)
            fronts[0].kill()
            assert reader_of(table, fronts) == 2


def test_a_frozen_server_is_left_even_for_one_that_is_not_known_to_be_healthy(fronts, name):
    with Client([front.address for front in fronts[:2]], direct=False) as ranker:
        table = ranker.table(name)
        fronts[1].knows_lag = False  # as one that has restarted while its primary is away
        fronts[0].thawed.clear()
        assert reader_of(table, fronts) == 1


def test_a_server_that_keeps_failing_is_avoided_for_longer(ranker, monkeypatch):
    first, pauses, now = ranker._inner._session.selector.replicas[0], [], 1000.0
    monkeypatch.setattr(replica, "time", SimpleNamespace(monotonic=lambda: now))
    for _ in range(12):
        first.avoid()
        pauses.append(round(first.avoided_until - now, 1))
        now = first.avoided_until + 0.01
    assert pauses[:4] == [0.1, 0.2, 0.4, 0.8] and pauses[-1] == 30


def test_the_error_names_the_fault_of_each_address(fronts, name):
    addresses = [front.address for front in fronts]
    with Client(addresses, direct=False, max_staleness_s=1) as ranker:
        table = ranker.table(name)
        fronts[0].lag_s, fronts[1].has_shard_down = 2, True
        fronts[2].kill()
        with pytest.raises(Unavailable, match=r"too stale; a shard of .* is down; cannot reach"):
            table.get(KEYS, timeout_s=15)


def test_a_change_never_goes_to_an_address_that_was_not_given(fronts, server, name):
    with Client([front.address for front in fronts[:2]], direct=False) as ranker:
        with pytest.raises(FailedPrecondition, match=f"the primary, {server.address}"):
            ranker.table(name).add(KEYS, ROWS)
        with pytest.raises(NotFound):
            ranker.table("absent")


def test_a_handle_follows_a_publish_of_another_shape(ranker, client, name):
    table = ranker.table(name)
    client.create_table(f"{name}-staged", 3)
    client.publish(name, {name: f"{name}-staged"}, keep=0, same_shape=False)
    assert table.get([1]).shape == (1, 3) and table.dim == 3


def test_a_client_that_is_let_go_leaves_nothing(server, name, monkeypatch):
    monkeypatch.setattr(reader, "_IDLE_S", 0.05)
    threads = set(threading.enumerate())
    with Front(server.address) as gone:
        pass
    ranker = Client(f"{gone.address}, {server.address}", wait_for_server=False)
    assert np.array_equal(ranker.table(name).get(KEYS), ROWS) and ranker.is_direct
    left = weakref.ref(ranker._inner._session.selector)
    del ranker
    wait_until(lambda: gc.collect() >= 0 and not left(), "it is freed")
    wait_until(lambda: set(threading.enumerate()) <= threads, "its threads have ended")


@pytest.mark.parametrize(
    ("address", "limit_s", "words"),
    [
        ([], None, "at least one"),
        ({"a:1", "b:1"}, None, "order of preference"),
        (["a:1", "b"], None, "HOST:PORT"),
        ("a:1,", None, "HOST:PORT"),
        (["a:1,b:1"], None, "one HOST:PORT"),
        ("a:1", 0, "above 0"),
        ("a:1", float("nan"), "must be a number"),
    ],
)
def test_bad_arguments(address, limit_s, words):
    with pytest.raises(InvalidArgument, match=words):
        Client(address, max_staleness_s=limit_s)
