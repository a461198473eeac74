import subprocess
import sys

import numpy as np
import pytest
import torch

from embedserve import Client, Normal, Uniform
from tests.support.checks import refused


def test_a_definition_comes_back_whole(client, new_table):
    initializer = Uniform(-0.5, 0.25, seed=2**64 - 1)
    table = new_table(
        7, torch.bfloat16, key_limit=2**63, initializer=initializer, deterministic=True
    )
    described = client.table(table.name).describe()
    assert (described.dim, described.dtype, described.key_limit) == (7, "bfloat16", 2**63)
    assert (described.initializer, described.deterministic) == (initializer, True)
    assert described in client.list_tables()


def test_exist_ok_accepts_only_an_equal_definition(client, new_table):
    table = new_table(4, initializer=Normal(std=0.1))
    same = {"name": table.name, "dim": 4, "initializer": Normal(std=0.1)}
    assert client.create_table(**same, exist_ok=True).definition == table.definition
    with refused("ALREADY_EXISTS", table.name):
        client.create_table(**same)
    for change in [
        {"dim": 5},
        {"dtype": "float16"},
        {"key_limit": 9},
        {"initializer": Normal(std=0.1, seed=1)},
        {"deterministic": True},
    ]:
        with refused("ALREADY_EXISTS", f"its {next(iter(change))} is"):
            client.create_table(**same | change, exist_ok=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"dim": 0}, "dim must be an integer from 1 to 16384"),
        ({"dim": 16_385}, "dim must be"),
        ({"dim": 2.0}, "dim must be"),
        ({"dtype": "float64"}, "dtype must be one of"),
        ({"name": ""}, "printable text"),
        ({"name": "two\nlines"}, "printable text"),
        ({"key_limit": 0}, "key_limit must be"),
        ({"dtype": "int32", "initializer": Normal()}, "zeros only"),
        ({"dtype": "float16", "initializer": Normal(std=1e5)}, "too large for float16"),
        ({"deterministic": "yes"}, "True or False"),
    ],
)
def test_a_bad_definition_is_refused(server, arguments, message):
    with Client(server.address) as client, refused("INVALID_ARGUMENT", message):
        client.create_table(**{"name": "bad", "dim": 4} | arguments)


def test_another_clients_change_of_mode_is_noticed(server, new_table):
    table = new_table(1)
    table.add([1, 2, 3], [[1]] * 3)
    with Client(server.address) as other:
        other.table(table.name).alter(deterministic=True)
    table.add([1, 2, 3], [[1]] * 3)
    assert table.get([1, 2, 3]).tolist() == [[2]] * 3
    assert table.definition.deterministic


def test_a_late_push_cannot_land_in_a_recreated_table(server, new_table):
    old = new_table(1)
    old.add([1], [[1]])
    with Client(server.address) as other:
        other.drop_table(old.name)
        new = other.create_table(old.name, 1)
        with refused("NOT_FOUND", "was dropped"):
            old.add([1], [[1]])
        with refused("NOT_FOUND", "was dropped"):
            old.get([1])
        assert new.count() == 0
        assert new.definition.id != old.definition.id


def test_calls_by_name_follow_a_recreated_table(server, client, new_table):
    name = new_table(1).name
    client.push_many({name: ([1], [[1]])})
    for dim in (2, 2):
        with Client(server.address) as other:
            other.drop_table(name)
            other.create_table(name, dim)
        client.push_many({name: ([1], np.ones((1, dim)))})
        assert client.get_many({name: [1]})[name].tolist() == [[1] * dim]


def test_unknown_and_dropped_tables(client, new_table):
    table = new_table()
    table.drop()
    for call in [table.count, table.digest, table.drop, lambda: client.table(table.name)]:
        with refused("NOT_FOUND", table.name):
            call()
    client.drop_table(table.name, missing_ok=True)


@pytest.mark.routes("direct")
def test_status_counts_rows_by_shard(client, new_table):
    before = sum(shard.rows for shard in client.status().shards)
    new_table(1).add(np.arange(300), np.ones((300, 1)))
    shards = client.status().shards
    assert [(shard.id, shard.up) for shard in shards] == [(0, True), (1, True), (2, True)]
    assert len({shard.pid for shard in shards}) == 3
    assert sum(shard.rows for shard in shards) == before + 300


def test_importing_the_client_loads_nothing_heavy():
    code = "import sys, embedserve; print({'torch', 'ray', 'numba'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize("staged_dim", [1, 2])
def test_a_push_by_name_goes_to_the_table_that_has_the_name_now(
    server, client, new_table, staged_dim
):
    live, staged = new_table(1), new_table(staged_dim)
    name, keys = live.name, np.arange(50)
    client.get_many({name: keys})
    with Client(server.address) as other:
        other.table(name).rename(f"{name}-old")
        other.table(staged.name).rename(name)
        client.push_many({name: (keys, np.ones((50, staged_dim)))})
        assert (staged.get(keys) == 1).all() and not live.count()
        live.drop()
