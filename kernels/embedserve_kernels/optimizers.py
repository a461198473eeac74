"""The public optimizer step."""

import numbers
from contextlib import ExitStack
from typing import get_args

import torch
from torch import Tensor

from embedserve_kernels.arguments import (
    FLOATS,
    INDEX_DTYPES,
    Writing,
    check_dtype,
    check_per_index,
    check_range,
    check_rank,
    check_shape,
    check_tensors,
)
from embedserve_kernels.backend import Optimizer, Rounding, Rule
from embedserve_kernels.dispatch import backend_for

_FLOAT32 = torch.finfo(torch.float32)
# Each setting's least value, and the first that is too large. An eps that is zero in float32 would
# turn a zero gradient into a NaN.
_RANGES = {
    "lr": (0, _FLOAT32.max),
    "weight_decay": (0, _FLOAT32.max),
    "eps": (_FLOAT32.tiny, _FLOAT32.max),
    "beta1": (0, 1),
    "beta2": (0, 1),
}


def apply_gradients_(
    target: Tensor,
    state: Tensor | None,
    indices: Tensor,
    gradients: Tensor,
    rule: Rule,
    *,
    sources: Tensor | None = None,
    scales: Tensor | None = None,
    unique: bool = False,
    keys: Tensor | None = None,
) -> Tensor:
    """Sum each row's gradients in batch order, and take one step of `rule` for it.

    Update i adds `scales[i] * gradients[sources[i]]` to the gradient of row `indices[i]`; by
    default, `gradients[i]`. `state` starts as float32 zeros of shape
    (rows, `rule.state_width(width)`), and is None for SGD that rounds to nearest. `unique`
    promises, unchecked, that no index repeats. Returns `target`.

    With stochastic rounding, row `indices[i]` draws as `keys[i]`, by default its index. Give keys
    where a row's index may change; equal indices must have equal keys.
    """
    check_tensors(target=target, indices=indices, gradients=gradients)
    backend = backend_for(target.device)
    check_dtype("target", target, FLOATS)
    check_dtype("indices", indices, INDEX_DTYPES)
    check_dtype("gradients", gradients, (target.dtype, torch.float32))
    check_rank("target", target, 2)
    check_rank("indices", indices, 1)
    check_rank("gradients", gradients, 2)
    _check_rule(rule)
    _check_rounding(rule, target)
    _check_state(state, target, rule)
    rows, width = target.shape
    check_range(indices, rows)
    count = indices.numel() if sources is None else len(gradients)
    check_shape("gradients", gradients, (count, width))
    # Optional inputs are small, so they are simply copied out of harm's way.
    if sources is not None:
        check_per_index("sources", sources, INDEX_DTYPES, indices)
        check_range(sources, count, name="sources")
        sources = sources.to(torch.int64, copy=True).contiguous()
    if scales is not None:
        check_per_index("scales", scales, (torch.float32,), indices)
        scales = scales.clone().contiguous()
    if keys is not None:
        check_per_index("keys", keys, INDEX_DTYPES, indices)
        keys = keys.to(torch.int64, copy=True).contiguous()
    with ExitStack() as stack:
        table, indices, gradients = stack.enter_context(Writing(target, indices, gradients))
        if state is not None:
            state, indices, gradients = stack.enter_context(Writing(state, indices, gradients))
            if -state.nbytes < state.data_ptr() - table.data_ptr() < table.nbytes:
                raise ValueError("state and target share memory")
        operands = (table, state, indices, gradients, rule)
        backend.apply_gradients_(
            *operands, sources=sources, scales=scales, unique=unique, keys=keys
        )
    return target


def _check_rule(rule: Rule) -> None:
    if not isinstance(rule, Rule):
        raise TypeError(f"rule must be a Rule, got {type(rule).__name__}")
    if rule.kind not in get_args(Optimizer):
        raise ValueError(f"rule.kind must be one of {get_args(Optimizer)}, got {rule.kind!r}")
    for name, (least, limit) in _RANGES.items():
        value = getattr(rule, name)
        if not isinstance(value, numbers.Real):
            raise TypeError(f"rule.{name} must be a real number, got {type(value).__name__}")
        if not least <= float(value) < limit:
            raise ValueError(f"rule.{name} must be in [{least:.2g}, {limit:.2g}), got {value}")


def _check_rounding(rule: Rule, target: Tensor) -> None:
    if rule.rounding not in (known := get_args(Rounding)):
        raise ValueError(f"rule.rounding must be one of {known}, got {rule.rounding!r}")
    if rule.rounding == "stochastic" and target.dtype == torch.float32:
        raise ValueError("stochastic rounding is for float16 and bfloat16, and target is float32")
    if not isinstance(rule.seed, numbers.Integral):
        raise TypeError(f"rule.seed must be an integer, got {type(rule.seed).__name__}")
    if not 0 <= int(rule.seed) < 2**64:
        raise ValueError(f"rule.seed must be in [0, 2**64), got {rule.seed}")


def _check_state(state: Tensor | None, target: Tensor, rule: Rule) -> None:
    if rule.kind == "sgd" and rule.rounding == "nearest":
        if state is not None:
            raise ValueError("sgd keeps no state: pass None")
        return
    shape = (target.shape[0], rule.state_width(target.shape[1]))
    if state is None:
        who = "stochastic rounding" if rule.kind == "sgd" else rule.kind
        raise ValueError(f"{who} needs state: start from float32 zeros of shape {shape}")
    check_tensors(target=target, state=state)
    check_dtype("state", state, (torch.float32,))
    check_shape("state", state, shape)
