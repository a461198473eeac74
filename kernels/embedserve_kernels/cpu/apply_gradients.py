"""Summing each row's gradients, and taking one optimizer step for the row.

Nothing is fused and every sum has a fixed order, so the bytes do not depend on the host's vectors.
"""

from typing import TypeAlias, get_args

import numpy as np
from torch import Tensor

from embedserve_kernels.backend import Optimizer, Rule
from embedserve_kernels.cpu.formats import FLOAT32, FORMATS, Format
from embedserve_kernels.cpu.intrinsics import read_integer
from embedserve_kernels.cpu.jit import inline, kernel
from embedserve_kernels.cpu.plan import (
    END,
    NO_LINKS,
    Positions,
    count_positions,
    group,
    position_at,
    share,
)
from embedserve_kernels.cpu.rows import (
    ABSENT,
    Indices,
    address_of,
    index_at,
    indices_of,
    prefetch_row,
    rows_ahead,
    work_bytes,
)
from embedserve_kernels.cpu.simd import (
    load,
    load_one,
    overflows,
    size_of,
    splat,
    square_root,
    store,
    sum_lanes,
)
from embedserve_kernels.cpu.threads import count_parts, run_parts

SGD, ADAGRAD, ROWWISE_ADAGRAD, ADAM = range(4)
_KINDS = {name: code for code, name in enumerate(get_args(Optimizer))}

# A `Rule` with a number for its kind.
Settings: TypeAlias = tuple[int, float, float, float, float, float]
# The addresses of the gradients, their sources and their scales.
Updates: TypeAlias = tuple[int, int, int]
# The addresses of a row, its state and its summed gradient; its width.
Operands: TypeAlias = tuple[int, int, int, int]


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
) -> bool:
    batch, width = indices_of(indices), target.shape[1]
    if not batch[2] or not width:
        return False
    form, gradient_form = FORMATS[target.dtype], FORMATS[gradients.dtype]
    row_bytes, state_bytes = width * form.size_bytes, 4 * rule.state_width(width)
    settings = (_KINDS[rule.kind], *map(float, rule[1:]))
    parts = count_parts(work_bytes(batch[2], row_bytes + state_bytes))

    def apply_part(part: int) -> bool:
        positions, links = share(batch, row_bytes, part, parts), NO_LINKS
        if positions is None:
            return False
        if not unique:
            positions, links = group(batch, positions)
        tables = (target.data_ptr(), address_of(state), width, state_bytes)
        updates = (gradients.data_ptr(), address_of(sources), address_of(scales))
        total = np.empty(width, np.float32)
        return _apply(
            form, tables, batch, positions, links, gradient_form, updates, settings, total
        )

    return any(run_parts(apply_part, parts))


@kernel
def _apply(
    form: Format,
    tables: tuple[int, int, int, int],
    indices: Indices,
    positions: Positions,
    links: Positions,
    gradient_form: Format,
    updates: Updates,
    settings: Settings,
    scratch: np.ndarray,
) -> bool:
    table, states, width, state_bytes = tables
    row_bytes, total = width * size_of(form), np.int64(scratch.ctypes.data)
    count, ahead = count_positions(positions, indices), rows_ahead(row_bytes + state_bytes)
    overflowed = False
    for step in range(-ahead, count):
        if step + ahead < count:
            coming = index_at(indices, position_at(positions, step + ahead))
            prefetch_row(table + coming * row_bytes, row_bytes)
            prefetch_row(states + coming * state_bytes, state_bytes)
        if step < 0:
            continue
        first = position_at(positions, step)
        column = 0
        while column + 32 <= width:
            column = _sum_columns(gradient_form, updates, width, first, links, total, column, 32)
        while column + 8 <= width:
            column = _sum_columns(gradient_form, updates, width, first, links, total, column, 8)
        while column < width:
            column = _sum_columns(gradient_form, updates, width, first, links, total, column, 1)
        index = index_at(indices, first)
        operands = (table + index * row_bytes, states + index * state_bytes, total, width)
        overflowed |= _step(form, operands, settings)
    return overflowed


@inline
def _sum_columns(
    form: Format,
    updates: Updates,
    width: int,
    position: int,
    links: Positions,
    out: int,
    column: int,
    lanes: int,
) -> int:
    """Sum `lanes` columns of a chain of gradients, and give the next column."""
    gradients, sources, scales = updates
    total = splat(FLOAT32, 0.0, lanes)
    while position != END:
        source = position if sources == ABSENT else read_integer(sources + 8 * position, 8)
        gradient = load(form, gradients + (source * width + column) * size_of(form), lanes)
        if scales != ABSENT:
            gradient = load_one(FLOAT32, scales + 4 * position, lanes) * gradient
        total = total + gradient
        position = links[position] if len(links) else END
    store(FLOAT32, out + 4 * column, total)
    return column + lanes


@inline
def _step(form: Format, operands: Operands, settings: Settings) -> bool:
    kind, rate, weight_decay, eps, beta1, beta2 = settings
    _, state, total, width = operands
    whole, correction, overflowed = width & -8, 1.0, False
    if weight_decay != 0:
        for column in range(0, whole, 8):
            _decay_columns(form, operands, weight_decay, column, 8)
        for column in range(whole, width):
            _decay_columns(form, operands, weight_decay, column, 1)
    if kind == ROWWISE_ADAGRAD:
        squares = _accumulate(state, _sum_of_squares(total, width) / np.float32(width))
        rate = np.float32(rate) / (np.sqrt(squares) + np.float32(eps))
        overflowed = not np.isfinite(squares)
    elif kind == ADAM:
        steps = int(_accumulate(state + 8 * width, np.float32(1)))
        rate, correction = rate / (1 - _power(beta1, steps)), 1 / np.sqrt(1 - _power(beta2, steps))
    for column in range(0, whole, 8):
        overflowed |= _step_columns(form, operands, settings, rate, correction, column, 8)
    for column in range(whole, width):
        overflowed |= _step_columns(form, operands, settings, rate, correction, column, 1)
    return overflowed


@inline
def _decay_columns(
    form: Format, operands: Operands, weight_decay: float, column: int, lanes: int
) -> None:
    row, _, total, _ = operands
    decay = splat(FLOAT32, weight_decay, lanes) * load(form, row + column * size_of(form), lanes)
    store(FLOAT32, total + 4 * column, load(FLOAT32, total + 4 * column, lanes) + decay)


@inline
def _step_columns(
    form: Format,
    operands: Operands,
    settings: Settings,
    rate: float,
    correction: float,
    column: int,
    lanes: int,
) -> bool:
    kind, _, _, eps, beta1, beta2 = settings
    row, state, total, width = operands
    row, state = row + column * size_of(form), state + 4 * column
    direction = gradient = load(FLOAT32, total + 4 * column, lanes)
    overflowed = False
    if kind == ADAGRAD or kind == ADAM:  # noqa: SIM109 (a tuple would be searched in a loop)
        if kind == ADAM:
            direction = load(FLOAT32, state, lanes)
            direction = direction + splat(FLOAT32, 1 - beta1, lanes) * (gradient - direction)
            store(FLOAT32, state, direction)
            state += 4 * width
            kept = splat(FLOAT32, beta2, lanes) * load(FLOAT32, state, lanes)
            squares = kept + splat(FLOAT32, 1 - beta2, lanes) * gradient * gradient
        else:
            squares = load(FLOAT32, state, lanes) + gradient * gradient
        store(FLOAT32, state, squares)
        overflowed = overflows(FLOAT32, squares)
        size = square_root(squares) * splat(FLOAT32, correction, lanes)
        direction = direction / (size + splat(FLOAT32, eps, lanes))
    stepped = load(form, row, lanes) - splat(FLOAT32, rate, lanes) * direction
    store(form, row, stepped)
    overflowed |= overflows(form, stepped)
    return overflowed


@inline
def _sum_of_squares(address: int, count: int) -> np.float32:
    whole, squares = count & -8, splat(FLOAT32, 0.0, 8)
    for column in range(0, whole, 8):
        piece = load(FLOAT32, address + 4 * column, 8)
        squares = squares + piece * piece
    total: np.float32 = sum_lanes(squares)
    for column in range(whole, count):
        element = load(FLOAT32, address + 4 * column, 1)
        total += sum_lanes(element * element)
    return total


@inline
def _accumulate(address: int, amount: np.float32) -> np.float32:
    """Add to the float32 at `address`, and give its new value."""
    total: np.float32 = sum_lanes(load(FLOAT32, address, 1)) + amount
    store(FLOAT32, address, splat(FLOAT32, total, 1))
    return total


@inline
def _power(base: float, exponent: int) -> float:
    """By squaring: the last bit of `pow` differs between C libraries."""
    power = 1.0
    while exponent > 0:
        power *= base if exponent & 1 else 1.0
        base, exponent = base * base, exponent >> 1
    return power
