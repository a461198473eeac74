import sys

import nearest
import numpy as np
import pytest


def test_the_index_follows_writes_deletes_and_a_publish(client, new_table):
    random, table = np.random.default_rng(0), new_table(8)
    neighbours, query = nearest.Neighbours(table), random.normal(size=8)

    def publish():
        staged = new_table(8)
        staged.set(range(1_000, 1_005), random.normal(size=(5, 8)))
        client.publish("nearest", {table.name: staged.name})

    for change in (
        lambda: table.set(range(300), random.normal(size=(300, 8))),
        lambda: table.add(range(200, 400), random.normal(size=(200, 8))),
        lambda: table.delete(neighbours.search(query)),
        publish,
    ):
        change()
        neighbours.catch_up()
        keys, rows = map(np.concatenate, zip(*table.scan(), strict=True))
        assert neighbours.index.ntotal == len(keys)
        assert neighbours.search(query) == keys[np.argsort(-rows @ query)][:10].tolist()

    wider = new_table(9)
    wider.set([7], np.ones((1, 9)))
    client.publish("nearest", {table.name: wider.name}, same_shape=False)
    neighbours.catch_up()
    assert neighbours.search(np.ones(9)) == [7]


@pytest.mark.routes("direct")
def test_the_script_prints_the_neighbours(server, new_table, monkeypatch, capsys):
    table = new_table(2)
    table.set([1, 2, 3], [[1, 0], [2, 0], [-1, 0]])
    monkeypatch.setattr(sys, "argv", ["nearest.py", table.name, "1", "--address", server.address])
    nearest.main()
    assert capsys.readouterr().out == "[2, 1, 3]\n"
