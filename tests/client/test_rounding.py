"""Stochastic rounding of optimizer steps, as a table's setting."""

import shutil

import numpy as np
import pytest

import embedserve
from embedserve import SGD, Adagrad, Adam, InvalidArgument, Normal, RowwiseAdagrad
from embedserve.formats import Reading, export_table, import_table
from tests.support.checks import refused

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
KEYS = np.arange(64)


def train(table, steps):
    for step in steps:
        rng = np.random.default_rng(step)
        keys, gradients = rng.integers(0, 64, 100), rng.normal(size=(100, 4))
        table.apply_gradients(keys, gradients)
        table.apply_gradients(keys, gradients[:3], [0, 10, 50], mode="mean", lr=0.002)


def trained(client, optimizer, dtype="bfloat16", seed=1, name="t"):
    settings = {"initializer": Normal(seed=seed), "rounding": "stochastic", "deterministic": True}
    table = client.create_table(name, 4, dtype, optimizer=optimizer, **settings)
    table.set(KEYS, np.ones((64, 4)))
    train(table, range(3))
    return table


def test_small_steps_add_up_and_without_a_choice_a_warning_says_that_they_do_not(new_table):
    with pytest.warns(RuntimeWarning, match="nearest bfloat16, so small steps are lost"):
        nearest = new_table(4, "bfloat16", optimizer=SGD(0.001))
    stochastic = new_table(4, "bfloat16", optimizer=SGD(0.001), rounding="stochastic")
    ones = np.ones((64, 4), np.float32)
    for table in (nearest, stochastic):
        with table.writer() as writer:
            writer.set(KEYS, ones)
            for _ in range(500):
                writer.apply_gradients(KEYS, ones)
    assert (nearest.get(KEYS) == 1).all()
    rows = stochastic.get(KEYS).astype(np.float32)
    # An element's 500 roundings to 2**-8 have a standard deviation of 0.038.
    assert abs(rows.mean() - 0.5) < 0.01
    assert abs(rows - 0.5).max() < 0.2


def test_only_a_half_precision_optimizer_without_a_choice_warns(new_table):
    new_table(optimizer=SGD(1))
    new_table(4, "float16", optimizer=SGD(1), rounding="nearest").alter(optimizer=Adam())
    with pytest.warns(RuntimeWarning, match="nearest float16"):
        new_table(4, "float16").alter(optimizer=Adam())


@pytest.mark.parametrize(
    ("optimizer", "dtype"),
    [
        (SGD(0.001), "bfloat16"),
        (Adagrad(0.001), "float16"),
        (RowwiseAdagrad(0.001), "bfloat16"),
        (Adam(), "bfloat16"),
    ],
    ids=lambda each: getattr(each, "kind", each),
)
def test_the_bytes_are_the_same_on_any_shards_and_after_replay(tmp_path, optimizer, dtype):
    with embedserve.open() as client:
        table = trained(client, optimizer, dtype)
        assert trained(client, optimizer, dtype, seed=2, name="u").digest() != table.digest()
        train(table, range(3, 6))
        expected = table.digest(state=True)
    with embedserve.open(tmp_path / "live", shards=2, fsync="always") as client:
        trained(client, optimizer, dtype)
        shutil.copytree(tmp_path / "live", tmp_path / "killed")
    with embedserve.open(tmp_path / "killed", shards=3) as client:
        train(client.table("t"), range(3, 6))
        assert client.table("t").digest(state=True) == expected


def test_the_bytes_are_the_same_through_a_server(server, client):
    with embedserve.open() as local:
        expected = trained(local, SGD(0.001)).digest(state=True)
    table = trained(client, SGD(0.001), name="rounded")
    assert table.digest(state=True) == expected
    table.drop()


def test_training_goes_on_alike_from_an_export_with_state(tmp_path):
    path = tmp_path / "t.parquet"
    with embedserve.open() as client:
        table = trained(client, SGD(0.001))
        export_table(table, path, state=True)
        import_table(client, "copy", path)
        for each in (table, client.table("copy")):
            train(each, range(3, 6))
        assert client.table("copy").digest(state=True) == table.digest(state=True)
        with pytest.raises(InvalidArgument, match="give --no-state"):
            import_table(client, "wide", path, dtype="float32")
        import_table(client, "wide", path, dtype="float32", reading=Reading(no_state=True))


def test_a_table_can_take_up_stochastic_rounding_but_loses_no_state_unasked(new_table):
    table = new_table(4, "bfloat16", optimizer=Adagrad(1), rounding="nearest")
    table.apply_gradients([1], [[2] * 4])
    with refused("INVALID_ARGUMENT", "give the optimizer too"):
        table.alter(rounding="stochastic")
    table.alter(optimizer=Adagrad(1), rounding="stochastic")
    table.apply_gradients([1], [[3] * 4])
    ((_, _, state),) = table.scan(state=True)
    assert state.tolist() == [[9, 9, 9, 9, 1]]


def test_bad_roundings(new_table):
    for dtype, settings, message in [
        ("bfloat16", {"optimizer": SGD(1), "rounding": "up"}, "must be nearest or stochastic"),
        ("bfloat16", {"rounding": "stochastic"}, "steps of an optimizer"),
        ("float32", {"optimizer": SGD(1), "rounding": "stochastic"}, "float16 or bfloat16"),
    ]:
        with refused("INVALID_ARGUMENT", message):
            new_table(4, dtype, **settings)
