import copy

import pytest
import torch
from torch import nn, tensor
from torch.distributed.optim import _apply_optimizer_in_backward

from embedserve import SGD, Adam, Table
from embedserve.torch import Embedding, EmbeddingBag, Job, convert
from tests.support.checks import refused
from tests.torch.twins import DIM, RATE, ROWS, assert_close, keys, rows_of


def names(client, prefix):
    return sorted(t.name[len(prefix) :] for t in client.list_tables() if t.name.startswith(prefix))


def test_modules_at_any_depth_get_tables_with_their_weights_and_options(converted, client, prefix):
    bag = nn.EmbeddingBag(ROWS, DIM, mode="max", include_last_offset=True, padding_idx=-1)
    frozen = nn.Embedding(ROWS, DIM, dtype=torch.bfloat16).requires_grad_(False).eval()
    local = nn.ModuleDict({"deep": nn.Sequential(nn.ModuleList([bag])), "frozen": frozen})
    model = converted(local, deterministic=True, rounding="stochastic")
    assert names(client, prefix) == ["deep.0.0", "frozen"]
    ours, given = model["deep"][0][0], (tensor([1, ROWS - 1, 3, 4]), tensor([0, 2, 4]))
    assert_close(ours(*given), bag(*given))
    table = ours.table.definition
    assert (table.key_limit, table.padding_key, table.deterministic) == (ROWS, ROWS - 1, True)
    output = model["frozen"](given[0])
    assert torch.equal(output, frozen(given[0]))
    assert (output.dtype, output.requires_grad, model["frozen"].training) == (
        torch.bfloat16,
        False,
        False,
    )
    assert model["frozen"].table.definition.rounding == "stochastic"


def test_shared_weights_and_modules_stay_shared(converted, client, prefix):
    plain, bag = nn.Embedding(ROWS, DIM), nn.EmbeddingBag(ROWS, DIM)
    bag.weight = plain.weight
    local = nn.ModuleList([plain, bag, plain])
    model, given = converted(local), keys(3, 4)
    assert (names(client, prefix), model[0] is model[2]) == (["0"], True)
    for each in (local, model):
        (each[0](given).sum(1) * each[1](given)).sum().backward()
    assert_close(model[0](torch.arange(ROWS)), plain.weight - RATE * plain.weight.grad)
    model[0].requires_grad_(False)
    assert not model[1](given).requires_grad


def test_a_table_that_exists_keeps_its_rows_and_settings(converted, prefix):
    first = converted(nn.Embedding(ROWS, DIM))
    assert (type(first), first.table.name) == (Embedding, prefix[:-1])
    try:
        with pytest.warns(RuntimeWarning, match="optimizer stays SGD"):
            again = converted(nn.Embedding(ROWS, DIM), Adam())
        assert torch.equal(again(torch.arange(ROWS)), rows_of(first.table))
        for other in (nn.Embedding(ROWS + 1, DIM), nn.Embedding(ROWS, DIM + 1)):
            with refused("INVALID_ARGUMENT", "exists with key_limit 12 and dim 5"):
                converted(other)
    finally:
        first.table.drop()


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_same_call_in_the_next_run_warns_of_nothing(converted, dtype):
    for _ in range(2):
        converted(nn.Sequential(nn.Embedding(ROWS, DIM)), dtype=dtype, rounding="stochastic")


def test_a_conversion_cut_short_leaves_no_table_half_filled(converted, client, prefix, monkeypatch):
    local = nn.Sequential(nn.Embedding(ROWS, DIM))
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Table, "set", lambda *_: exit())
        converted(local)
    assert torch.equal(rows_of(converted(local)[0].table), local[0].weight)
    assert names(client, prefix) == ["0"]


def test_a_model_on_the_meta_device_gets_an_initializer(converted):
    model = converted(nn.Sequential(nn.EmbeddingBag(10**12, 500, device="meta")))
    assert (type(model[0]), model[0].table.count()) == (EmbeddingBag, 0)
    assert 0.8 < model(tensor([[10**12 - 1]])).std() < 1.2


class Scaled(nn.Embedding):
    def forward(self, input):
        return 2 * super().forward(input)


def changed(change):
    module = nn.Embedding(ROWS, DIM, padding_idx=0)
    change(module)
    return module


def step_in_backward(module):
    _apply_optimizer_in_backward(torch.optim.SGD, module.parameters(), {"lr": 1})


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: nn.Embedding(ROWS, DIM, max_norm=1), "max_norm"),
        (lambda: nn.EmbeddingBag(ROWS, DIM, scale_grad_by_freq=True), "scale_grad_by_freq"),
        (lambda: nn.Embedding(ROWS, DIM).double(), "cannot store torch.float64"),
        (lambda: Scaled(ROWS, DIM), "Scaled has a forward of its own"),
        (lambda: changed(nn.utils.parametrizations.weight_norm), "parametrization"),
        (lambda: changed(lambda m: m.register_forward_hook(print)), "it has hooks"),
        (lambda: changed(lambda m: m.weight.register_hook(print)), "its weight has hooks"),
        (lambda: changed(step_in_backward), "steps in backward"),
        (lambda: changed(lambda m: nn.init.ones_(m.weight)), "row 0 is not"),
        (lambda: nn.Embedding(1, 20_000), "dim must be"),
    ],
)
def test_what_cannot_be_honoured_is_named_before_anything_changes(client, prefix, make, reason):
    model = nn.ModuleDict({"good": nn.Embedding(ROWS, DIM), "deep": nn.Sequential(make())})
    with refused("INVALID_ARGUMENT", f"module 'deep.0'.*{reason}"):
        convert(model, client, Job(), optimizer=SGD(1), prefix=prefix)
    assert (type(model["good"]), names(client, prefix)) == (nn.Embedding, [])


def test_bad_arguments(client, job, converted):
    tied = nn.Sequential(nn.Embedding(ROWS, DIM), nn.Linear(DIM, ROWS))
    tied[1].weight = tied[0].weight
    padded = nn.Sequential(nn.Embedding(ROWS, DIM), nn.EmbeddingBag(ROWS, DIM, padding_idx=0))
    padded[1].weight = padded[0].weight
    plain = copy.deepcopy(tied[:1])
    aliased = nn.Sequential(
        *(nn.Embedding.from_pretrained(plain[0].weight.data, False) for _ in "ab")
    )
    for call, message in [
        (lambda: convert(aliased, client, job), "module '1'.*shares memory with that of '0'"),
        (lambda: converted(plain, rounding="stochastik"), "rounding must be"),
        (lambda: converted(tied), "module '0'.*tied to 1.weight"),
        (lambda: converted(padded), "module '1'.*not its padding_idx"),
        (lambda: converted(nn.Linear(1, 1)), "no embedding"),
        (lambda: converted(plain[0], prefix=""), "give a prefix"),
        (lambda: converted(plain, torch.optim.SGD), "must be embedserve's"),
        (lambda: convert(plain, client, job), "needs an optimizer"),
        (lambda: convert(plain, job, client), "expected a Client"),
    ]:
        with refused("INVALID_ARGUMENT", message):
            call()
