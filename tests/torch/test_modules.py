from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import tensor

from embedserve import SGD, Adagrad
from embedserve.torch import Embedding, EmbeddingBag
from embedserve.torch.training.gradients import DistinctKeys
from tests.support.checks import assert_same_bits, refused
from tests.torch.twins import (
    DIM,
    ROWS,
    assert_close,
    assert_within_rounding,
    keys,
    rows_of,
    twin_of,
)

OFFSETS = [0, 0, 1, 2, 9, 9, 20]
RATE = 0.125


@pytest.mark.parametrize("padding_idx", [None, 0, -1])
def test_embedding_trains_as_torchs_does(trainable, padding_idx):
    table = trainable(Adagrad(0.1), key_limit=ROWS)
    ours, twin = Embedding(table, padding_idx=padding_idx), twin_of(table, padding_idx=padding_idx)
    optimizer, first_rows = torch.optim.Adagrad(twin.parameters(), 0.1), rows_of(table)
    padding = [] if padding_idx is None else [padding_idx]
    twin.weight.data[padding] = 0
    for given in (keys(30), keys(4, 6).T, keys(2, 3, 4).int(), keys(), keys(0, 3), tensor([0])):
        outputs = [module(given).mul_(2) for module in (ours, twin)]
        assert_close(*outputs)
        optimizer.zero_grad()
        # Integers sum exactly in any order. Adagrad would magnify the error of a sum near zero.
        gradient = torch.randint_like(outputs[0], -4, 5)
        for output in outputs:
            output.backward(gradient)
        optimizer.step()
    ours.job.close()
    twin.weight.data[padding] = first_rows[padding]
    assert_close(rows_of(table), twin.weight.data)


@pytest.mark.parametrize("padding_idx", [None, 3])
@pytest.mark.parametrize(
    ("mode", "weights", "deterministic"),
    [
        ("sum", None, False),
        ("sum", "fixed", False),
        ("sum", "fixed", True),
        ("sum", "learnt", False),
        ("mean", None, False),
        ("max", None, False),
    ],
)
def test_bags_train_as_torchs_do(trainable, mode, weights, deterministic, padding_idx):
    """Each step is held to torch's in float64 from the same rows, so no error carries over."""
    table = trainable(SGD(RATE), deterministic=deterministic)
    options = {"mode": mode, "padding_idx": padding_idx}
    ours = EmbeddingBag(table, **options)
    for given, offsets, has_last in [
        (keys(20), tensor(OFFSETS), False),
        (keys(20).int(), tensor(OFFSETS).int(), True),
        (keys(4, 6), None, False),
        (tensor([3, 3, 1, 3]), tensor([0, 2]), False),
        (keys(0), tensor([0, 0]), False),
    ]:
        ours.include_last_offset = options["include_last_offset"] = has_last
        each = weights and torch.randn(given.shape).requires_grad_(weights == "learnt")
        rows, output = rows_of(table), ours(given, offsets, each)
        gradient = torch.randn(output.shape)
        output.mul_(2).backward(gradient)
        ours.job.flush()

        step = partial(exact_bag_step, given, offsets, options)
        exact = step(rows, each, 2 * gradient)
        # A maximum is not rounded, and other rows would have another.
        unsigned_rows = rows if mode == "max" else rows.abs()
        sizes = step(unsigned_rows, weights and each.abs(), 2 * gradient.abs())
        # One rounding for each addition, and one each for the weight, the rate and the step.
        check = partial(assert_within_rounding, roundings=max(given.numel(), DIM) + 3)
        check(output / 2, exact.output, sizes.output.abs())
        stepped = rows - RATE * exact.row_gradients
        check(rows_of(table), stepped, rows.abs() + RATE * sizes.row_gradients)
        if weights == "learnt":
            check(each.grad, exact.weight_gradients, sizes.weight_gradients)
    ours.job.close()


def exact_bag_step(given, offsets, options, rows, weights, gradient):
    """torch's own forward and backward, in float64."""
    twin = torch.nn.EmbeddingBag.from_pretrained(rows.double(), freeze=False, **options)
    if weights is not None:
        weights = weights.detach().double().requires_grad_()
    output = twin(given, offsets, weights)
    output.backward(gradient.double())
    return SimpleNamespace(
        output=output,
        row_gradients=twin.weight.grad,
        weight_gradients=None if weights is None else weights.grad,
    )


def test_keys_are_exact_and_kept_until_backward_and_padding_gets_no_row(counter):
    module = Embedding(counter(), padding_idx=-1)
    with module.job:
        given = tensor([5, -1, 2**62 + 1, 5, 5])
        output = module(given)
        given.zero_()  # as a loader that refills its buffer does
        output.backward(tensor([[1.0], [2], [4], [8], [16]]))
    assert module.table.get([5, 2**62 + 1]).tolist() == [[-25], [-4]]
    assert module.table.count() == 2


def test_a_gradient_is_not_changed_with_a_parameters_that_shares_its_memory(counter):
    """DistributedDataParallel, too, overwrites parameters' gradients before the pass ends."""
    module, position = Embedding(counter()), torch.zeros(2, 1, requires_grad=True)
    position.register_post_accumulate_grad_hook(lambda p: (p.grad.zero_(), None)[1])
    with module.job:
        summed = position.view(1, 2, 1) + module(tensor([[1, 2]]))
        (summed * tensor([[[3.0], [4]]])).sum().backward()
    assert module.table.get([1, 2]).tolist() == [[-3], [-4]]


def test_training_goes_on_after_the_table_is_renamed(counter):
    table = counter()
    module, name = Embedding(table), table.name
    with module.job:
        table.rename(f"{name}-renamed")
        try:
            for expected in (0, -1):
                output = module(tensor([1]))
                assert output == expected
                output.backward()
        finally:
            table.rename(name)


@pytest.mark.parametrize("spread", [1, 2**60])
@pytest.mark.parametrize("threads", [1, 4])
def test_each_tables_gradients_are_added_in_batch_order(threads, spread):
    given, values = keys(5000).numpy(), torch.randn(5000, 32) * 10 ** torch.randn(5000, 1)
    owners, expected = np.arange(5000) % 2 * 2, np.zeros((3, ROWS, 32), np.float32)
    np.add.at(expected, (owners, given), values.numpy())
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        results = DistinctKeys((given - 6) * spread, owners, 3).gradients(values.numpy())
    finally:
        torch.set_num_threads(before)
    assert len(results[1].keys) == 0
    for table in (0, 2):
        assert results[table].keys.tolist() == [(key - 6) * spread for key in range(ROWS)]
        assert results[table].counts.tolist() == np.bincount(given[owners == table]).tolist()
        assert_same_bits(results[table].values, expected[table])


@pytest.mark.parametrize("kind", [Embedding, EmbeddingBag])
def test_only_training_pushes(counter, kind):
    table, given = counter(), tensor([[1]])
    module = kind(table)
    with torch.no_grad():
        assert not module(given).requires_grad
    with torch.inference_mode():
        assert not module(given).requires_grad
    assert not kind(table, freeze=True)(given).requires_grad
    dense = torch.ones(1, requires_grad=True)
    torch.autograd.grad((module(given) * dense).sum(), dense)
    (module.eval()(given) * dense).sum().backward()
    module.job.close()
    assert (module.job.next_step, table.count()) == (0, 0)
    assert module(given).sum() == 0
    with refused("FAILED_PRECONDITION", "job is closed"):
        module.train()(given)


@pytest.mark.parametrize("kind", [Embedding, EmbeddingBag])
def test_the_output_has_the_modules_type_and_the_inputs_device(new_table, kind):
    class Elsewhere(torch.Tensor):
        device = torch.device("meta")

    table = new_table(2, "bfloat16", optimizer=SGD(1), rounding="nearest")
    module = kind(table, dtype=torch.float16)
    output = module(tensor([[1]]))
    assert output.dtype == torch.float16
    output.sum().backward()
    module.job.close()
    assert kind(table, freeze=True)(tensor([[1]])).flatten().tolist() == [-1, -1]
    assert module.eval()(tensor([[1]]).as_subclass(Elsewhere)).device.type == "meta"


def test_bad_arguments(trainable, new_table):
    table = trainable(key_limit=ROWS)
    plain, bag = Embedding(table), EmbeddingBag(table)
    for call, message in [
        (lambda: Embedding(100, 64), "expected a table"),
        (lambda: Embedding(table, 64), "must be a Job"),
        (lambda: Embedding(new_table(DIM)), "without an optimizer.*freeze=True"),
        (lambda: Embedding(new_table(DIM, "int32"), freeze=True), "int32"),
        (lambda: Embedding(table, dtype=torch.int64), "dtype must be"),
        (lambda: Embedding(table, padding_idx=ROWS), "padding_idx"),
        (lambda: EmbeddingBag(table, mode="median"), "mode must be"),
        (lambda: plain([1]), "must be a tensor"),
        (lambda: plain(tensor([1.0])), "must be integers"),
        (lambda: plain(tensor([[1, ROWS]])), r"keys\[0, 1\] is 12"),
        (lambda: bag(keys(3)), "1-D with offsets"),
        (lambda: bag(keys(3), tensor([0, 4])), r"offsets\[1\] is 4"),
        (lambda: bag(keys(1, 3), None, torch.ones(1, 3)), "mode 'sum' only"),
    ]:
        with refused("INVALID_ARGUMENT", message):
            call()


def test_a_reader_that_a_publish_has_outdated_says_so(client, prefix):
    def publish(dim, **options):
        client.create_table(f"{prefix}staged", dim, **options).set([1], np.ones((1, dim)))
        client.publish(prefix, {f"{prefix}live": f"{prefix}staged"}, same_shape=False)

    publish(2, optimizer=SGD(1))
    table, given = client.table(f"{prefix}live"), torch.tensor([[0, 1]])
    rows, means = Embedding(table, freeze=True), EmbeddingBag(table, freeze=True)
    trainable = EmbeddingBag(table)
    publish(2, padding_key=0)
    assert rows(given).tolist() == [[[0, 0], [1, 1]]]
    with refused("FAILED_PRECONDITION", "now has padding_key 0"):
        means(given)
    with torch.no_grad(), refused("FAILED_PRECONDITION", "now has padding_key 0"):
        trainable(given)
    publish(3)
    with refused("FAILED_PRECONDITION", "now has dim 3"):
        rows(given)
