import asyncio
import shutil
import threading

import grpc
import numpy as np
import pytest

import embedserve
from embedserve import AsyncClient, InvalidArgument, NotFound
from embedserve.core.limits import LEAST_KEPT_DELETIONS
from embedserve.v1.changes_pb2 import ChangesRequest
from embedserve.v1.changes_pb2_grpc import ChangeServiceStub
from tests.support.consumer import Consumer, rows_of
from tests.support.raw import failure

ALL_ROUTES = pytest.mark.routes("embedded", "gateway")


def ones(keys, dim=4):
    return keys, np.ones((len(keys), dim))


@ALL_ROUTES
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_row_comes_once_as_it_is_now(new_table, dtype):
    table, consumer = new_table(dtype=dtype), Consumer()
    assert consumer.catch_up(table) == (True, [], [])
    table.add(*ones(range(10)))
    assert consumer.catch_up(table) == (False, list(range(10)), [])
    for _ in range(5):
        table.add(*ones([3, 3, 20]))
    table.delete([4, 5, 99])
    table.set(*ones([5]))
    assert consumer.catch_up(table) == (False, [3, 5, 20], [4])
    assert list(table.changes(consumer.cursor)) == []


@ALL_ROUTES
def test_a_large_table_comes_in_pages_and_a_consumer_may_stop_at_any(new_table):
    table, consumer = new_table(dim=1024), Consumer()
    table.set(*ones(range(2_500), 1024))
    for turn in range(3):
        change = next(table.changes(consumer.cursor))
        assert change.reset == (turn == 0) and change.rows.nbytes < 2**22
        consumer.apply(change)
        table.delete(range(turn, 2_500, 10))
        table.add(*ones(range(turn + 5, 2_500, 10), 1024))
    assert consumer.catch_up(table)[0] is False


def test_a_consumer_far_behind_gets_only_what_has_changed(new_table):
    table, consumer = new_table(), Consumer()
    table.set(*ones(range(1_000)))
    consumer.catch_up(table)
    table.delete([1])
    table.add(*ones([2]))
    table.add(*ones(np.arange(200_000) % 100 + 500))  # more than the journal holds
    assert consumer.catch_up(table) == (False, [2, *range(500, 600)], [1])


def test_a_consumer_that_has_gone_leaves_eight_bytes_per_row():
    def size_bytes(is_consumed):
        with embedserve.open(shards=1) as client:
            table = client.create_table("items", 1)
            if is_consumed:
                list(table.changes())
            table.set(*ones(np.arange(50_000), 1))
            return client.status().shards[0].size_bytes

    assert size_bytes(True) - size_bytes(False) == pytest.approx(8 * 50_000, abs=16)


def test_a_cursor_older_than_the_record_of_deletions_gives_a_reset(new_table):
    table, consumer, keys = new_table(1), Consumer(), np.arange(8 * LEAST_KEPT_DELETIONS)
    table.set(*ones([-1, -2], 1))
    consumer.catch_up(table)
    table.delete([-1])
    table.set(*ones(keys, 1))
    table.delete(keys)
    reset, written, _ = consumer.catch_up(table)
    assert reset and set(written) == {-2}  # twice, if the table is compacted between two pages


def test_evicted_and_purged_rows_are_deleted(client, new_table):
    table, consumer = new_table(max_rows=30), Consumer()
    table.set(*ones(range(12)))
    consumer.catch_up(table)
    client.purge(table, [0])
    assert consumer.catch_up(table) == (False, [], [0])
    for start in range(100, 300, 10):
        table.set(*ones(range(start, start + 10)))
    reset, _, deleted = consumer.catch_up(table)
    assert not reset and set(range(1, 12)) <= set(deleted)


def test_a_projection_is_followed_until_its_matrix_is_replaced(new_table):
    table, consumer = new_table(), Consumer()
    table.set(*ones([1, 2]))
    table.set_projection("sum", np.ones((4, 1)))
    consumer.catch_up(table, projection="sum")
    table.add(*ones([2]))
    assert consumer.catch_up(table, projection="sum") == (False, [2], [])
    table.set_projection("sum", np.full((4, 1), 2))
    assert consumer.catch_up(table, projection="sum") == (True, [1, 2], [])
    assert consumer.catch_up(table)[0] is True
    with pytest.raises(NotFound, match="no projection"):
        next(table.changes(projection="absent"))


def test_a_restore_a_publish_and_a_rollback_give_resets(tmp_path):
    with embedserve.open(tmp_path, shards=2) as client:
        table, consumer = client.create_table("live", 4), Consumer()
        table.set(*ones([1]))
        consumer.catch_up(table)
        client.snapshot("one")
        client.restore("one")
        assert consumer.catch_up(table) == (True, [1], [])
        client.create_table("staged", 4).set(*ones([2]))
        client.publish("model", {"live": "staged"})
        assert consumer.catch_up(table) == (True, [2], [])
        client.rollback("model")
        assert consumer.catch_up(table) == (True, [1], [])


def test_a_cursor_outlasts_restarts_but_not_a_loss_or_a_repartition(tmp_path):
    data, backup, consumer = tmp_path / "data", tmp_path / "backup", Consumer()
    with embedserve.open(data, shards=2) as client:
        table = client.create_table("items", 4)
        table.set(*ones(range(50)))
        consumer.catch_up(table)
        table.add(*ones([1]))
        client.purge(table, range(10, 20))  # which takes a checkpoint of each shard
        table.add(*ones([2]))
    with embedserve.open(data) as client:
        client.table("items").add(*ones([3]))
        assert consumer.catch_up(client.table("items")) == (False, [1, 2, 3], list(range(10, 20)))
    shutil.copytree(data, backup)
    with embedserve.open(data) as client:
        client.table("items").add(*ones([4]))
        consumer.catch_up(client.table("items"))
    with embedserve.open(backup) as client:
        client.table("items").add(*ones(range(20, 50)))  # so that its numbers are used again
        assert consumer.catch_up(client.table("items"))[0] is True
    with embedserve.open(backup, shards=3) as client:
        assert consumer.catch_up(client.table("items"))[0] is True


def test_a_cursor_holds_for_no_other_rows_after_a_restart(tmp_path):
    consumer = Consumer()
    with embedserve.open(tmp_path, shards=1) as client:
        for name, keys in (("live", [1]), ("staged", [2, 3, 4])):
            table = client.create_table(name, 4)
            list(table.changes())
            table.set(*ones(keys))
    with embedserve.open(tmp_path) as client:
        table = client.table("live")
        consumer.catch_up(table)
        assert next(client.table("staged").changes(consumer.cursor)).reset
        table.set_projection("first", np.eye(4, 1))
        table.set_projection("sum", np.ones((4, 1)))
        client.publish("model", {"live": "staged"})  # which gives both projections one version
        assert consumer.catch_up(table) == (True, [2, 3, 4], [])
        for projection in ("first", "sum"):
            assert consumer.catch_up(table, projection=projection) == (True, [2, 3, 4], [])


def test_deletions_take_no_more_pages_because_rows_are_wide(new_table):
    table, consumer = new_table(dim=4_096), Consumer()
    table.set(*ones(range(600), 4_096))
    consumer.catch_up(table)
    table.delete(range(600))
    (change,) = table.changes(consumer.cursor)
    assert len(change.deleted) == 600


@pytest.mark.routes("direct")
def test_a_request_may_name_a_table_only_once(server, new_table):
    request = ChangesRequest(tables=[{"table": {"name": new_table().name}}] * 2)
    with grpc.insecure_channel(server.address) as channel:
        code, words = failure(ChangeServiceStub(channel).Changes, request)[:2]
    assert code == "INVALID_ARGUMENT" and "twice" in words


@pytest.mark.parametrize("damage", [lambda c: c[:-3], lambda c: c[:9] + "AB"[c[9] == "A"] + c[10:]])
def test_a_damaged_cursor_is_refused_and_a_line_end_is_harmless(new_table, damage):
    table = new_table()
    (change,) = table.changes()
    assert list(table.changes(change.cursor + "\r\n")) == []
    for cursor in (damage(change.cursor), "nonsense", 7):
        with pytest.raises(InvalidArgument, match="cursor"):
            list(table.changes(cursor))


def test_it_ends_while_writes_go_on_and_then_has_what_came_before(new_table):
    table, consumer, done = new_table(512), Consumer(), threading.Event()
    keys = np.arange(4_000)
    table.set(keys, np.ones((4_000, 512)))

    def keep_adding():
        while not done.is_set():
            table.add(keys, np.ones((4_000, 512)))

    writer = threading.Thread(target=keep_adding)
    writer.start()
    try:
        for _ in range(3):
            before = table.get(keys)[:, 0].min()
            for change in table.changes(consumer.cursor):
                consumer.apply(change)
            assert len(consumer.rows) == 4_000
            assert (
                min(np.frombuffer(row, np.float32)[0] for row in consumer.rows.values()) >= before
            )
    finally:
        done.set()
        writer.join()
    consumer.catch_up(table)


@pytest.mark.routes("direct")
def test_follow_waits_for_more(server, new_table):
    table, consumer = new_table(), Consumer()

    async def follow():
        async with AsyncClient(server.address) as client:
            followed = await client.table(table.name)
            changes = followed.changes(follow=True)
            consumer.apply(await anext(changes))
            waiting = asyncio.ensure_future(anext(changes))
            await asyncio.sleep(0.1)
            assert not waiting.done()
            await followed.set(*ones([8]))
            consumer.apply(await waiting)
            await changes.aclose()

    asyncio.run(follow())
    assert consumer.rows == rows_of(table) != {}
