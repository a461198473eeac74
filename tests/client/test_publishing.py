import itertools
import threading
from contextlib import closing

import grpc
import numpy as np
import pytest

import embedserve
from embedserve import (
    Client,
    FailedPrecondition,
    InvalidArgument,
    Model,
    Normal,
    NotFound,
    OutcomeUnknown,
    ResourceExhausted,
)
from embedserve.engine.storage.data_directory import DataDirectory
from embedserve.v1 import rows_pb2
from embedserve.wire.addresses import PATHS

KEYS = np.arange(40)
_numbers = itertools.count()


class Towers:
    """A model of two tables. All elements of a version's rows are one number, its mark."""

    def __init__(self, client):
        self.client, self.name = client, f"towers-{next(_numbers)}"
        self.users, self.items = f"{self.name}.users", f"{self.name}.items"

    def stage(self, mark, dim=4, **options):
        staged = {name: f"{name}-{mark}" for name in (self.users, self.items)}
        for name in staged.values():
            self.client.create_table(name, dim, **options).set(KEYS, np.full((40, dim), mark))
        return staged

    def publish(self, mark, **options):
        return self.client.publish(self.name, self.stage(mark), **options)

    def read(self, client=None):
        keys = {self.users: KEYS, self.items: KEYS}
        rows, versions = (client or self.client).get_many(keys, return_version=True)
        return set(np.concatenate(list(rows.values())).ravel()), set(versions.values())

    def listed(self):
        return [model for model in self.client.list_models() if model.name == self.name]

    def names(self):
        return [t.name for t in self.client.list_tables() if t.name.startswith(f"{self.name}.")]


@pytest.fixture
def towers(client):
    towers = Towers(client)
    yield towers
    for name in towers.names():
        client.drop_table(name)


def test_staged_tables_take_the_live_names_and_handles_carry_on(client, towers):
    first = towers.publish(1)
    users = client.table(towers.users)
    second = client.publish(towers.name, towers.stage(2, initializer=Normal(std=0.1)))
    assert second > first
    assert towers.read() == ({2}, {second})
    assert users.get([3]).tolist() == [[2] * 4]
    assert towers.names() == [towers.items, towers.users]
    assert towers.listed() == [Model(towers.name, second, towers.names(), [first])]
    assert client.pool_many({towers.users: ([1, 2], [0])}, return_version=True)[1] == {
        towers.users: second
    }


def test_rollbacks_go_back_as_far_as_was_kept(client, towers):
    versions = [towers.publish(mark, keep=2) for mark in (1, 2, 3, 4)]
    users = client.table(towers.users)
    for mark in (3, 2):
        assert client.rollback(towers.name) == versions[mark - 1]
        assert towers.read() == ({mark}, {versions[mark - 1]})
        assert users.get([3])[0, 0] == mark
    with pytest.raises(FailedPrecondition, match="no earlier version"):
        client.rollback(towers.name)
    users.add([3], np.ones((1, 4)))
    assert users.get([3])[0, 0] == 3


def test_a_rollback_brings_back_rows_never_published_and_drops_what_was_added(client, towers):
    client.create_table(towers.users, 4).set([1], np.full((1, 4), 9))
    towers.publish(1)
    assert client.rollback(towers.name) == 0
    assert towers.names() == [towers.users]
    assert client.table(towers.users).get([1, 2]).tolist() == [[9] * 4, [0] * 4]
    assert towers.listed() == []


@pytest.mark.parametrize("how", ["keep=0", "prune", "drop"])
def test_earlier_versions_give_their_memory_back(how):
    with embedserve.open() as client:
        towers = Towers(client)
        towers.publish(1)
        towers.publish(2)
        assert client.status().shards[0].rows == 160
        if how == "keep=0":
            towers.publish(3, keep=0)
        elif how == "prune":
            client.prune(towers.name)
        else:
            client.drop_table(towers.users)
        assert (client.status().shards[0].rows, client.status().tables) == (80, 2 - (how == "drop"))


def test_writers_are_shut_out(client, towers):
    towers.publish(1)
    writer = client.table(towers.users).writer()
    writer.add([1], np.ones((1, 4)))
    writer.flush()
    towers.publish(2)
    with pytest.raises((FailedPrecondition, OutcomeUnknown)), writer:
        writer.add([1], np.ones((1, 4)))
    assert towers.read()[0] == {2}


def test_projections_are_built_on_the_new_rows_unless_the_staged_table_has_its_own(client, towers):
    towers.publish(1)
    users = client.table(towers.users)
    users.set_projection("sum", np.ones((4, 1)))
    users.set_projection("own", np.ones((4, 1)))
    staged = towers.stage(2)
    client.table(staged[towers.users]).set_projection("own", np.full((4, 1), 10))
    client.publish(towers.name, staged)
    assert [users.get([1], projection=name).item() for name in ("sum", "own")] == [8, 80]
    users.set_projection("late", np.full((4, 1), 2))
    client.rollback(towers.name)
    assert [users.get([1], projection=name).item() for name in ("sum", "own", "late")] == [4, 4, 8]


def test_another_shape_needs_leave(client, towers):
    first = towers.publish(1)
    users, staged = client.table(towers.users), towers.stage(2, dim=8, dtype="float16")
    with pytest.raises(FailedPrecondition, match=r"dim is 8, not 4.*same_shape=False"):
        client.publish(towers.name, staged)
    users.set_projection("sum", np.ones((4, 1)))
    with pytest.raises(FailedPrecondition, match="projection 'sum'"):
        client.publish(towers.name, staged, same_shape=False)
    assert towers.read() == ({1}, {first})
    users.drop_projection("sum")
    client.publish(towers.name, staged, same_shape=False)
    assert (users.get([1]).shape, users.dim, users.dtype) == ((1, 8), 8, "float16")
    client.rollback(towers.name)
    assert users.get([1]).shape == (1, 4)


@pytest.mark.parametrize(
    ("tables", "options", "error", "words"),
    [
        ({}, {}, InvalidArgument, "must map"),
        (["a"], {}, InvalidArgument, "must map"),
        ({"a": "a"}, {}, InvalidArgument, "named twice"),
        ({"a": "c", "b": "c"}, {}, InvalidArgument, "named twice"),
        ({"a": "absent"}, {}, NotFound, "no table 'absent'"),
        ({"a": "b"}, {"keep": -1}, InvalidArgument, "keep"),
    ],
)
def test_a_wrong_publish_is_refused(client, tables, options, error, words):
    with pytest.raises(error, match=words):
        client.publish("model", tables, **options)
    with pytest.raises(NotFound, match="no model"):
        client.rollback("model")


def test_a_rollback_leaves_alone_a_table_that_was_replaced_since(client, towers):
    towers.publish(1)
    towers.publish(2)
    client.table(towers.stage(3)[towers.users]).rename(towers.users, replace=True)
    with pytest.raises(FailedPrecondition, match="has been replaced since"):
        client.rollback(towers.name)


def test_a_rollback_does_not_undo_a_restore(tmp_path):
    with embedserve.open(tmp_path) as client:
        towers = Towers(client)
        first = towers.publish(1)
        client.snapshot("good")
        towers.publish(2)
        towers.publish(3)
        client.restore("good")
        with pytest.raises(FailedPrecondition, match="has been replaced since"):
            client.rollback(towers.name)
        assert towers.read() == ({1}, {first})


def test_a_rollback_is_of_the_whole_model_and_of_nothing_else(tmp_path):
    with embedserve.open(tmp_path) as client:
        towers = Towers(client)
        towers.publish(1)
        towers.publish(2)
        client.snapshot("second")
        items = client.table(towers.items)
        items.rename("aside")
        with pytest.raises(FailedPrecondition, match="rename it back"):
            client.rollback(towers.name)
        client.restore("second", tables=[towers.items])
        client.table(towers.items).rename("copy")
        items.rename(towers.items)
        client.rollback(towers.name)
        assert (towers.read()[0], client.table("copy").get(0)[0]) == ({1}, 2)

        towers.publish(3)
        client.snapshot("third")
        items.drop()
        client.restore("third")
        with pytest.raises(FailedPrecondition, match="has been dropped since"):
            client.rollback(towers.name)
        assert towers.read()[0] == {3}


def test_a_padding_key_is_not_lost_without_leave(client, towers):
    towers.publish(1)
    client.publish(towers.name, towers.stage(2, padding_key=0))
    staged = towers.stage(3)
    with pytest.raises(FailedPrecondition, match="padding_key is None, not 0"):
        client.publish(towers.name, staged)
    client.publish(towers.name, staged, same_shape=False)


def test_a_rename_keeps_readers_and_projections_though_the_seeds_differ(client, new_table):
    live, staged = (new_table(initializer=Normal(std=0.1)) for _ in range(2))
    live.set_projection("sum", np.ones((4, 1)))
    staged.set([1], np.ones((1, 4)))
    initial = staged.get([2])
    staged.rename(live.name, replace=True)
    assert live.get([1], projection="sum").item() == 4
    assert np.array_equal(live.get([2]), initial)


def test_versions_outlast_restarts_and_purges_reach_them(tmp_path):
    with embedserve.open(tmp_path, shards=2) as client:
        towers = Towers(client)
        first = towers.publish(1)
        client.table(towers.users).set_projection("sum", np.ones((4, 1)))
        towers.publish(2)
        towers.publish(3, keep=2)
        client.snapshot("all")
        assert client.list_snapshots()[0].tables == towers.names()
    with embedserve.open(tmp_path) as client:
        client.rollback(towers.name)
        client.purge(towers.users, [5])
    with embedserve.open(tmp_path, shards=3) as client:
        assert client.rollback(towers.name) == first
        assert client.table(towers.users).get([4, 5], projection="sum").tolist() == [[4], [0]]
        client.restore("all")
        assert sum(shard.rows for shard in client.status().shards) == 79
        assert client.table(towers.items).get([4])[0, 0] == 3


@pytest.mark.parametrize("way", ["publish", "rollback", "rename", "wider", "restore", "many"])
def test_a_purge_reaches_the_checkpoints_of_all_that_has_had_the_name(tmp_path, monkeypatch, way):
    def marked(day):
        return np.full((1, 4 + day * (way == "wider")), 1234.5677 + day, np.float32)

    def days_on_disk():
        files = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
        return [day for day in range(4) if any(marked(day).tobytes() in each for each in files)]

    monkeypatch.setattr("embedserve.core.lineage._RECENT", 2 if way == "many" else 64)
    with embedserve.open(tmp_path) as client:
        for day in range(4):
            staged = client.create_table(f"day{day}", marked(day).size)
            staged.set([7], marked(day))
            client.snapshot(staged.name, tables=[staged.name])
            if day == 3:
                break  # it is never published, and so is another table
            if way in ("rename", "wider"):
                staged.rename("users", replace=True)
            else:
                client.publish("model", {"users": staged.name})
            if day == 0:
                client.snapshot("live")
        if way == "rollback":
            client.rollback("model")
        if way == "restore":
            client.restore("live")
        for _ in range(12 if way == "many" else 0):
            client.publish("model", {"users": client.create_table("later", 4).name})
        client.drop_snapshot("live")
    with embedserve.open(tmp_path) as client:
        assert days_on_disk() == [0, 1, 2, 3]
        client.purge("users", [7])
        assert days_on_disk() == [3]


def test_a_purge_follows_rows_to_their_source_but_not_into_its_other_heirs(tmp_path):
    def has_row(snapshot, name):
        client.restore(snapshot, tables=[name])
        return bool(client.table(name).contains([7])[0])

    with embedserve.open(tmp_path) as client:
        client.create_table("train", 1).set([7], [[1]])
        client.snapshot("checkpoint")
        client.publish("canary", {"canary": "train"})
        client.snapshot("backup")
        client.restore("checkpoint")
        client.publish("prod", {"prod": "train"})
        client.purge("prod", [7])
        assert client.table("canary").contains([7])[0]
        assert (has_row("checkpoint", "train"), has_row("backup", "canary")) == (False, True)


def test_a_purge_through_a_staged_tables_handle_reaches_its_kept_rows(client, towers):
    staged = towers.stage(1)
    handle = client.table(staged[towers.users])
    client.publish(towers.name, staged)
    towers.publish(2)
    client.purge(handle, [7])
    client.rollback(towers.name)
    assert client.table(towers.users).contains([6, 7]).tolist() == [True, False]


def test_an_unfinished_purge_follows_its_rows_through_a_publish(tmp_path, monkeypatch):
    def fail(*_):
        raise ResourceExhausted("the disk is full", limit="disk")

    with embedserve.open(tmp_path) as client:
        client.create_table("staged", 1).set([6, 7], [[1], [1]])
        monkeypatch.setattr("embedserve.engine.shard.ShardEngine.purge", fail)
        with pytest.raises(ResourceExhausted):
            client.purge("staged", [7])
        client.publish("model", {"users": "staged"})
    monkeypatch.undo()
    with embedserve.open(tmp_path) as client:
        assert client.table("users").contains([6, 7]).tolist() == [True, False]


def test_a_table_forgets_the_ids_that_no_snapshot_has(tmp_path, monkeypatch):
    monkeypatch.setattr("embedserve.core.lineage._RECENT", 2)
    with embedserve.open(tmp_path) as client:
        for _ in range(12):
            client.publish("model", {"users": client.create_table("staged", 1).name})
        client.snapshot("all")
    with closing(DataDirectory.open(tmp_path, None, 1)) as directory:
        (saved,) = directory.saved_catalogs()
    assert 2 <= len(saved.by_name["users"].former_ids) <= 4


def test_learning_of_one_published_table_brings_the_others(server, client, towers):
    towers.publish(1)
    with Client(server.address) as reader:
        items = reader.table(towers.items)
        version = towers.publish(2)
        reader.table(towers.users)
        assert items.definition.published_version == version


def test_no_reply_mixes_versions(server, client, towers):
    marks = {towers.publish(1): 1}
    replies, done = [], threading.Event()
    reads = [{"table": {"name": name}, "keys": KEYS} for name in (towers.users, towers.items)]

    def read_by_name(lookup):
        results = lookup(rows_pb2.LookupRequest(reads=reads)).results
        return {x for r in results for x in r.rows}, {r.published_version for r in results}

    def keep_reading(read, *given):
        try:
            while not done.is_set():
                replies.append(read(*given))
        except Exception as error:
            replies.append(error)

    with (
        Client(server.address, direct=client.is_direct) as reader,
        grpc.insecure_channel(server.address) as channel,
    ):
        codecs = rows_pb2.LookupRequest.SerializeToString, rows_pb2.LookupResponse.FromString
        ways = (towers.read, reader), (read_by_name, channel.unary_unary(PATHS["Lookup"], *codecs))
        threads = [threading.Thread(target=keep_reading, args=way) for way in ways]
        for thread in threads:
            thread.start()
        try:
            marks |= {towers.publish(mark): mark for mark in range(2, 6)}
        finally:
            done.set()
            for thread in threads:
                thread.join()
    whole = [({mark}, {version}) for version, mark in marks.items()]
    assert replies
    assert [reply for reply in replies if reply not in whole] == []
