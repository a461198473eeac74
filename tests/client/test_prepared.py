"""A client prepares the shapes of lookup that it repeats, and must notice when one is outdated."""

import numpy as np
import pytest

from embedserve import Client, InvalidArgument, Normal, NotFound
from embedserve.client.prepared import PreparedLookup

pytestmark = pytest.mark.routes("gateway")  # which is one endpoint, as a lone shard is

KEYS = np.arange(40)
ROWS = np.arange(120, dtype=np.float32).reshape(-1, 3)


@pytest.fixture
def table(new_table):
    table = new_table(3, key_limit=100, initializer=Normal())
    table.set(KEYS, ROWS)
    return table


@pytest.fixture
def sent(monkeypatch):
    """The prepared lookups that have been sent."""
    sent, send = [], PreparedLookup.send
    monkeypatch.setattr(PreparedLookup, "send", lambda *given: (sent.append(1), send(*given)))
    return sent


def test_each_has_its_own_keys_options_and_rows(client, table, new_table, sent):
    halves = new_table(1, "bfloat16")
    halves.set(KEYS, ROWS[:, :1])
    results = [
        client.get_many({halves.name: KEYS[n : n + 3], table.name: KEYS[n : n + 2]})
        for n in range(5)
    ]
    for n, rows in enumerate(results):
        assert np.array_equal(rows[halves.name], ROWS[n : n + 3, :1])
        assert np.array_equal(rows[table.name], ROWS[n : n + 2])
    assert len(sent) == 4 and rows[table.name].flags.writeable
    for _ in range(3):
        assert table.get(KEYS + 50).all() and not table.get(KEYS + 50, missing="zeros").any()


@pytest.mark.parametrize("keys", [KEYS[::20], KEYS[:2].astype(np.int32), KEYS[:2, None], [0, 1]])
def test_keys_in_another_form_are_not_taken_for_the_prepared_ones(table, keys):
    for _ in range(3):
        table.get(KEYS[5:7])
    assert np.array_equal(table.get(keys), ROWS[keys])


def test_a_wrong_key_is_refused_as_ever(table, sent):
    for _ in range(3):
        table.get(KEYS[:2])
    with pytest.raises(InvalidArgument, match=r"keys\[1\] is 100; expected a key in"):
        table.get(np.array([0, 100]))
    assert len(sent) == 3


def test_another_clients_changes_are_followed(server, client, table, sent):
    def get():
        return [client.get_many({table.name: KEYS[:1]})[table.name].tolist() for _ in range(3)]

    assert get() == [[[0, 1, 2]]] * 3 and sent
    with Client(server.address) as other:
        other.drop_table(table.name)
        other.create_table(table.name, 2).set([0], [[7, 8]])
        assert get() == [[[7, 8]]] * 3
        other.drop_table(table.name)
    with pytest.raises(NotFound):
        get()
