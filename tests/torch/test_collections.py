"""The collections, held to TorchRec's own."""

import copy

import pytest
import torch
import torchrec
from torch import tensor
from torch.nn.utils import clip_grad_norm_
from torchrec import EmbeddingBagConfig, EmbeddingConfig, KeyedJaggedTensor, PoolingType
from torchrec.models.dlrm import DLRM

from embedserve import SGD, Adagrad
from embedserve.routing.remote import RemoteEndpoint
from embedserve.torch import EmbeddingBagCollection, EmbeddingCollection, Job
from tests.support.checks import refused
from tests.torch.twins import DIM, RATE, ROWS, assert_close, keys, rows_of

FEATURES = ["c", "unused", "a", "b"]


def jagged(names=FEATURES, batch=6, sizes=(0, 4), **options):
    lengths = torch.randint(*sizes, (len(names) * batch,), dtype=torch.int32)
    return KeyedJaggedTensor(names, keys(int(lengths.sum())), lengths=lengths, **options)


def bag_configs(pooling=PoolingType.SUM, dim=DIM):
    """A table with two features, and a feature with two tables."""
    return [
        EmbeddingBagConfig(ROWS, DIM, "first", feature_names=["a", "b"]),
        EmbeddingBagConfig(ROWS, dim, "second", feature_names=["b"], pooling=pooling),
        EmbeddingBagConfig(ROWS, DIM, "c"),
    ]


def assert_one_step_is_equal(ours, theirs, outputs):
    assert_close(*outputs)
    gradient = torch.randn(outputs[0].shape)
    for output in outputs:
        output.mul_(2).backward(gradient)
    ours.job.flush()
    for table, weight in zip(ours.tables.values(), theirs.parameters(), strict=True):
        assert_close(
            rows_of(table), weight.data - (0 if weight.grad is None else RATE * weight.grad)
        )


@pytest.mark.parametrize("sizes", [(0, 4), (1, 2)])
@pytest.mark.parametrize("dim", [DIM, 3])
@pytest.mark.parametrize("how", ["sum", "mean", "weights", "learnt weights", "frozen", "repeats"])
def test_bags_give_and_learn_what_torchrecs_do(converted, how, dim, sizes):
    configs = bag_configs(PoolingType.MEAN if how == "mean" else PoolingType.SUM, dim)
    theirs = torchrec.EmbeddingBagCollection(configs, is_weighted="weights" in how)
    ours, given = converted(theirs), jagged(sizes=sizes)
    weights = [torch.randn(len(given.values()))] * 2
    if how == "learnt weights":
        weights = [each.clone().requires_grad_() for each in weights]
    options = {"lengths": given.lengths()}
    if how == "repeats":  # each feature has its own number of distinct examples
        counts = [2, 7, 6, 9]
        places = torch.stack([torch.randint(count, (10,)) for count in counts])
        options |= {
            "stride_per_key_per_rank": [[n] for n in counts],
            "inverse_indices": (FEATURES, places),
        }
    results = []
    for each, own in zip((ours, theirs), weights, strict=True):
        each.embedding_bags["c"].requires_grad_(how != "frozen")
        results.append(each(KeyedJaggedTensor(FEATURES, given.values(), own, **options)))
    assert results[0].keys() == results[1].keys() == ["a", "b@first", "b@second", "c"]
    assert results[0].length_per_key() == results[1].length_per_key()
    assert_one_step_is_equal(ours, theirs, [result.values() for result in results])
    assert_close(weights[0].grad, weights[1].grad)


def test_sequences_give_and_learn_what_torchrecs_do(converted, prefix):
    configs = [
        EmbeddingConfig(ROWS, DIM, c.name, feature_names=c.feature_names) for c in bag_configs()
    ]
    theirs = torchrec.EmbeddingCollection(configs, need_indices=True)
    ours, given = converted(theirs), jagged()
    assert [table.name for table in ours.tables.values()] == [prefix + c.name for c in configs]
    assert ours.embedding_names_by_table() == theirs.embedding_names_by_table()
    results = ours(given), theirs(given)
    assert list(results[0]) == list(results[1])
    for mine, other in zip(*(result.values() for result in results), strict=True):
        assert_close((mine.lengths(), mine.weights()), (other.lengths(), other.weights()))
    outputs = [torch.cat([each.values() for each in result.values()]) for result in results]
    assert_one_step_is_equal(ours, theirs, outputs)


@pytest.mark.routes("embedded", "direct", "gateway")
def test_dlrm_with_a_schedule_and_clipping_has_the_same_losses_and_rows(converted, job):
    names = [f"f{number}" for number in range(9)]
    collection = torchrec.EmbeddingBagCollection([EmbeddingBagConfig(ROWS, 8, n) for n in names])
    local = DLRM(collection, 4, [16, 8], [16, 1])
    first = copy.deepcopy(list(collection.parameters()))
    model = converted(local, Adagrad(RATE, eps=1e-4))
    batches = [
        (torch.randn(16, 4), jagged(names, 16, sizes), torch.rand(16, 1).round())
        for sizes in [(0, 4), (1, 2)] * 20
    ]

    def train(model, sparse, dense, more):
        optimizers, losses, norms = [sparse, torch.optim.SGD(dense, RATE)], [], []
        schedules = [torch.optim.lr_scheduler.CosineAnnealingLR(each, 40) for each in optimizers]
        for *inputs, labels in batches:
            loss = torch.nn.functional.binary_cross_entropy_with_logits(model(*inputs), labels)
            loss.backward()
            norms.append(clip_grad_norm_([*model.parameters(), *more], 0.2))
            for optimizer, schedule in zip(optimizers, schedules, strict=True):
                optimizer.step(), optimizer.zero_grad(), schedule.step()
            losses.append(loss.item())
        assert min(norms) < 0.2 < max(norms)
        return losses

    dense = [p for name, p in local.named_parameters() if "embedding" not in name]
    expected = train(local, torch.optim.Adagrad(collection.parameters(), RATE, eps=1e-4), dense, [])
    losses = train(model, job.optimizer(), model.parameters(), job.parameters())
    assert losses == pytest.approx(expected, abs=1e-5)
    job.flush()
    tables = model.sparse_arch.embedding_bag_collection.tables.values()
    for table, weight, before in zip(tables, collection.parameters(), first, strict=True):
        assert_close(rows_of(table), weight.data)
        assert (weight - before).abs().max() > 0.1


@pytest.mark.routes("direct")
@pytest.mark.parametrize("group", [None, "job"])
def test_a_forward_and_a_step_are_one_message_for_each_shard(server, counter, monkeypatch, group):
    place, messages = {"rank": 0, "world_size": 1} if group else {}, []
    with Job(group, **place) as job:
        tables = [counter(deterministic=True) for _ in range(8)]
        collection = EmbeddingBagCollection(tables, job)
        given = {table.name: torch.arange(100)[None] for table in tables}
        sum(collection(given).values()).backward()
        job.flush()
        for method in ("look_up", "push"):

            def counted(*arguments, method=method, send=getattr(RemoteEndpoint, method)):  # noqa: B008
                messages.append(method)
                send(*arguments)

            monkeypatch.setattr(RemoteEndpoint, method, counted)
        total = sum(collection(given).values())
        total.backward()
        assert (total, messages) == (-800, ["look_up"] * 3 + ["push"] * 3)


def test_a_collection_of_tables_fits_torchrecs_models(trainable):
    collection = EmbeddingBagCollection(
        {"items": trainable(), "x.y": trainable()}, features={"items": ["a"], "x.y": ["b"]}
    )
    assert list(collection.embedding_bags) == ["items_", "x_y"]
    assert DLRM(collection, 4, [DIM], [4, 1])(torch.randn(6, 4), jagged()).shape == (6, 1)


def test_dicts_give_dicts_and_padding_is_left_out(new_table, job):
    items, users = new_table(1, optimizer=SGD(1), padding_key=0), new_table(2, optimizer=SGD(1))
    items.set([1, 2], [[2], [4]])
    bags = EmbeddingBagCollection({"seen": items, "user": users, "liked": items}, job, mode="mean")
    given = {
        "seen": (tensor([1, 0, 2, 0]), tensor([0, 3])),
        "user": tensor([[7], [7]]),
        "liked": tensor([[2]]),
    }
    bags.prefetch(given)
    output = bags(given)
    assert {name: rows.tolist() for name, rows in output.items()} == {
        "seen": [[3], [0]],
        "user": [[0, 0], [0, 0]],
        "liked": [[4]],
    }
    sum(rows.sum() for rows in output.values()).backward()
    rows = copy.deepcopy(EmbeddingCollection({"seen": items, "user": users}, job)).double()(
        {"seen": tensor([[1, 0, 2]]), "user": tensor(7)}
    )
    assert_close(
        rows, {"seen": tensor([[[1.5], [0], [2.5]]]).double(), "user": tensor([-2, -2]).double()}
    )


def test_bad_input(trainable, converted):
    table = trainable(key_limit=ROWS)
    plain, weighted = (EmbeddingBagCollection({"a": table}, is_weighted=w) for w in (False, True))
    odd = torchrec.EmbeddingBagCollection(
        [EmbeddingBagConfig(1, 1, "a", init_fn=print)], device="meta"
    )
    for call, message in [
        (lambda: EmbeddingBagCollection(bag_configs()), "expected a list or a dict of tables"),
        (lambda: EmbeddingBagCollection([table], mode="max"), "mode must be"),
        (lambda: EmbeddingCollection([table], features={"x": ["a"]}), "names 'x'"),
        (lambda: plain(keys(2, 2)), "KeyedJaggedTensor or a dict"),
        (lambda: plain(jagged(["b"])), "no feature 'a'"),
        (lambda: plain({"a": [1]}), "must be a tensor"),
        (lambda: plain({"a": tensor([[1.0]])}), "must be integers"),
        (lambda: plain({"a": tensor([[ROWS]])}), f"{table.name}.*is 12"),
        (lambda: plain(KeyedJaggedTensor(["a"], keys(2), lengths=tensor([3]))), "do not divide"),
        (lambda: plain({"a": (keys(1), tensor([0]), torch.ones(1))}), "not is_weighted"),
        (lambda: weighted(jagged()), "'a' has no weights"),
        (lambda: converted(odd), "module 'a'.*meta device"),
    ]:
        with refused("INVALID_ARGUMENT", message):
            call()
    plain.embedding_bags["a"].register_forward_hook(print)
    with refused("FAILED_PRECONDITION", "put the hook on the collection"):
        plain(jagged())
