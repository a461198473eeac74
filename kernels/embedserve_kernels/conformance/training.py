"""What is checked of pooling and of optimizer steps."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from embedserve_kernels.backend import Optimizer, Rule
from embedserve_kernels.conformance.checks import ROWS, Setting
from embedserve_kernels.conformance.trial import FLOAT32_ROUNDOFF, Trial
from embedserve_kernels.reference import ReferenceBackend, as_bits

_WRITTEN = ("out", "target", "state")
_STEP_COUNTS = (0, 1, 6, 100, 5000, 2**24)
_ROUNDING_COUNTS = (*_STEP_COUNTS, 2**24 - 1, -3, 1e30, 2.5)


def pool_rows(trial: Trial, on: Setting, weighted: bool) -> None:
    source, indices = trial.numbers(on.dtype, ROWS, on.width), on.indices(trial)
    source[:, 0] = -0.0  # a sum starts from +0
    # Empty bags come first, last and in between; the longest is more than a tile.
    offsets = torch.tensor([0, 0, 1, 4, 4, 23, 31, 43, 43]).clamp(max=len(indices))
    arguments = {
        "source": source,
        "indices": indices,
        "offsets": offsets,
        "out": trial.bits(torch.float32, len(offsets) - 1, on.width),
        "weights": trial.numbers(torch.float32, len(indices)) if weighted else None,
    }
    got, expected = (_call(t, "pool_rows", arguments) for t in (trial, _on_reference(trial)))
    trial.expect_bits(got["out"], expected["out"])


def apply_gradients(
    trial: Trial, on: Setting, kind: Optimizer, pooled: bool = False, decay: float = 0
) -> None:
    """With `pooled`, a few float32 gradients are shared and scaled."""
    arguments = _step(trial, on, Rule(kind, lr=0.3, weight_decay=decay, eps=0.01, beta1=0.8))
    if pooled:
        count = len(arguments["indices"])
        arguments["gradients"] = trial.numbers(torch.float32, 5, on.width)
        arguments["sources"] = torch.from_numpy(trial.random.integers(0, 5, count))
        arguments["scales"] = trial.numbers(torch.float32, count)
    got = _call(trial, "apply_gradients_", arguments | {"unique": on.unique})
    unrounded = arguments | {"target": arguments["target"].float()}
    exact = _call(_on_reference(trial), "apply_gradients_", unrounded)
    touched = torch.zeros(ROWS, 1).index_fill_(0, arguments["indices"].long(), 1)
    for name in got.keys() & _WRITTEN:
        error = 64 * FLOAT32_ROUNDOFF * touched * (1 + exact[name].abs())
        if name == "state" and kind == "adam":
            error[:, -1] = 0
        trial.expect_near(got[name], exact[name], error)


def a_step_ignores_its_company(trial: Trial, on: Setting, kind: Optimizer) -> None:
    """Merged beforehand, reversed and among fewer rows, a gradient must give the same bits."""
    arguments = _step(trial, on, Rule(kind, lr=0.3, weight_decay=0.1))
    indices, gradients = arguments["indices"], arguments["gradients"]
    together = _call(trial, "apply_gradients_", arguments)
    sums = np.zeros((ROWS, on.width), np.float32)
    np.add.at(sums, indices.numpy(), gradients.float().numpy())
    few = indices.unique().flip(0)[::2].long().contiguous()
    merged = {"indices": few, "gradients": torch.from_numpy(sums), "unique": True}
    merged |= {"sources": few, "scales": torch.ones(len(few))}
    apart = _call(trial, "apply_gradients_", arguments | merged)
    for name in together.keys() & _WRITTEN:
        trial.expect_bits(apart[name][few], together[name][few])


def a_step_reports_overflow(trial: Trial, on: Setting, kind: Optimizer) -> None:
    """SGD overflows in the row, the others in the state."""
    arguments = _step(trial, on, Rule(kind, lr=1e10))
    arguments["gradients"] = torch.zeros_like(arguments["gradients"], dtype=torch.float32)
    arguments["gradients"][-1, -1] = 1e30
    if kind != "sgd":
        arguments["rule"] = Rule(kind, lr=0.1)
    got = _call(trial, "apply_gradients_", arguments)
    trial.require(not got.get("state", got["target"]).isfinite().all(), "nothing overflowed")
    trial.require(got["returned"], "a step overflowed, but the results were said to be finite")


def stochastic_steps(trial: Trial, on: Setting, kind: Optimizer, keyed: bool = True) -> None:
    """The draws are defined, so an exact step gives the reference's bits, at any magnitude."""
    rule = Rule(kind, lr=2**-6, eps=0.01, rounding="stochastic", seed=2**63 + on.width)
    arguments: dict[str, Any] = _step(trial, on, rule) | {"unique": on.unique}
    arguments["state"][:, -1] = torch.from_numpy(trial.random.choice(_ROUNDING_COUNTS, ROWS))
    if keyed:
        keys = torch.from_numpy(trial.random.integers(-(2**63), 2**63, ROWS))
        arguments["keys"] = keys[arguments["indices"]]
    if kind == "sgd":
        # From float16's subnormals to the type's largest number, of which some steps overflow.
        largest = torch.finfo(on.dtype).max
        sizes = torch.from_numpy(trial.random.choice([2**-22, 2**-14, 1, largest], on.width))
        arguments["target"] = (arguments["target"] * sizes).clamp(-largest, largest).to(on.dtype)
        arguments["gradients"] = (arguments["gradients"] * sizes / 64).float()
    got, expected = (_call(t, "apply_gradients_", arguments) for t in (trial, _on_reference(trial)))
    trial.expect_bits(got["state"][:, -1], expected["state"][:, -1])
    if kind == "sgd":
        trial.expect_bits(got["target"], expected["target"])
    else:  # a step that differs in float32's last place may, rarely, fall on the draw's other side
        differing = (got["target"] != expected["target"]).sum()
        trial.require(bool(differing <= 2), f"{differing} elements were rounded the other way")
        error = 64 * FLOAT32_ROUNDOFF * (1 + expected["state"][:, :-1].abs())
        trial.expect_near(got["state"][:, :-1], expected["state"][:, :-1], error)


def _step(trial: Trial, on: Setting, rule: Rule) -> dict[str, Any]:
    """Arguments for a table in mid-training, of which every fourth row is new."""
    target, indices, gradients = on.operands(trial, float32_values=False)
    state = trial.numbers(torch.float32, ROWS, rule.state_width(on.width)).abs()
    if rule.kind == "adam":
        state[:, 2 * on.width] = torch.from_numpy(trial.random.choice(_STEP_COUNTS, ROWS))
    state[::4] = 0
    return {
        "target": target,
        "state": state if state.numel() else None,
        "indices": indices,
        "gradients": gradients,
        "rule": rule,
    }


def _on_reference(trial: Trial) -> Trial:
    return Trial(trial.name, ReferenceBackend(), torch.device("cpu"), trial.random)


def _call(trial: Trial, operator: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """Run an operator on copies. Gives the tensors by name, and what it "returned"."""
    copies = dict(zip(arguments, trial.on_device(*arguments.values()), strict=True))
    returned = getattr(trial.backend, operator)(**copies)
    tensors = {name: copy.cpu() for name, copy in copies.items() if isinstance(copy, Tensor)}
    for name in tensors.keys() - _WRITTEN:
        intact = torch.equal(as_bits(tensors[name]), as_bits(arguments[name]))
        trial.require(intact, f"{operator} changed {name}")
    return tensors | {"returned": returned}
