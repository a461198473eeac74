"""The habits in docs/torch.md that a table cannot follow: each warns or raises."""

import copy
import io

import pytest
import torch
from torch import nn, tensor
from torch.nn.utils import clip_grad_norm_
from torch.optim import lr_scheduler

from embedserve import SGD, Adam
from embedserve.torch import Embedding, EmbeddingBag
from tests.support.checks import refused
from tests.torch.twins import DIM, RATE, ROWS, keys

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("tool", "use"),
    [
        ("torch.export", lambda model, given: torch.export.export(model, (given,))),
        ("torch.export", lambda model, given: torch.export.export(model, (given,), strict=True)),
        ("torch.jit.trace", torch.jit.trace),
        ("torch.jit.script", lambda model, _: torch.jit.script(model)),
        ("torch.fx", lambda model, _: torch.fx.symbolic_trace(model)),
        ("torch.func", lambda model, given: torch.func.vmap(model)(given[None])),
    ],
)
def test_tracers_and_exporters_are_refused(model, tool, use):
    with pytest.raises(Exception, match=f"{tool} cannot follow a read.*local copy"):
        use(model, keys(8, 4))


def test_a_copy_reads_and_trains_the_same_table_and_freezes_alone(counter, job):
    model = nn.Sequential(Embedding(counter(), job))
    model(tensor([1])).backward()
    with pytest.warns(RuntimeWarning, match="shares its table.*job.checkpoint"):
        twin = copy.deepcopy(model)
    assert twin[0].table is model[0].table
    twin(tensor([1])).backward()
    assert not twin.requires_grad_(False)(tensor([1])).requires_grad
    assert model(tensor([1])).requires_grad
    assert model(tensor([1])) == twin(tensor([1])) == -2


def test_the_state_dict_has_no_rows_and_takes_none(model, local):
    assert list(model.state_dict()) == ["top.weight", "top.bias"]
    with pytest.warns(RuntimeWarning, match=r"does not load \w+.weight: load it before convert"):
        model.load_state_dict(local.state_dict(), strict=False)
    with refused("FAILED_PRECONDITION", "cannot be pickled.*state_dict"):
        torch.save(model, io.BytesIO())


def test_what_a_table_lacks_says_what_to_do(model):
    for use, advice in [
        (lambda: nn.init.normal_(model.items.weight), "table.set"),
        (lambda: setattr(model.items, "weight", model.top.weight), "table.set"),
        (lambda: setattr(model.items, "max_norm", 1), "normalize the output"),
        (
            lambda: nn.utils.parametrizations.weight_norm(model.items),
            "table.set|no parameter|does not have a parameter",
        ),
        (lambda: model.items.reset_parameters(), "initializer"),
    ]:
        with pytest.raises((AttributeError, ValueError), match=advice):
            use()


def test_clipping_that_leaves_the_tables_out_warns(model, job):
    sparse, dense = job.optimizer(), torch.optim.SGD(model.parameters(), RATE)
    model(keys(8, 4)).backward()
    clip_grad_norm_(model.parameters(), 0.01)
    dense.step()
    with pytest.warns(RuntimeWarning, match=r"clipped.*job.parameters\(\)"):
        sparse.step()


@pytest.mark.parametrize("is_sparse_first", [False, True])
def test_so_it_does_under_a_grad_scaler(model, job, is_sparse_first):
    optimizers = torch.optim.SGD(model.parameters(), RATE), job.optimizer()
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(model(keys(8, 4))).backward()
    list(map(scaler.unscale_, optimizers)), clip_grad_norm_(model.parameters(), 0.01)
    with pytest.warns(RuntimeWarning, match=r"clipped.*job.parameters\(\)"):
        list(map(scaler.step, reversed(optimizers) if is_sparse_first else optimizers))


def test_so_does_replacing_the_gradients(model, job):
    sparse = job.optimizer()
    model(keys(8, 4)).backward()
    for parameter in model.parameters():
        parameter.grad = parameter.grad / 4
    with pytest.warns(RuntimeWarning, match=r"scaled.*job.parameters\(\)"):
        sparse.step()


def test_a_jobs_optimizer_that_never_steps_warns(model, job):
    _, dense = job.optimizer(), torch.optim.Adam(model.parameters())
    with pytest.warns(RuntimeWarning, match="its tables none") as caught:
        for _ in range(70):
            dense.zero_grad(), model(keys(8, 4)).backward(), dense.step()
    assert len(caught) == 1


def test_a_penalty_that_begins_later_warns(model):
    with pytest.warns(RuntimeWarning, match="weight_decay") as caught:
        for step in range(9):
            penalty = sum(each.square().sum() for each in model.parameters()) if step > 1 else 0
            model.zero_grad(), (model(keys(8, 4)) + penalty).backward()
    assert len(caught) == 2


def test_without_the_jobs_optimizer_clipping_warns_and_a_grad_scaler_is_refused(model):
    dense = torch.optim.SGD(model.parameters(), RATE)
    scaler = torch.amp.GradScaler("cpu", enabled=False)
    for _ in range(2):
        model(keys(8, 4)).backward(), scaler.step(dense), dense.zero_grad(set_to_none=False)
    model(keys(8, 4)).backward(), clip_grad_norm_(model.parameters(), 0.01)
    with pytest.warns(RuntimeWarning, match=r"clipped.*call job.optimizer\(\)"):
        dense.step()
    for fused in (False, True):
        scaler, dense = (
            torch.amp.GradScaler("cpu"),
            torch.optim.SGD(model.parameters(), fused=fused),
        )
        scaler.scale(model(keys(8, 4))).backward()
        with refused("FAILED_PRECONDITION", r"GradScaler.*call job.optimizer\(\)"):
            scaler.step(dense)


@pytest.mark.parametrize(
    ("habit", "advice"),
    [
        (lambda weight: nn.init.normal_(weight).new_zeros(()).detach(), "before convert"),
        (lambda weight: weight.square().sum(), "weight_decay"),
        (lambda weight: weight.norm(), "weight_decay"),
        (lambda weight: weight.register_hook(torch.sign) and 0, "hook on the module's output"),
    ],
)
def test_what_is_done_to_every_parameter_and_cannot_reach_the_rows_warns(model, habit, advice):
    penalty = sum(map(habit, model.parameters()))
    with pytest.warns(RuntimeWarning, match=advice) as caught:
        (model(keys(8, 4)) + penalty).backward()
    assert len(caught) == 2


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adafactor])
def test_the_dense_optimizer_may_hold_all_parameters_but_not_the_embeddings_alone(model, kind):
    model(keys(8, 4)).backward()
    kind(model.parameters()).step()
    groups = [{"params": model.items.parameters(), "lr": 1}, {"params": model.top.parameters()}]
    with pytest.warns(RuntimeWarning, match=r"embeddings alone.*job.optimizer\(\)"):
        kind(groups).step()


def test_a_tables_new_rate_that_the_jobs_optimizer_overrides_warns(model, job):
    sparse = job.optimizer()
    model.history.table.alter(weight_decay=0.1), sparse.step()
    model.items.table.alter(optimizer=Adam(0.001))
    with pytest.warns(RuntimeWarning, match="goes on with lr 0.1"):
        sparse.step()


def test_what_the_jobs_optimizer_cannot_do_is_refused(model, job):
    parameters = job.parameters()
    with refused("FAILED_PRECONDITION", r"once job.optimizer\(\) has been called"):
        model(keys(8, 4)).backward()
    sparse = job.optimizer()
    model(keys(8, 4)).backward()
    for use, message in [
        (torch.optim.Adam(parameters).step, "Adam cannot step job.parameters"),
        (lambda: sparse.add_param_group({"params": [model.top.bias]}), "tables only"),
        (lambda: sparse.load_state_dict({"param_groups": [{"name": "x"}]}), r"tables \['x'\]"),
    ]:
        with refused("INVALID_ARGUMENT", message):
            use()
    with pytest.raises(ValueError, match="cycle_momentum"):
        lr_scheduler.OneCycleLR(sparse, 1, 10)
    sparse.param_groups[0]["weight_decay"] = 0.1
    with refused("INVALID_ARGUMENT", "change weight_decay with table.alter"):
        sparse.step()
    with refused("INVALID_ARGUMENT", "one of its own shape"):
        parameters[0].grad = torch.zeros(ROWS + 1, DIM)
    parameters[0].register_hook(print)
    with refused("FAILED_PRECONDITION", "hooks on job.parameters"):
        model(keys(8, 4)).backward()


def test_a_product_of_zero_rows_warns_and_a_bias_does_not(new_table, job):
    users, items, bias = (Embedding(new_table(optimizer=Adam()), job) for _ in range(3))
    with pytest.warns(RuntimeWarning, match=r"no initializer.*Normal\(") as caught:
        (users(tensor([1])) * items(tensor([2])) + bias(tensor([2]))).sum().backward()
    assert sorted(str(each.message).split("'")[1] for each in caught) == sorted(
        [users.table.name, items.table.name]
    )


def test_a_tables_padding_key_is_the_padding_idx(new_table):
    table = new_table(1, optimizer=SGD(1), padding_key=0)
    table.set([5, 6], [[8], [2]])
    bag = EmbeddingBag(table)
    assert bag.padding_idx == 0
    assert bag(tensor([[0, 0, 0, 5]])) == table.pool([[0, 0, 0, 5]], mode="mean").item() == 8
    with pytest.warns(RuntimeWarning, match="padding_key 0, but padding_idx is 6"):
        assert EmbeddingBag(table, padding_idx=6)(tensor([[0, 6, 5]])) == 8
