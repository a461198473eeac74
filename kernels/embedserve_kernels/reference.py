"""What the operators mean, written to be read: one update at a time, sharing no code with a kernel.

It is slow. Tensors of any device are worked on as copies on the host.
"""

from collections import defaultdict
from functools import reduce as fold
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from embedserve_kernels.backend import SCORE_BLOCK, Reduction, Rule

Array = NDArray[Any]

_COMBINE: dict[str, Any] = {
    "mul": np.multiply,
    "mean": np.add,
    "min": lambda kept, new: np.where((new < kept) | np.isnan(new), new, kept),
    "max": lambda kept, new: np.where((new > kept) | np.isnan(new), new, kept),
}


class ReferenceBackend:
    """A `Backend` that is always deterministic."""

    name = "reference"

    def warm_up(self) -> None:
        """There is nothing to compile."""

    @np.errstate(all="ignore")
    def index_add_(
        self,
        target: Tensor,
        indices: Tensor,
        values: Tensor,
        *,
        alpha: float = 1,
        deterministic: bool = False,
        unique: bool = False,
    ) -> bool:
        scale = np.array(alpha).astype(np.float32 if target.is_floating_point() else np.int32)
        updates, overflowed = _widen(values), False
        for index, positions in _positions_by_index(indices).items():
            row = _widen(target[..., index, :])
            for position in positions:
                row += scale * updates[..., position, :]
            overflowed |= _round_into(target[..., index, :], row)
        return overflowed

    @np.errstate(all="ignore")
    def index_reduce_(
        self,
        target: Tensor,
        indices: Tensor,
        values: Tensor,
        reduce: Reduction,
        *,
        include_self: bool = True,
        deterministic: bool = False,
        unique: bool = False,
    ) -> bool:
        updates, overflowed = _widen(values), False
        for index, positions in _positions_by_index(indices).items():
            operands = [_widen(target[index])] if include_self else []
            operands += [updates[position] for position in positions]
            row = fold(_COMBINE[reduce], operands)
            if reduce == "mean":
                row = row / np.float32(len(operands))
            overflowed |= _round_into(target[index], row)
        return overflowed

    def scatter_rows_(
        self, target: Tensor, indices: Tensor, values: Tensor, *, unique: bool = False
    ) -> None:
        for position, index in enumerate(indices.tolist()):
            as_bits(target)[index] = as_bits(values)[position]

    def gather_rows(self, source: Tensor, indices: Tensor, out: Tensor) -> None:
        for position, index in enumerate(indices.tolist()):
            as_bits(out)[position] = as_bits(source)[index]

    def scatter_elements_(
        self, target: Tensor, indices: Tensor, values: Tensor, *, index_base: int = 0
    ) -> None:
        self.scatter_rows_(target, indices - index_base, values)

    def add_elements_(
        self,
        target: Tensor,
        indices: Tensor,
        values: Tensor,
        *,
        index_base: int = 0,
        alpha: float = 1,
        deterministic: bool = False,
    ) -> bool:
        return self.index_add_(target[:, None], indices - index_base, values[:, None], alpha=alpha)

    def masked_scatter_(self, target: Tensor, mask: Tensor, source: Tensor) -> None:
        self.scatter_rows_(target, mask.nonzero()[:, 0], source)

    def gather_elements(self, source: Tensor, indices: Tensor, out: Tensor) -> None:
        for (before, position, after), index in np.ndenumerate(indices.cpu().numpy()):
            as_bits(out)[before, position, after] = as_bits(source)[before, index, after]

    @np.errstate(all="ignore")
    def gather_matmul_scatter(
        self,
        a: Tensor,
        b: Tensor,
        indices: Tensor,
        out: Tensor,
        *,
        unique: bool = False,
        zero: bool = False,
    ) -> None:
        if zero:
            out.zero_()
        matrix = _widen(b)
        for index in indices.tolist():
            _round_into(out[index], (_widen(a[index])[:, None] * matrix).sum(axis=0))

    def transform_rows_(self, target: Tensor, indices: Tensor, matrix: Tensor) -> None:
        self.gather_matmul_scatter(target.clone(), matrix, indices, target)

    @np.errstate(all="ignore")
    def score_rows(
        self,
        source: Tensor,
        queries: Tensor,
        scores: Tensor,
        peaks: Tensor,
        *,
        normalize: bool = False,
    ) -> None:
        found = np.full(scores.shape, -np.inf, np.float32)
        for index, row in enumerate(_widen(source).astype(np.float64)):
            length = np.linalg.norm(row) if normalize and row.any() else 1
            found[index // SCORE_BLOCK, :, index % SCORE_BLOCK] = _widen(queries) @ row / length
        found[~np.isfinite(found)] = -np.inf
        _round_into(scores, found)
        _round_into(peaks, found.max(axis=2))

    def count_nonfinite_rows(self, source: Tensor, indices: Tensor) -> int:
        return sum(not source[index].isfinite().all() for index in indices.tolist())

    @np.errstate(all="ignore")
    def pool_rows(
        self,
        source: Tensor,
        indices: Tensor,
        offsets: Tensor,
        out: Tensor,
        *,
        weights: Tensor | None = None,
    ) -> None:
        terms = _scaled(source[indices], weights)
        for bag, (start, stop) in enumerate(pairwise(offsets.tolist())):
            _round_into(out[bag], _sum_in_order(terms[start:stop]))

    @np.errstate(all="ignore")
    def apply_gradients_(
        self,
        target: Tensor,
        state: Tensor | None,
        indices: Tensor,
        gradients: Tensor,
        rule: Rule,
        *,
        sources: Tensor | None = None,
        scales: Tensor | None = None,
        unique: bool = False,
        deterministic: bool = True,
        keys: Tensor | None = None,
    ) -> bool:
        terms = _scaled(gradients if sources is None else gradients[sources], scales)
        state = target.new_empty(len(target), 0) if state is None else state
        overflowed = False
        for index, positions in _positions_by_index(indices).items():
            row, kept = _widen(target[index]), _widen(state[index])
            gradient = _sum_in_order(terms[positions])
            if rule.weight_decay:
                gradient += rule.weight_decay * row
            is_stochastic = rule.rounding == "stochastic"
            row -= rule.lr * _direction(rule, gradient, kept[:-1] if is_stochastic else kept)
            if is_stochastic:
                kept[-1] = kept[-1] + 1 if 0 <= kept[-1] < 2**24 else 1
                key = index if keys is None else int(keys[positions[0]])
                draws = _draws(int(rule.seed), key, int(kept[-1]), len(row))
                row = _round_by_draws(row, draws, torch.finfo(target.dtype))
            overflowed |= _round_into(target[index], row) | _round_into(state[index], kept)
        return overflowed


def _direction(rule: Rule, gradient: Array, state: Array) -> Array:
    """What the learning rate multiplies. Advances `state`."""
    if rule.kind == "sgd":
        return gradient
    if rule.kind == "adam":
        first, second = np.split(state[:-1], 2)
        first += (1 - rule.beta1) * (gradient - first)
        second[:] = rule.beta2 * second + (1 - rule.beta2) * gradient * gradient
        state[-1] += 1
        gradient = first / (1 - rule.beta1 ** float(state[-1]))
        squares = second / (1 - rule.beta2 ** float(state[-1]))
    else:
        state += gradient**2 if rule.kind == "adagrad" else np.mean(gradient**2)
        squares = state
    direction: Array = gradient / (np.sqrt(squares) + rule.eps)
    return direction


def _draws(seed: int, key: int, count: int, width: int) -> Array:
    """A number in [0, 1) for each column."""
    stream = np.zeros(1, np.uint32)
    for word in (seed, seed >> 32, key, key >> 32, count):
        stream = _mix(stream ^ np.uint32(word % 2**32))
    words = _mix(stream + np.arange(width, dtype=np.uint32) * np.uint32(0x9E37_79B9))
    return np.asarray(words / 2.0**32)


def _mix(words: Array) -> Array:
    words = (words ^ words >> 16) * np.uint32(0x85EB_CA6B)
    words = (words ^ words >> 13) * np.uint32(0xC2B2_AE35)
    return np.asarray(words ^ words >> 16)


def _round_by_draws(row: Array, draws: Array, half: torch.finfo) -> Array:
    """Away from zero if the draw and the fraction of a last place add up to one; else towards."""
    size = np.abs(row).astype(np.float64)
    last_place = np.ldexp(half.eps, np.frexp(np.maximum(size, half.tiny))[1] - 1)
    fractions = half.eps * 2**23  # float32 has so many numbers to one last place
    places = np.rint(size / last_place * fractions) / fractions
    rounded = np.copysign(np.floor(places + draws) * last_place, row)
    return np.where(size < half.max, rounded, row).astype(np.float32)


def _scaled(rows: Tensor, scales: Tensor | None) -> Array:
    return _widen(rows) if scales is None else _widen(scales)[:, None] * _widen(rows)


def _sum_in_order(rows: Array) -> Array:
    return fold(np.add, rows, np.zeros(rows.shape[1], np.float32))


def as_bits(tensor: Tensor) -> Tensor:
    """The same memory as integers, which no copy or comparison can mistake."""
    return tensor.view(torch.int16 if tensor.element_size() == 2 else torch.int32)


def _positions_by_index(indices: Tensor) -> dict[int, list[int]]:
    positions = defaultdict(list)
    for position, index in enumerate(indices.tolist()):
        positions[index].append(position)
    return positions


def _widen(tensor: Tensor) -> Array:
    """A float32 or int32 copy."""
    host = tensor.cpu()
    return (host.float() if host.is_floating_point() else host).numpy().copy()


def _round_into(target: Tensor, wide: Array) -> bool:
    """Store `wide`, and say whether that left a NaN or an infinity."""
    rounded = torch.from_numpy(wide).to(target.dtype)
    target.copy_(rounded)
    return not rounded.isfinite().all()
