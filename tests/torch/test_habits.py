"""The habits in docs/torch.md that work as on a local model."""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch import nn, tensor
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint

from embedserve.torch import Embedding, EmbeddingBag, EmbeddingBagCollection
from tests.support.checks import refused
from tests.torch.twins import RATE, Model, assert_close, keys, rows_of

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture
def as_local(local, model, job):
    """Runs a script on both models, which must then have the same weights, and results."""

    def run(script):
        tables = [local.items.weight, local.history.weight]
        sides = [
            (local, torch.optim.SGD(tables, RATE), local.top.parameters(), []),
            (model, job.optimizer(), model.parameters(), job.parameters()),
        ]
        results = []
        for each, sparse, dense, more in sides:
            torch.manual_seed(1)
            side = SimpleNamespace(model=each, sparse=sparse, dense=torch.optim.SGD(dense, RATE))
            side.parameters = [*each.parameters(), *more]
            side.backward = lambda each=each: each(keys(8, 4)).backward()
            side.step = lambda side=side: (side.dense.step(), side.sparse.step())
            side.zero_grad = lambda side=side: (side.dense.zero_grad(), side.sparse.zero_grad())
            results.append([script(side, step) for step in range(4)])
        job.flush()
        assert_close(results[1], results[0])
        assert_close(model.top.weight, local.top.weight)
        assert_close(rows_of(model.items.table), local.items.weight.data.float())
        assert_close(rows_of(model.history.table)[2:], local.history.weight.data[2:].float())

    return run


def scheduler(side, step):
    side.schedule = side.schedule if step else lr_scheduler.CosineAnnealingLR(side.sparse, 3)
    side.backward(), side.step(), side.zero_grad(), side.schedule.step()


def one_cycle(side, step):
    if not step:
        side.schedule = lr_scheduler.OneCycleLR(side.sparse, 1, 10, cycle_momentum=False)
    side.backward(), side.step(), side.zero_grad(), side.schedule.step()


def rate_set_by_hand(side, step):
    for group in side.sparse.param_groups:
        group["lr"] = tensor(step / 8)
    side.backward(), side.step(), side.zero_grad()


def clipping_by_norm(side, _):
    side.backward()
    norm = clip_grad_norm_(side.parameters, 0.01)
    side.step(), side.zero_grad()
    return norm


def clipping_by_largest_element(side, _):
    side.backward()
    norm = clip_grad_norm_(side.parameters, 0.001, norm_type=torch.inf)
    side.step(), side.zero_grad()
    return norm


def clipping_by_value(side, _):
    side.backward(), clip_grad_value_(side.parameters, 0.001), side.step(), side.zero_grad()


def gradients_replaced(side, _):
    side.backward()
    for parameter in side.parameters:
        parameter.grad = parameter.grad * 3
    side.step(), side.zero_grad()


def grad_scaler(side, step, unscale=False):
    scaler = side.scaler = side.scaler if step else torch.amp.GradScaler("cpu")
    scaler.scale(side.model(keys(8, 4)) * (1e38 if step == 1 else 1)).backward()
    if unscale:
        scaler.unscale_(side.dense), scaler.unscale_(side.sparse)
        clip_grad_norm_(side.parameters, 0.01)
    scaler.step(side.dense), scaler.step(side.sparse), scaler.update(), side.zero_grad()
    return scaler.get_scale()


def grad_scaler_and_clipping(side, step):
    return grad_scaler(side, step, unscale=True)


def autocast(side, _):
    with torch.autocast("cpu", torch.bfloat16):
        loss = side.model(keys(8, 4))
    loss.backward(), side.step(), side.zero_grad()


def accumulation(side, _):
    side.backward(), side.backward(), side.step(), side.zero_grad()


def no_zero_grad(side, _):
    side.backward(), side.step()


def each_optimizer_in_turn(side, _):
    side.backward()
    for optimizer in (side.dense, side.sparse):
        optimizer.step(), optimizer.zero_grad()


def tables_step_less_often(side, step):
    side.backward(), side.dense.step(), side.dense.zero_grad()
    if step % 2:
        side.sparse.step(), side.sparse.zero_grad()


def models_zero_grad(side, step):
    side.backward()
    if step != 1:
        side.step()
    side.model.zero_grad(set_to_none=step != 2)


def one_modules_zero_grad(side, _):
    side.backward(), side.model.items.zero_grad(), side.step(), side.zero_grad()


def zero_grad_after_another_optimizers_step(side, _):
    side.backward(), torch.optim.SGD(side.model.top.parameters(), RATE).step()
    side.model.zero_grad(), side.backward(), side.step(), side.zero_grad()


def zeroing_through_data(side, _):
    side.backward(), side.step()
    for parameter in side.model.parameters():
        parameter.grad.data.zero_()


def closure(side, _):
    side.sparse.step(side.backward), side.dense.step(), side.zero_grad()


def freezing_and_thawing(side, step):
    side.model.requires_grad_(step % 2 == 1).top.requires_grad_()
    side.backward(), side.step(), side.zero_grad()


def freezing_by_parameter(side, _):
    for parameter in side.model.history.parameters():
        parameter.requires_grad = False
    side.backward(), side.step(), side.zero_grad()


def training_in_eval(side, _):
    side.model.eval(), side.backward(), side.step(), side.zero_grad()


def casting(side, _):
    side.model.double(), side.backward(), side.step(), side.zero_grad()
    return side.model.items(tensor([2])), side.model.history(tensor([[2]]))


def autograd_grad(side, _):
    torch.autograd.grad(side.model(keys(8, 4)), list(side.model.parameters()))
    side.model(keys(8, 4)).backward(inputs=[side.model.top.weight])
    side.model(keys(8, 4)).backward(inputs=list(side.model.items.parameters()))
    side.step(), side.zero_grad()


def gradient_penalty(side, _):
    loss = side.model(keys(8, 4))
    (gradient,) = torch.autograd.grad(loss, side.model.top.weight, create_graph=True)
    loss.backward(retain_graph=True), gradient.square().sum().backward()
    side.step(), side.zero_grad()


def hooks(side, _):
    def doubled(_, __, output):
        output.register_hook(torch.sign)
        return 2 * output

    with side.model.items.register_forward_hook(doubled):
        side.backward(), side.step(), side.zero_grad()


def activation_checkpointing(side, _):
    checkpoint(side.model, keys(8, 4), use_reentrant=False).backward()
    side.step(), side.zero_grad()


def compiled_optimizer(side, step):
    side.compiled = side.compiled if step else torch.compile(side.dense.step, backend="eager")
    side.backward(), side.compiled(), side.dense.zero_grad()
    side.sparse.step(), side.sparse.zero_grad()


def state_dicts(side, step):
    side.backward(), side.step(), side.zero_grad()
    side.model.load_state_dict(side.model.state_dict())
    state = copy.deepcopy(side.sparse.state_dict())
    for group in state["param_groups"]:
        group["lr"] /= 2
    side.sparse.load_state_dict(state)


@pytest.mark.parametrize(
    "script",
    [
        *(scheduler, rate_set_by_hand, clipping_by_norm, clipping_by_value, gradients_replaced),
        *(grad_scaler, grad_scaler_and_clipping, autocast, accumulation, no_zero_grad, closure),
        *(each_optimizer_in_turn, tables_step_less_often, models_zero_grad, one_modules_zero_grad),
        *(freezing_and_thawing, freezing_by_parameter, training_in_eval, casting, autograd_grad),
        *(gradient_penalty, hooks, state_dicts, clipping_by_largest_element),
        *(activation_checkpointing, compiled_optimizer, one_cycle),
        *(zero_grad_after_another_optimizers_step, zeroing_through_data),
    ],
)
def test_a_script_trains_as_on_a_local_model(as_local, script):
    as_local(script)


def test_a_compiled_model_trains_as_in_eager_mode(as_local, model):
    model.compile(backend="aot_eager", fullgraph=True)

    def script(side, step):
        side.model(keys(8 + step // 2, 4)).backward(), side.step(), side.zero_grad()

    as_local(script)


def test_the_default_compiler_keeps_the_backward_and_every_read(counter):
    module = Embedding(counter())
    compiled = torch.compile(module, fullgraph=True)
    for expected in (0, -2):
        output = compiled(tensor([1, 1]))
        assert output.flatten().tolist() == [expected] * 2
        output.backward(torch.ones(2, 1))


def test_a_collection_is_compiled_around(counter):
    collection = EmbeddingBagCollection({"f": counter()})

    def forward(given):
        return 2 * collection({"f": given})["f"].sum()

    torch.compile(forward, backend="aot_eager")(tensor([[1]])).backward()
    assert forward(tensor([[1]])) == -4
    with pytest.raises(torch._dynamo.exc.Unsupported, match="without_fullgraph"):
        torch.compile(lambda given: forward(given), backend="eager", fullgraph=True)(tensor([[1]]))


def test_a_gradient_that_is_changed_after_its_step_changes_no_push(counter, job, monkeypatch):
    module, sent = Embedding(counter(), job), []
    sparse, (parameter,) = job.optimizer(), job.parameters()
    monkeypatch.setattr(job._pusher, "push", sent.append)  # as if they had to be sent again
    for looks_first in (False, True):
        module(tensor([1])).backward()
        assert not looks_first or parameter.grad == 1
        sparse.step(), parameter.grad.zero_(), sparse.zero_grad()
    assert [step.gradients.item() for steps in sent for step in steps.values()] == [1, 1]


def test_the_manuals_first_example_runs(request):
    page, scope = (request.config.rootpath / "docs/torch.md").read_text(), {}
    exec(page.split("```python\n")[1].split("```")[0].replace("range(100)", "range(3)"), scope)
    assert scope["job"].next_step == 3


def test_freezing_and_casting_need_no_optimizer(counter, new_table):
    model = nn.Sequential(EmbeddingBag(counter(), freeze=True)).to(torch.bfloat16)
    assert model(tensor([[1]])).dtype == torch.bfloat16
    model.requires_grad_()(tensor([[1]])).backward()
    assert model(tensor([[1]])) == -1
    with refused("INVALID_ARGUMENT", "without an optimizer"):
        Embedding(new_table(), freeze=True).requires_grad_()(tensor([1]))


def test_tables_may_step_seldom(model, job):
    sparse, dense = job.optimizer(), torch.optim.Adam(model.parameters())
    before = rows_of(model.items.table)
    for step in range(41):
        dense.zero_grad(), model(keys(8, 4)).backward(), dense.step()
        if step % 40 == 0:
            sparse.step(), sparse.zero_grad()
    job.flush()
    assert not torch.equal(rows_of(model.items.table), before)


def test_a_table_keeps_its_gradients_through_a_batch_that_leaves_it_out(counter, job):
    modules = nn.ModuleList(Embedding(counter(), job) for _ in range(2))
    sparse, dense = job.optimizer(), torch.optim.SGD([*modules.parameters(), *Model().parameters()])
    for module in modules:
        module(tensor([1])).sum().backward(), dense.step(), dense.zero_grad()
    sparse.step(), job.flush()
    assert [module.table.get([1]).item() for module in modules] == [-1, -1]


def test_a_models_zero_grad_reaches_a_table_that_the_last_batch_left_out(counter, job):
    modules = nn.ModuleList(Embedding(counter(), job) for _ in range(2))
    sparse, dense = job.optimizer(), torch.optim.SGD([*modules.parameters(), *Model().parameters()])
    first, second = modules
    first(tensor([1])).sum().backward(), dense.step()
    second(tensor([1])).sum().backward(), modules.zero_grad()
    second(tensor([1])).sum().backward(), sparse.step(), job.flush()
    assert [module.table.get([1]).item() for module in modules] == [0, -1]


@pytest.mark.filterwarnings("ignore:Using backward")
def test_a_zeroed_gradient_that_torch_replaces_is_no_penalty(counter, job):
    module, sparse = Embedding(counter(), job), job.optimizer()
    for _ in range(4):
        module(tensor([1])).sum().backward(create_graph=True)
        sparse.step(), module.zero_grad(set_to_none=False)
    job.flush()
    assert module.table.get([1]).item() == -4


def test_modules_built_by_hand_have_no_parameters_and_freeze_all_the_same(counter, job):
    model = nn.Sequential(nn.Sequential(Embedding(counter(), job)), nn.Linear(1, 1))
    saved = torch.optim.Adam(model[1].parameters()).state_dict()
    torch.optim.Adam(model.parameters()).load_state_dict(saved)
    assert (
        list(dict(model.named_parameters())) == list(model.state_dict()) == ["1.weight", "1.bias"]
    )
    model.load_state_dict(model.state_dict())
    assert not model.requires_grad_(False)(tensor([1])).requires_grad
    assert model.requires_grad_()[0](tensor([1])).requires_grad

    sparse = job.optimizer()
    for discards in (True, False):
        model[0](tensor([1])).backward()
        model.zero_grad() if discards else sparse.step()
    assert model[0](tensor([1])) == -1


def test_a_subclass_may_have_a_weight_of_its_own(counter):
    class Scaled(Embedding):
        def __init__(self, table):
            super().__init__(table)
            self.weight, self.max_norm = nn.Parameter(torch.ones(1)), 2

    module = Scaled(counter())
    module.load_state_dict({"weight": tensor([3.0])})
    assert (module.weight, module.max_norm) == (3, 2)


def test_every_use_of_a_key_counts_towards_min_count(counter, job):
    table = counter(min_count=3)
    with job.accumulate():
        Embedding(table, job)(tensor([7] * 5 + [8, 8, 9, 9])).sum().backward()
    EmbeddingBag(table, job, mode="sum")(tensor([[9]])).backward()
    job.flush()
    assert table.get([7, 8, 9]).flatten().tolist() == [-5, 0, -3]
