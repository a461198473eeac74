from typing import get_args

import pytest
import torch
from torch.nn.functional import embedding_bag

from embedserve_kernels import Optimizer, Rule, apply_gradients_, conformance
from embedserve_kernels.arguments import FLOATS
from embedserve_kernels.cpu import CpuBackend, threads
from embedserve_kernels.reference import ReferenceBackend

every_kind = pytest.mark.parametrize("kind", get_args(Optimizer))
both_backends = pytest.mark.parametrize(
    "backend", [CpuBackend(), ReferenceBackend()], ids=lambda backend: backend.name
)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def new_state(table, rule):
    return None if rule.kind == "sgd" else torch.zeros(len(table), rule.state_width(table.shape[1]))


def torch_optimizer(rule, rows):
    options = {"lr": rule.lr, "weight_decay": rule.weight_decay}
    if rule.kind == "sgd":
        return torch.optim.SGD(rows, **options)
    if rule.kind == "adagrad":
        return torch.optim.Adagrad(rows, eps=rule.eps, **options)
    return torch.optim.Adam(rows, eps=rule.eps, betas=(rule.beta1, rule.beta2), **options)


@both_backends
@pytest.mark.parametrize("weight_decay", [0, 0.1])
@pytest.mark.parametrize("kind", ["sgd", "adagrad", "adam"])
def test_each_row_follows_torch_optim(backend, kind, weight_decay):
    """torch skips a parameter with no gradient, so with one a row it is lazy too."""
    rule, table = Rule(kind, 0.05, weight_decay, eps=1e-3, beta1=0.7), torch.randn(9, 37)
    state, rows = new_state(table, rule), [row.clone().requires_grad_() for row in table]
    optimizer = torch_optimizer(rule, rows)
    for _ in range(30):
        indices, gradients = torch.randint(8, (6,)), torch.randn(6, 37)
        assert not backend.apply_gradients_(table, state, indices, gradients, rule)
        optimizer.zero_grad()
        torch.stack([rows[index] for index in indices]).backward(gradients)
        optimizer.step()
    torch.testing.assert_close(table, torch.stack(rows).detach())
    names = {"sgd": [], "adagrad": ["sum"], "adam": ["exp_avg", "exp_avg_sq", "step"]}[kind]
    for index in range(8 if names else 0):
        kept = [optimizer.state[rows[index]][name].view(-1) for name in names]
        torch.testing.assert_close(state[index], torch.cat(kept))


@both_backends
def test_rowwise_adagrad_by_hand(backend):
    table, state = torch.tensor([[2.0, 4.0]]), torch.tensor([[11.0]])
    gradients, rule = torch.tensor([[1.0, 2.0], [-1.0, 3.0]]), Rule("rowwise_adagrad", 2, 0.5, 2)
    backend.apply_gradients_(table, state, torch.tensor([0, 0]), gradients, rule)
    # The gradient is (1, 7), its mean square 25, and the rate 2 / (6 + 2).
    assert (table.tolist(), state.tolist()) == ([[1.75, 2.25]], [[36]])


def test_sources_and_scales_are_the_backward_of_a_weighted_pool():
    table, indices, weights = torch.randn(7, 5), torch.randint(7, (12,)), torch.randn(12)
    learned, gradients = table.clone().requires_grad_(), torch.randn(4, 5)
    sums = embedding_bag(
        indices.view(4, 3), learned, mode="sum", per_sample_weights=weights.view(4, 3)
    )
    sums.backward(gradients)
    bags = torch.arange(12, dtype=torch.int32) // 3
    apply_gradients_(table, None, indices, gradients, Rule("sgd", 1), sources=bags, scales=weights)
    torch.testing.assert_close(table, learned.detach() - learned.grad)


@every_kind
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(("count", "width"), [(3000, 70), (12, 16_384)])
def test_large_batches_give_the_same_bits_on_any_threads(monkeypatch, kind, dtype, count, width):
    rule, start = Rule(kind, 0.1, 0.01, eps=0.01), torch.randn(count // 2, width).to(dtype)
    indices, gradients = torch.randint(len(start), (count,)), torch.randn(count, width).to(dtype)
    scales, results = torch.rand(count), []
    monkeypatch.setattr(threads, "BYTES_PER_THREAD", 1)
    for backend, parts in ((CpuBackend(), 1), (CpuBackend(), 3), (ReferenceBackend(), 1)):
        monkeypatch.setattr(torch, "get_num_threads", lambda parts=parts: parts)
        table, state = start.clone(), new_state(start, rule)
        backend.apply_gradients_(table, state, indices, gradients, rule, scales=scales)
        results.append((table, state))
    alone, split, expected = results
    torch.testing.assert_close(split, alone, rtol=0, atol=0)
    torch.testing.assert_close(alone, expected)


@pytest.mark.parametrize("column", [0, 16])
def test_an_overflow_in_rounding_is_reported(column):
    table, gradients = torch.full((1, 17), 65504.0).half(), torch.zeros(1, 17)
    for gradient, overflows in ((-15, False), (-16, True)):
        gradients[0, column] = gradient
        arguments = (table, None, torch.tensor([0]), gradients, Rule("sgd", 1))
        assert CpuBackend().apply_gradients_(*arguments) == overflows == table.isinf().any()


def test_rows_and_state_may_be_columns_of_one_tensor():
    both, rule = torch.rand(6, 8), Rule("adagrad", 0.1)
    indices, gradients = torch.tensor([4, 1, 4]), torch.randn(3, 4)
    table, state = both[:, :4].clone(), both[:, 4:].clone()
    assert apply_gradients_(table, state, indices, gradients, rule) is table
    apply_gradients_(both[:, :4], both[:, 4:], indices, gradients, rule)
    assert torch.equal(both, torch.cat((table, state), dim=1))


SHARED = torch.zeros(5, 2)


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"target": torch.ones(4, 2).int()}, TypeError, "target must be torch.float32 or"),
        ({"indices": torch.tensor([0, -1, 1])}, IndexError, r"indices\[1\] is -1"),
        ({"gradients": torch.ones(2, 2)}, ValueError, r"gradients must have shape \(3, 2\)"),
        ({"gradients": torch.ones(3, 2).half()}, TypeError, "gradients must be torch.float32"),
        ({"state": None}, ValueError, r"adagrad needs state: .* shape \(4, 2\)"),
        ({"state": torch.zeros(4, 2).half()}, TypeError, "state must be torch.float32"),
        ({"state": torch.zeros(1, 2).expand(4, 2)}, ValueError, "may share memory"),
        ({"target": SHARED[1:], "state": SHARED[:4]}, ValueError, "state and target share memory"),
        ({"rule": Rule("adam", 1)}, ValueError, r"state must have shape \(4, 5\)"),
        ({"rule": Rule("sgd", 1)}, ValueError, "sgd keeps no state"),
        ({"rule": "adagrad"}, TypeError, "rule must be a Rule"),
        ({"rule": Rule("lion", 1)}, ValueError, "rule.kind must be one of"),
        ({"rule": Rule("adagrad", "1")}, TypeError, "rule.lr must be a real number"),
        ({"rule": Rule("adagrad", torch.nan)}, ValueError, "rule.lr must be in"),
        ({"rule": Rule("adagrad", 1, eps=0)}, ValueError, "rule.eps must be in"),
        ({"rule": Rule("adagrad", 1, beta2=1)}, ValueError, r"rule.beta2 must be in \[0, 1\)"),
        ({"sources": torch.tensor([0, 1, 3])}, IndexError, r"sources\[2\] is 3"),
        ({"sources": torch.tensor([0])}, ValueError, r"sources must have shape \(3,\)"),
        ({"scales": torch.ones(3).double()}, TypeError, "scales must be torch.float32"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(change, error, words):
    good = {"target": torch.zeros(4, 2), "state": torch.zeros(4, 2), "rule": Rule("adagrad", 1)}
    arguments = good | {"indices": torch.arange(3), "gradients": torch.ones(3, 2)} | change
    before = arguments["target"].clone()
    with pytest.raises(error, match=words):
        apply_gradients_(**arguments)
    assert torch.equal(arguments["target"], before)


class StepsForEveryUpdate(ReferenceBackend):
    def apply_gradients_(self, target, state, indices, gradients, rule, **options):
        for index, gradient in zip(indices, gradients, strict=True):
            super().apply_gradients_(target, state, index[None], gradient[None], rule)
        return True


class IgnoresEps(ReferenceBackend):
    def apply_gradients_(self, rule, **arguments):
        return super().apply_gradients_(rule=rule._replace(eps=1e-8), **arguments)


class PoolsBackwards(ReferenceBackend):
    def pool_rows(self, source, indices, offsets, out, weights):
        bounds, flipped = len(indices) - offsets.flip(0), torch.empty_like(out)
        super().pool_rows(source, indices.flip(0), bounds, flipped, weights=weights.flip(0))
        out.copy_(flipped.flip(0))


@pytest.mark.parametrize(
    ("backend", "name"),
    [(StepsForEveryUpdate(), "kind="), (IgnoresEps(), "ada"), (PoolsBackwards(), "pool_rows")],
)
def test_the_start_up_check_catches(backend, name):
    chosen = [case for case in conformance.cases(quick=True) if name in case.name]
    assert chosen
    for case in chosen:
        with pytest.raises(conformance.ConformanceError, match="elements are wrong"):
            case.run(backend, torch.device("cpu"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("in_bags", [False, True])
def test_row_wise_adagrads_own_loop_gives_the_general_loops_bytes(dtype, in_bags):
    """Scales of 1 change no number, but only the general loop takes them."""
    random, rule = torch.Generator().manual_seed(0), Rule("rowwise_adagrad", lr=0.1)
    start, gradients = (torch.randn(200, 48, generator=random) for _ in range(2))
    start[:, 0] = gradients[:, 0] = -0.0
    indices = torch.randint(200, (200,), generator=random)
    sources, results = torch.arange(200) // 7 if in_bags else None, []
    for scales in (None, torch.ones(200)):
        table, state = start.to(dtype, copy=True), start[:, 1:2].abs()
        operands = (table, state, indices, gradients, rule)
        apply_gradients_(*operands, sources=sources, scales=scales)
        results.append([tensor.view(torch.uint8).numpy().tobytes() for tensor in (table, state)])
        assert not torch.equal(table, start.to(dtype))
    assert results[0] == results[1]
