"""The public optimizer step."""

import numbers
from typing import get_args

import torch
from torch import Tensor

from embedserve_kernels.arguments import (
    FLOATS,
    INDEX_DTYPES,
    Writing,
    as_int64,
    check_dtype,
    check_per_index,
    check_range,
    check_rank,
    check_shape,
    check_tensors,
    is_on_cpu,
)
from embedserve_kernels.backend import Optimizer, Rounding, Rule
from embedserve_kernels.dispatch import backend_for, shortcuts

_KINDS, _ROUNDINGS = get_args(Optimizer), get_args(Rounding)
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
    _check_rule(rule)
    is_usual = rule.kind != "sgd" and rule.rounding == "nearest" and scales is None and keys is None
    operands = (target, state, indices, gradients, rule, sources, unique)
    if is_usual and is_on_cpu(target) and shortcuts().apply_gradients_(*operands):
        return target
    check_tensors(target=target, indices=indices, gradients=gradients)
    backend = backend_for(target.device)
    check_dtype("target", target, FLOATS)
    check_dtype("indices", indices, INDEX_DTYPES)
    check_dtype("gradients", gradients, (target.dtype, torch.float32))
    check_rank("target", target, 2)
    check_rank("indices", indices, 1)
    check_rank("gradients", gradients, 2)
    if rule.rounding == "stochastic" and target.dtype == torch.float32:
        raise ValueError("stochastic rounding is for float16 and bfloat16, and target is float32")
    _check_state(state, target, rule)
    rows, width = target.shape
    check_range(indices, rows)
    count = indices.numel() if sources is None else gradients.shape[0]
    check_shape("gradients", gradients, (count, width))
    if sources is not None:
        check_per_index("sources", sources, INDEX_DTYPES, indices)
        check_range(sources, count, name="sources")
        sources = as_int64(sources)
    if scales is not None:
        check_per_index("scales", scales, (torch.float32,), indices)
    if keys is not None:
        check_per_index("keys", keys, INDEX_DTYPES, indices)
        keys = as_int64(keys)
    options = {"sources": sources, "scales": scales, "keys": keys}
    given = {name: tensor for name, tensor in options.items() if tensor is not None}

    def step(table: Tensor, state: Tensor | None, inputs: list[Tensor]) -> None:
        named = dict(zip(given, inputs[2:], strict=True))
        sources, scales, keys = map(named.get, options)
        operands = (table, state, inputs[0], inputs[1], rule)
        backend.apply_gradients_(
            *operands, sources=sources, scales=scales, unique=unique, keys=keys
        )

    with Writing(target, indices, gradients, *given.values()) as (table, *inputs):
        if state is None:
            step(table, None, inputs)
        else:
            with Writing(state, *inputs) as (state, *inputs):
                if -state.nbytes < state.data_ptr() - table.data_ptr() < table.nbytes:
                    raise ValueError("state and target share memory")
                step(table, state, inputs)
    return target


def _check_rule(rule: Rule) -> None:
    if not isinstance(rule, Rule):
        raise TypeError(f"rule must be a Rule, got {type(rule).__name__}")
    if rule.kind not in _KINDS:
        raise ValueError(f"rule.kind must be one of {_KINDS}, got {rule.kind!r}")
    for name, (least, limit) in _RANGES.items():
        value = getattr(rule, name)
        if not isinstance(value, (float, int, numbers.Real)):
            raise TypeError(f"rule.{name} must be a real number, got {type(value).__name__}")
        if not least <= float(value) < limit:
            raise ValueError(f"rule.{name} must be in [{least:.2g}, {limit:.2g}), got {value}")
    if rule.rounding not in _ROUNDINGS:
        raise ValueError(f"rule.rounding must be one of {_ROUNDINGS}, got {rule.rounding!r}")
    if not isinstance(rule.seed, (int, numbers.Integral)):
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
