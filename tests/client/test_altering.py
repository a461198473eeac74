"""Settings that change while a table serves, and the script that created it running again."""

import shutil

import numpy as np
import pytest

import embedserve
from embedserve import SGD, Adagrad, Adam, Client, Normal, RowwiseAdagrad
from tests.support.checks import refused

KEYS = np.arange(40)
GRADIENTS = np.random.default_rng(0).normal(size=(40, 3)).astype(np.float32)


def state_of(table):
    return np.concatenate([state for _, _, state in table.scan(state=True)])


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (None, Adam()),
        (SGD(1), RowwiseAdagrad(1)),
        (Adam(), Adagrad(1)),
        (Adagrad(1), SGD(1)),
        (Adam(), Adam(betas=(0.5, 0.5))),
    ],
    ids=lambda optimizer: optimizer and optimizer.kind,
)
def test_another_optimizer_steps_as_on_a_new_table_of_these_rows(new_table, before, after):
    table, fresh = new_table(3, optimizer=before), new_table(3, optimizer=after)
    (table.apply_gradients if before else table.add)(KEYS, GRADIENTS)
    fresh.set(KEYS, table.get(KEYS))
    assert table.alter(optimizer=after).optimizer == after
    for each in (table, fresh):
        for shift in (0, 20, 100_000):
            each.apply_gradients(KEYS + shift, GRADIENTS)
    assert table.digest(state=True) == fresh.digest(state=True)


def test_other_clients_and_open_writers_go_on_with_it(server, new_table):
    table = new_table(3, optimizer=SGD(1))
    with Client(server.address) as operator, table.writer() as writer:
        writer.apply_gradients(KEYS, np.full((40, 3), 10))
        writer.flush()
        operator.table(table.name).alter(optimizer=Adagrad(1))
        writer.apply_gradients(KEYS, np.full((40, 3), 10))
    assert (table.get(KEYS) == -11).all()
    assert (state_of(table) == 100).all()


def test_rates_and_an_equal_optimizer_keep_the_state(new_table):
    table = new_table(3, optimizer=Adagrad(1))
    table.apply_gradients(KEYS, np.full((40, 3), 2))
    version = table.alter(lr=0.5, weight_decay=0.1).version
    assert table.alter(optimizer=Adagrad(0.5, weight_decay=0.1)).version == version
    assert (state_of(table) == 4).all()


def test_the_change_is_replayed_and_a_restore_takes_it_back(tmp_path):
    with embedserve.open(tmp_path / "live", shards=2, fsync="always") as client:
        table = client.create_table("t", 3, optimizer=Adagrad(1))
        table.apply_gradients(KEYS, GRADIENTS)
        first = table.digest(state=True)
        client.snapshot("adagrad")
        for optimizer in (Adam(), SGD(1), Adam(), Adam(0.5)):
            table.alter(optimizer=optimizer)
            table.apply_gradients(KEYS[::2], GRADIENTS[::2])
        last = table.digest(state=True)
        shutil.copytree(tmp_path / "live", tmp_path / "killed")
    with embedserve.open(tmp_path / "killed", shards=3) as client:
        table = client.create_table("t", 3, optimizer=Adagrad(1), exist_ok=True)
        assert (table.definition.optimizer, table.digest(state=True)) == (Adam(0.5), last)
        client.restore("adagrad")
        assert (table.describe().optimizer, table.digest(state=True)) == (Adagrad(1), first)


def test_a_scan_never_gives_the_states_of_two_optimizers(new_table):
    table = new_table(3, optimizer=Adagrad(1))
    table.apply_gradients(KEYS, GRADIENTS)
    rows, with_state = table.scan(), table.scan(state=True)
    first, _ = next(rows), next(with_state)
    table.alter(optimizer=Adam())
    assert sum(len(keys) for keys, _ in [first, *rows]) == len(KEYS)
    with refused("FAILED_PRECONDITION", "its optimizer was replaced"):
        next(with_state)


def test_bad_changes_of_optimizer(new_table):
    table = new_table(optimizer=SGD(1))
    for call, message in [
        (lambda: table.alter(optimizer="adam"), "optimizer must be"),
        (lambda: table.alter(optimizer=Adam(), lr=0.1), "give lr in the new optimizer"),
        (lambda: new_table(2, "int32").alter(optimizer=Adam()), "cannot have an optimizer"),
    ]:
        with refused("INVALID_ARGUMENT", message):
            call()


@pytest.mark.parametrize(
    "changes",
    [
        {"lr": 0.01, "weight_decay": 0.5},
        {"optimizer": Adam()},
        {"rounding": "stochastic"},
        {"ttl_s": 70, "max_rows": 200, "min_count": 3},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_the_call_that_created_a_table_still_gives_it_once_altered(client, new_table, changes):
    first = {"optimizer": SGD(1), "rounding": "nearest", "ttl_s": 60, "max_rows": 9, "min_count": 2}
    table = new_table(4, "float16", **first)
    table.alter(lr=0.5)
    altered = table.alter(**changes)
    present = {setting: getattr(altered, setting) for setting in first}
    for settings in (first, present):
        found = client.create_table(table.name, 4, "float16", **settings, exist_ok=True)
        assert found.describe() == altered
    for setting, value in {"optimizer": SGD(2), "ttl_s": 5}.items():
        with refused("ALREADY_EXISTS", f"its {setting} is"):
            client.create_table(table.name, 4, "float16", **first | {setting: value}, exist_ok=True)


def test_exist_ok_gives_a_table_whose_mode_was_switched_or_seed_came_from_another_name(
    client, new_table
):
    live, staged = (new_table(initializer=Normal(), deterministic=True) for _ in range(2))
    staged.rename(live.name, replace=True)
    staged.alter(deterministic=False)
    client.create_table(live.name, 4, initializer=Normal(), deterministic=True, exist_ok=True)
    for initializer in (Normal(seed=1), Normal(std=7)):
        with refused("ALREADY_EXISTS", "its initializer is"):
            client.create_table(live.name, 4, initializer=initializer, exist_ok=True)
