import numpy as np
import pytest

from embedserve import Client, OutcomeUnknown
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
