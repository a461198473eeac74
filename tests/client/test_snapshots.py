import numpy as np
import pytest

import embedserve
from embedserve import Adagrad, Client, OutcomeUnknown
from tests.support.checks import refused

KEYS = np.arange(30)
ONES = np.ones((30, 2), np.float32)
NAME = "../before launch"


@pytest.fixture
def saved(client, new_table):
    """Two tables of ones, with a snapshot of them."""
    tables = new_table(2), new_table(2)
    for table in tables:
        table.set(KEYS, ONES)
        table.set_projection("sum", [[1], [1]])
    client.snapshot(NAME)
    yield tables
    client.drop_snapshot(NAME)


def test_chosen_tables_roll_back_with_their_definitions(server, saved):
    chosen, other = saved
    digest = chosen.digest()
    for table in saved:
        table.add(KEYS + 10, ONES)
        table.set_projection("sum", [[5], [5]])
    with Client(server.address) as operator:
        operator.restore(NAME, tables=[chosen.name])
    assert chosen.digest() == digest
    assert (chosen.get(KEYS, projection="sum") == 2).all()
    assert other.count() == 40
    chosen.add(KEYS, ONES)
    assert (chosen.get(KEYS) == 2).all()


def test_a_restore_shuts_out_earlier_writers_only(server, saved):
    table = saved[0]
    early = table.writer()
    early.add(KEYS, ONES)
    early.flush()
    with Client(server.address) as operator:
        operator.restore(NAME)
    with pytest.raises(OutcomeUnknown, match="restored"):
        early.add(KEYS, ONES)
        early.flush()
    assert (table.get(KEYS) == 1).all()
    with table.writer() as late:
        late.add(KEYS, ONES)
    assert (table.get(KEYS) == 2).all()


def test_a_dropped_table_comes_back(client, saved):
    name, digest = saved[0].name, saved[0].digest()
    client.drop_table(name)
    client.create_table(name, 9)
    client.restore(NAME, [name])
    assert (client.table(name).dim, client.table(name).digest()) == (2, digest)


def test_names_are_checked(client, saved):
    (listed,) = [snapshot for snapshot in client.list_snapshots() if snapshot.name == NAME]
    assert {table.name for table in saved} <= set(listed.tables)
    assert ".." not in listed.path
    with refused("ALREADY_EXISTS", "before launch"):
        client.snapshot(NAME)
    with refused("NOT_FOUND", "'absent'"):
        client.restore("absent")
    with refused("NOT_FOUND", "has no table 'absent'"):
        client.restore(NAME, [saved[0].name, "absent"])
    with refused("INVALID_ARGUMENT", "a list of names"):
        client.restore(NAME, [])


def test_a_snapshot_of_some_tables_outlasts_a_purge_and_a_repartition(tmp_path):
    with embedserve.open(tmp_path, shards=2) as client:
        for name in ("other", "users", "items"):
            table = client.create_table(name, 2, optimizer=Adagrad(1))
            table.apply_gradients(KEYS, ONES)
            table.set_projection("sum", [[1], [1]])
        client.table("other").set(np.arange(50_000), np.ones((50_000, 2)))
        snapshot = client.snapshot("job", tables=["items", "users", "items"])
        assert (snapshot.tables, snapshot.size_bytes < 10_000) == (["items", "users"], True)
        for name in ("other", "users"):
            client.purge(name, [3])
        digests = {name: client.table(name).digest(state=True) for name in snapshot.tables}
        client.table("users").apply_gradients(KEYS, ONES)
        client.drop_table("items")
        client.table("other").delete(KEYS)
    with embedserve.open(tmp_path, shards=3) as client:
        with refused("NOT_FOUND", "has no table 'other'"):
            client.restore("job", ["other"])
        client.restore("job")
        assert {name: client.table(name).digest(state=True) for name in digests} == digests
        assert client.table("users").get([2, 3], projection="sum").tolist() == [[-2], [0]]
        assert client.table("other").count() == 50_000 - len(KEYS)


def test_a_snapshot_of_tables_that_are_not_there_is_not_taken(server, client, new_table):
    name = new_table().name
    with refused("NOT_FOUND", "no table 'typo'"):
        client.snapshot("some", [name, "typo"])
    for tables in (name, [], 5):
        with refused("INVALID_ARGUMENT", "a list of names"):
            client.snapshot("some", tables)
    assert client.snapshot("some", [name]).tables == [name]
    client.drop_snapshot("some")
