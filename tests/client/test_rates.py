"""A learning rate that travels in the push."""

import shutil

import numpy as np
import pytest

import embedserve
from embedserve import SGD, Adagrad, Adam, RowwiseAdagrad
from embedserve.core.definition import define_table
from embedserve.core.gradients import checked_gradients, with_gradients_merged
from embedserve.core.limits import PART_BYTES
from embedserve.v1 import rows_pb2
from tests.support.checks import refused
from tests.support.raw import RawClient, failure

KEYS = np.arange(12)
ONES = np.ones((12, 1), np.float32)


@pytest.mark.parametrize("kind", [SGD, Adagrad, RowwiseAdagrad, Adam])
def test_a_rate_in_the_push_steps_as_the_tables_own_would(new_table, kind):
    rng = np.random.default_rng(0)
    pushed, altered = (new_table(3, optimizer=kind(7, weight_decay=0.1)) for _ in range(2))
    before = pushed.definition
    for lr in (0.5, 0, 0.25):
        keys, gradients = rng.integers(0, 6, 9), rng.normal(size=(9, 3))
        pushed.apply_gradients(keys, gradients, lr=lr)
        altered.alter(lr=lr)
        altered.apply_gradients(keys, gradients)
    assert pushed.digest(state=True) == altered.digest(state=True)
    assert pushed.describe() == before


def test_every_way_to_push_gradients_carries_the_rate(server, client, new_table):
    one, other = (new_table(1, optimizer=SGD(1000), deterministic=True) for _ in range(2))
    one.apply_gradients(KEYS, ONES, lr=1)
    one.apply_gradients(KEYS, ONES, lr=0)
    one.apply_gradients(KEYS, [[1]], [0], lr=2)
    with one.writer() as writer:
        writer.apply_gradients(KEYS, ONES, lr=4)
    writers = [one.writer(group="job", rank=rank, world_size=2) for rank in range(2)]
    writers[0].apply_gradients(KEYS[:1], [[1]], [0], lr=8)  # so two shards get only its rate
    writers[1].apply_gradients(KEYS[1:], ONES[1:], lr=8)
    for writer in writers:
        writer.close()
    batches = dict.fromkeys([one.name, other.name], (KEYS, ONES))
    client.push_many(batches, "gradients", lr=16)
    client.push_many(batches, "gradients", lr={one.name: 32})
    assert {*one.get(KEYS).ravel()} == {-63}
    assert {*other.get(KEYS).ravel()} == {-1016}


def test_each_part_of_a_large_batch_has_the_rate(new_table):
    table, keys = new_table(64, optimizer=SGD(1000)), np.arange(PART_BYTES // 32)
    table.apply_gradients(keys, np.ones((len(keys), 64), np.float32), lr=2)
    assert (table.get(keys) == -2).all()


def test_the_rate_is_replayed_from_the_log(tmp_path):
    with embedserve.open(tmp_path / "live", fsync="always") as client:
        table = client.create_table("t", 1, optimizer=SGD(1000))
        table.apply_gradients([1], [[1]], lr=0)
        table.apply_gradients([1], [[1]], lr=1)
        table.apply_gradients([1], [[1]], [0], lr=2)
        shutil.copytree(tmp_path / "live", tmp_path / "killed")
    with embedserve.open(tmp_path / "killed") as client:
        assert client.table("t").get(1) == -3


def test_a_step_merges_only_the_gradients_of_one_rate():
    table = define_table("t", 1, optimizer=SGD(1))
    step = [checked_gradients(table, [key], [[1]], lr=lr) for key, lr in enumerate([2, None, 0, 2])]
    merged = [(update.lr, update.keys.tolist()) for update in with_gradients_merged(step)]
    assert merged == [(None, [1]), (0, [2]), (2, [0, 3])]


def test_bad_rates(client, new_table):
    table = new_table(1, optimizer=SGD(1))
    batches = {table.name: (KEYS, ONES)}
    for call, message in [
        (lambda: table.apply_gradients(KEYS, ONES, lr=-0.1), "lr must be at least 0"),
        (lambda: table.apply_gradients(KEYS, ONES, lr=np.nan), "lr must be a number"),
        (lambda: client.push_many(batches, "gradients", lr=[0.1]), "lr must be a number"),
        (lambda: client.push_many(batches, "gradients", lr={"typo": 1}), "'typo', which has no"),
        (lambda: client.push_many(batches, "add", lr=0.1), "add takes no lr"),
    ]:
        with refused("INVALID_ARGUMENT", message):
            call()
    assert table.count() == 0


@pytest.mark.routes("gateway")
def test_a_stock_clients_rate_is_checked(server, new_table):
    table = new_table(1, optimizer=SGD(1000))

    def push(operation, lr):
        update = {"table": {"name": table.name}, "keys": [1], "values": [1], "lr": lr}
        raw.rows.Push(rows_pb2.PushRequest(updates=[update | {"operation": operation}]))

    with RawClient(server.address) as raw:
        push("OPERATION_GRADIENTS", 0.5)
        assert "at least 0" in failure(push, "OPERATION_GRADIENTS", -1)[1]
        assert "takes no lr" in failure(push, "OPERATION_ADD", 1)[1]
    assert table.get(1) == -0.5
