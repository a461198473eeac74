import threading

import numpy as np
import pytest
import torch

from embedserve import SGD, Adagrad, Adam, Client, InvalidArgument, Normal, RowwiseAdagrad
from embedserve.core.definition import define_table
from embedserve.core.gradients import checked_gradients
from embedserve.core.limits import PART_BYTES
from embedserve.routing.pushes import split_into_parts
from tests.support.checks import assert_same_bits, refused

KEYS = np.arange(6)


def torch_twin(optimizer, row):
    """A row as a parameter of its own, so that torch's step count is the row's."""
    settings = {"lr": optimizer.lr, "weight_decay": optimizer.weight_decay}
    if isinstance(optimizer, Adam):
        settings |= {"betas": optimizer.betas, "eps": optimizer.eps}
    return getattr(torch.optim, type(optimizer).__name__)([row], **settings)


@pytest.mark.parametrize(
    "optimizer",
    [SGD(0.1, weight_decay=0.01), Adagrad(0.1, weight_decay=0.01), Adam(0.1, betas=(0.8, 0.9))],
    ids=lambda optimizer: optimizer.kind,
)
def test_steps_follow_torch_through_a_change_of_rate(new_table, optimizer):
    rng = np.random.default_rng(0)
    table = new_table(5, initializer=Normal(seed=1), optimizer=optimizer)
    rows = [torch.tensor(row, requires_grad=True) for row in table.get(KEYS)]
    twins = [torch_twin(optimizer, row) for row in rows]
    for step in range(6):
        if step == 3:
            assert table.alter(lr=0.02).optimizer.lr == 0.02
            for twin in twins:
                twin.param_groups[0]["lr"] = 0.02
        keys, gradients = rng.integers(0, 6, 5), rng.normal(size=(5, 5)).astype(np.float32)
        table.apply_gradients(keys, gradients)
        for key in set(keys):
            rows[key].grad = torch.tensor(gradients[keys == key].sum(0))
            twins[key].step()
    np.testing.assert_allclose(table.get(KEYS), torch.stack(rows).detach(), 1e-5, 1e-6)


def test_rowwise_state_is_one_mean_of_squares_and_goes_with_its_row(new_table):
    table = new_table(2, optimizer=RowwiseAdagrad(lr=5))
    for _ in range(2):
        table.delete([1])
        table.apply_gradients([1, 1], [[1, 3], [0, 4]])
        ((keys, rows, state),) = table.scan(state=True)
        assert (keys.tolist(), state.tolist()) == ([1], [[25]])
        np.testing.assert_allclose(rows, [[-1, -7]], 1e-6)


@pytest.mark.parametrize(("mode", "weighted"), [("sum", False), ("sum", True), ("mean", False)])
def test_a_gradient_a_bag_is_the_backward_of_pooling(client, new_table, mode, weighted):
    rng = np.random.default_rng(0)
    table = new_table(3, optimizer=SGD(1))
    keys, offsets = rng.integers(0, 6, 20), [0, 0, 3, 3, 4, 20]
    weights = rng.normal(size=20).astype(np.float32) if weighted else None
    gradients = rng.normal(size=(6, 3)).astype(np.float32)
    dense = torch.zeros(6, 3, requires_grad=True)
    torch.nn.functional.embedding_bag(
        torch.tensor(keys),
        dense,
        torch.tensor(offsets),
        mode=mode,
        per_sample_weights=torch.tensor(weights) if weighted else None,
    ).backward(torch.tensor(gradients))
    table.apply_gradients(keys, gradients, offsets, mode=mode, weights=weights)
    client.push_many({table.name: (keys, gradients, offsets, weights)}, "gradients", mode=mode)
    np.testing.assert_allclose(table.get(KEYS), -2 * dense.grad, 1e-5, 1e-5)


@pytest.mark.parametrize("deterministic", [False, True])
def test_two_ranks_gradients_for_one_key_both_take_effect(new_table, deterministic):
    table = new_table(1, optimizer=SGD(1), deterministic=deterministic)
    writers = [table.writer(group="job", rank=rank, world_size=2) for rank in range(2)]
    writers[0].apply_gradients([1, 2], [[1], [2]])
    writers[1].apply_gradients([2, 3], [[10], [20]])
    for writer in writers:
        writer.close()
    assert table.get([1, 2, 3]).ravel().tolist() == [-1, -12, -20]


def test_a_deterministic_steps_gradients_are_one_batch(new_table):
    rng = np.random.default_rng(0)
    grouped, alone = (new_table(4, optimizer=Adam(), deterministic=True) for _ in range(2))
    keys, gradients = rng.integers(0, 6, 16), rng.normal(size=(9, 4)).astype(np.float32)
    writers = [grouped.writer(group="job", rank=rank, world_size=2) for rank in range(2)]
    writers[1].apply_gradients(keys[8:], gradients[8:], [0])
    writers[0].apply_gradients(keys[:8], gradients[:8])
    for writer in writers:
        writer.close()
    alone.apply_gradients(keys, gradients[np.minimum(np.arange(16), 8)])
    assert grouped.digest(state=True) == alone.digest(state=True) != alone.digest()


def test_state_can_be_carried_to_another_table(new_table):
    first, second = (
        new_table(3, "float16", optimizer=Adam(0.1), rounding="nearest") for _ in range(2)
    )
    first.apply_gradients(KEYS, np.arange(-9, 9).reshape(6, 3))
    for keys, rows, state in first.scan(state=True):
        second.set(keys, rows)
        assert second.digest(state=True) != first.digest(state=True)
        second.set_state(keys, state)
    for table in (first, second):
        table.apply_gradients(KEYS, np.ones((6, 3)))
    assert_same_bits(second.get(KEYS), first.get(KEYS))


def test_bad_optimizers_and_gradients(server, new_table):
    plain, trained = new_table(2), new_table(2, optimizer=Adagrad(0.1))
    for call, message in [
        (lambda: plain.apply_gradients([1], [[1, 1]]), "without an optimizer"),
        (lambda: plain.alter(lr=0.1), "without an optimizer"),
        (lambda: trained.alter(lr=-1), "lr must be at least 0"),
        (lambda: trained.apply_gradients([1], [[1, np.nan]]), "is nan"),
        (lambda: trained.apply_gradients([1, 2], np.ones((2, 2)), [0]), r"expected \(1, 2\)"),
        (lambda: trained.set_state([1], [[1, -1]]), "negative"),
        (lambda: new_table(2, "int32", optimizer=SGD(1)), "cannot have an optimizer"),
        (lambda: new_table(2, optimizer="adam"), "optimizer must be"),
    ]:
        with refused("INVALID_ARGUMENT", message):
            call()
    with pytest.raises(InvalidArgument, match="betas"):
        Adam(betas=(0.9, 1))
    with Client(server.address) as other, refused("ALREADY_EXISTS", "its optimizer is"):
        other.create_table(trained.name, 2, optimizer=Adagrad(0.2), exist_ok=True)
    assert plain.count() == trained.count() == 0


def test_a_new_rate_holds_from_the_next_batch_whatever_the_timing(server, new_table):
    table = new_table(1, optimizer=SGD(1), deterministic=True)
    with Client(server.address) as other, table.writer(group="j", rank=0, world_size=2) as early:
        late = other.table(table.name).writer(group="j", rank=1, world_size=2)
        early.apply_gradients([1], [[1]])
        threading.Timer(0.3, late.apply_gradients, ([1], [[1]])).start()
        table.alter(lr=0.5)
        assert table.get(1) == -2


def test_many_bags_gradients_are_split_into_parts_that_fit():
    table = define_table("t", 256, optimizer=SGD(1))
    update = checked_gradients(
        table, np.arange(40_000).reshape(-1, 8), np.ones((5000, 256)), mode="sum"
    )
    assert all(piece.size_bytes < 1.2 * PART_BYTES for (piece,) in split_into_parts([update], 1))
