"""A table's padding key, against torch's `padding_idx`."""

import numpy as np
import pytest
import torch
from torch.nn.functional import embedding_bag

import embedserve
from embedserve import SGD, Adam, MissingKey, Normal
from embedserve.core.definition import define_table
from embedserve.core.limits import PART_BYTES
from embedserve.core.updates import Operation, checked_update
from embedserve.formats import export_table, import_table
from embedserve.routing.pushes import split_into_parts
from embedserve.v1 import rows_pb2
from tests.support.checks import assert_same_bits, refused
from tests.support.raw import RawClient

every_route = pytest.mark.routes("embedded", "direct", "gateway")
KEYS, OFFSETS = np.array([0, 0, 0, 5, 0, 0, 1, 2, 0, 3, 4, 5, 1, 0]), [0, 4, 4, 6, 12]


@every_route
def test_it_reads_as_zeros_and_has_no_row(new_table):
    table = new_table(2, initializer=Normal(seed=1), padding_key=2**64 - 1)
    unpadded = new_table(2, initializer=Normal(seed=1))
    assert table.definition.padding_key == -1
    table.set_projection("p", [[1], [1]])
    table.set([-1, 1], [[7, 7], [1, 2]])
    keys = np.array([-1, 1, 2])
    for _ in range(4):  # a shape that repeats takes other paths
        assert table.get(keys).tolist() == [[0, 0], [1, 2], unpadded.get(2).tolist()]
    assert table.get([-1, 1], projection="p").tolist() == [[0], [3]]
    assert table.get([-1, 1], missing="error").tolist() == [[0, 0], [1, 2]]
    with pytest.raises(MissingKey, match=r"keys\[2\] is 2"):
        table.get(keys, missing="error")
    assert table.contains(keys).tolist() == [False, True, False]


@pytest.mark.parametrize("settings", [{}, {"min_count": 1}, {"deterministic": True}], ids=str)
def test_every_operation_leaves_it_out(new_table, settings):
    settings = settings | {"initializer": Normal(seed=1), "optimizer": Adam()}
    padded, plain = new_table(2, padding_key=0, **settings), new_table(2, **settings)
    rows = np.random.default_rng(0).random((len(KEYS), 5))
    for table, kept in ((padded, slice(None)), (plain, KEYS != 0)):
        keys, values = KEYS[kept], rows[kept, :2]
        table.set(keys, values)
        table.add(keys, values)
        for reduction in ("max", "min", "mul", "mean"):
            table.reduce(keys, values, reduction)
        table.set_elements(keys, keys % 2, values[:, 0])
        table.add_elements(keys, keys % 2, values[:, 0])
        table.transform_in_place(keys, [[1, 2], [3, 4]])
        table.set_state(keys, rows[kept])
        table.apply_gradients(keys, values)
    padded.add([0], [[1, 1]])
    assert padded.count() == 5
    assert padded.digest(state=True) == plain.digest(state=True)


@every_route
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_bags_train_and_pool_as_torchs(client, new_table, mode, deterministic):
    settings = {"initializer": Normal(seed=1), "optimizer": SGD(1), "deterministic": deterministic}
    table = new_table(3, padding_key=0, **settings)
    weight = torch.tensor(table.get(range(6)), requires_grad=True)
    gradients = np.random.default_rng(0).normal(size=(5, 3)).astype(np.float32)
    for _ in range(3):
        bags = torch.tensor(KEYS), weight, torch.tensor(OFFSETS)
        pooled = embedding_bag(*bags, mode=mode, padding_idx=0)
        np.testing.assert_allclose(table.pool(KEYS, OFFSETS, mode), pooled.detach(), 1e-5, 1e-6)
        pooled.backward(torch.tensor(gradients))
        weight = (weight - weight.grad).detach().requires_grad_()
        table.apply_gradients(KEYS, gradients, OFFSETS, mode=mode)
    pooled = client.pool_many({table.name: ([[0, 0, 0, 5]], None)}, mode)[table.name]
    assert_same_bits(pooled, table.get([5]))


@every_route
def test_padding_changes_no_bit_of_a_deterministic_mean_of_any_size(new_table):
    settings = {"initializer": Normal(seed=1), "deterministic": True}
    keys = np.random.default_rng(0).integers(0, 3, 100_000) * np.arange(100_000)
    offsets = np.array([0, 7, 50])  # the last bag takes several messages and rounds
    with embedserve.open() as one_shard:
        plain = one_shard.create_table("plain", 16, **settings)
        expected = plain.pool(keys[keys != 0], np.flatnonzero(keys).searchsorted(offsets), "mean")
    assert_same_bits(new_table(16, padding_key=0, **settings).pool(keys, offsets, "mean"), expected)


@pytest.mark.routes("gateway")
def test_a_stock_client_gets_the_same(server, new_table):
    table = new_table(1, initializer=Normal(), padding_key=0)
    batch = {"table": {"name": table.name}, "keys": [0, 0, 1, 5]}
    update = batch | {"operation": "OPERATION_SET", "values": [9, 9, 2, 4]}
    reads = [batch, batch | {"bags": {"offsets": [0, 1, 4]}, "mean": True}]
    with RawClient(server.address) as raw:
        raw.rows.Push(rows_pb2.PushRequest(updates=[update]))
        results = raw.rows.Lookup(rows_pb2.LookupRequest(reads=reads)).results
    assert [list(result.rows) for result in results] == [[0, 0, 2, 4], [0, 3]]


def test_a_large_batchs_padding_is_not_sent():
    keys = np.minimum(np.arange(PART_BYTES), 3)
    table = define_table("t", 1, padding_key=3)
    update = checked_update(table, Operation.ADD, keys, np.ones((len(keys), 1)))
    ((sent,),) = split_into_parts([update], 2)
    assert sent.keys.tolist() == [0, 1, 2]


def test_it_goes_with_files_snapshots_and_restarts(tmp_path):
    np.save(tmp_path / "rows.npy", np.ones((3, 2), np.float32))
    with embedserve.open(tmp_path / "data") as client:
        table = client.create_table("t", 2, initializer=Normal(), padding_key=0)
        imported = import_table(client, "t", tmp_path / "rows.npy", "replace")
        assert imported.table_rows == 2
        assert "key 0 is left out" in imported.files[0].notes[-1]
        export_table(table, tmp_path / "t.safetensors")
        import_table(client, "copy", tmp_path / "t.safetensors")
        client.snapshot("s")
        table.drop()
        client.restore("s")
        client.table("t").add([0], [[1, 1]])
    with embedserve.open(tmp_path / "data", shards=2) as client:
        for name in ("t", "copy"):
            assert client.table(name).get([0, 1]).tolist() == [[0, 0], [1, 1]]


def test_bad_padding_keys(client, new_table):
    for settings in [{"padding_key": 0.5}, {"padding_key": 2**64}]:
        with refused("INVALID_ARGUMENT", "padding_key must be an integer"):
            new_table(**settings)
    with refused("INVALID_ARGUMENT", "from 0 to 9; got -1"):
        new_table(key_limit=10, padding_key=-1)
    with refused("ALREADY_EXISTS", "padding_key is 0, not None"):
        client.create_table(new_table(padding_key=0).name, 4, exist_ok=True)
