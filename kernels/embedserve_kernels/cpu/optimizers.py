"""One optimizer step for each row that a batch names.

Nothing is fused and every sum has a fixed order, so the bytes do not depend on the host's vectors.
"""

from typing import TypeAlias, get_args

import numpy as np

from embedserve_kernels.backend import Optimizer, Rule
from embedserve_kernels.cpu.formats import FLOAT32, Format
from embedserve_kernels.cpu.gradient_sums import LANES, Gradients, sum_gradients
from embedserve_kernels.cpu.indices import Indices, index_at
from embedserve_kernels.cpu.intrinsics import LINE_BYTES, prefetch, read_element, read_float
from embedserve_kernels.cpu.jit import inline, kernel
from embedserve_kernels.cpu.plan import make_plan
from embedserve_kernels.cpu.rounding import round_by_draws, stream_of
from embedserve_kernels.cpu.rowwise_adagrad import step_rowwise
from embedserve_kernels.cpu.simd import (
    Vector,
    load,
    no_peak,
    overflows,
    raise_peak,
    size_of,
    splat,
    square_root,
    store,
    sum_lanes,
)
from embedserve_kernels.rounding import COUNT_LIMIT

SGD, ADAGRAD, ROWWISE_ADAGRAD, ADAM = range(4)
_KINDS = get_args(Optimizer)
_LINES_AHEAD = 80

# A `Rule` with a number for its kind.
Settings: TypeAlias = tuple[int, float, float, float, float, float]
# The addresses of the rows and of their states; elements in a row; bytes in a state.
Tables: TypeAlias = tuple[int, int, int, int]
# Whether to round stochastically; the address of the updates' int64 keys, or 0; the mixed seed.
Draws: TypeAlias = tuple[bool, int, int]


def settings_of(rule: Rule) -> Settings:
    kind, lr, decay, eps, beta1, beta2, *_ = rule
    return _KINDS.index(kind), float(lr), float(decay), float(eps), float(beta1), float(beta2)


@kernel
def step_rows(
    form: Format,
    tables: Tables,
    indices: Indices,
    share: tuple[int, int, bool],
    gradients: Gradients,
    settings: Settings,
    draws: Draws,
) -> bool:
    """Step the rows of a thread's `share`, as `make_plan` takes it. True if a result overflowed.

    A row's gradients are summed just before its step, so that this too is done while later rows
    are on their way from memory.
    """
    (table, states, width, state_bytes), (part, parts, grouped) = tables, share
    row_bytes, whole, decay = width * size_of(form), width & -LANES, settings[2]
    plan = make_plan(0, row_bytes, indices, part, parts, grouped)
    firsts, rows, last = plan.positions, plan.rows, len(plan.positions) - 1
    for step in range(len(firsts)):
        rows[step] = index_at(indices, firsts[step])
    links = int(np.int64(plan.links.ctypes.data)) if grouped else 0
    memory = np.empty(4 * width + LINE_BYTES, np.uint8)
    gradient = (int(np.int64(memory.ctypes.data)) + LINE_BYTES) & -LINE_BYTES
    ahead = 1 + _LINES_AHEAD // (2 + (row_bytes + state_bytes) // LINE_BYTES)
    for step in range(min(2 * ahead, len(firsts))):  # which may be most of a small batch
        prefetch(table + rows[step] * row_bytes)
        if settings[0] != SGD:
            prefetch(states + rows[step] * state_bytes)
    is_plain = gradients[1] == 4 and not (gradients[3] or decay or draws[0] or whole < width)
    if settings[0] == ROWWISE_ADAGRAD and is_plain:
        lr, eps = settings[1], settings[3]
        overflowed = step_rowwise(form, tables, plan, ahead, gradients, gradient, lr, eps)
        memory[0] = 0  # keeps the memory alive until here
        return overflowed
    overflowed, peak = False, no_peak()
    for step in range(len(firsts)):
        near, far = np.uint64(min(step + ahead, last)), np.uint64(min(step + 2 * ahead, last))
        index, coming, later, first = rows[step], rows[near], rows[far], firsts[step]
        row, soon = table + index * row_bytes, table + coming * row_bytes
        # The first lines of a still later row and state get their addresses translated early.
        prefetch(table + later * row_bytes)
        if size_of(form) == 4 or gradients[1] == 4:
            sum_gradients(FLOAT32, gradients, width, first, links, firsts[near], gradient)
        else:
            sum_gradients(form, gradients, width, first, links, firsts[near], gradient)
        if decay != 0:
            for column in range(0, whole, LANES):
                _decay(form, row, gradient, decay, column, LANES)
            for column in range(whole, width):
                _decay(form, row, gradient, decay, column, 1)
        rate = settings[1]
        if settings[0] != SGD:
            state, state_soon = states + index * state_bytes, states + coming * state_bytes
            prefetch(states + later * state_bytes)
            rate, state_overflowed = _adapt(state, state_soon, gradient, width, settings)
            overflowed |= state_overflowed
        if size_of(form) == 2 and draws[0]:
            prefetch(states + (coming + 1) * state_bytes - 4)
            steps = _count_step(states + (index + 1) * state_bytes - 4)
            key = read_element(draws[1], first, 8) if draws[1] else index
            stream = stream_of(draws[2], key, steps)
            for column in range(0, whole, LANES):
                prefetch(soon + (column + LANES) * size_of(form) - 1)
                peak = _move_by_draws(form, row, gradient, rate, stream, column, LANES, peak)
            for column in range(whole, width):
                peak = _move_by_draws(form, row, gradient, rate, stream, column, 1, peak)
        else:
            for column in range(0, whole, LANES):
                prefetch(soon + (column + LANES) * size_of(form) - 1)
                peak = _move(form, row, gradient, rate, column, LANES, peak)
            for column in range(whole, width):
                peak = _move(form, row, gradient, rate, column, 1, peak)
        if whole < width:
            prefetch(soon + row_bytes - 1)
    memory[0] = 0  # as above
    return overflowed or overflows(form, peak)


@inline
def _decay(form: Format, row: int, gradient: int, decay: float, column: int, lanes: int) -> None:
    pull = splat(FLOAT32, decay, lanes) * load(form, row + column * size_of(form), lanes)
    store(FLOAT32, gradient + 4 * column, load(FLOAT32, gradient + 4 * column, lanes) + pull)


@inline
def _move(
    form: Format, row: int, direction: int, rate: float, column: int, lanes: int, peak: Vector
) -> Vector:
    moved = _moved(form, row, direction, rate, column, lanes)
    store(form, row + column * size_of(form), moved)
    return raise_peak(peak, moved)


@inline
def _move_by_draws(
    form: Format,
    row: int,
    direction: int,
    rate: float,
    stream: int,
    column: int,
    lanes: int,
    peak: Vector,
) -> Vector:
    moved = _moved(form, row, direction, rate, column, lanes)
    store(form, row + column * size_of(form), round_by_draws(form, moved, stream, column))
    return raise_peak(peak, moved)


@inline
def _moved(form: Format, row: int, direction: int, rate: float, column: int, lanes: int) -> Vector:
    change = splat(FLOAT32, rate, lanes) * load(FLOAT32, direction + 4 * column, lanes)
    return load(form, row + column * size_of(form), lanes) - change


@inline
def _count_step(address: int) -> int:
    earlier = read_float(address)
    count = earlier + np.float32(1) if 0 <= earlier < COUNT_LIMIT else np.float32(1)
    store(FLOAT32, address, splat(FLOAT32, np.float64(count), 1))
    return int(count)


@inline
def _adapt(
    state: int, soon: int, gradient: int, width: int, settings: Settings
) -> tuple[float, bool]:
    """Advance a row's state, and turn its gradient into the direction to move against.

    Gives the rate to move at, and whether the state overflowed. Prefetches the state at `soon`.
    """
    kind, rate, _, eps, beta1, beta2 = settings
    if kind == ROWWISE_ADAGRAD:
        squares = _accumulate(state, _sum_of_squares(gradient, width) / np.float32(width))
        return float(np.float32(rate) / (np.sqrt(squares) + np.float32(eps))), not squares < np.inf
    whole, correction, overflowed = width & -LANES, 1.0, False
    if kind == ADAM:
        prefetch(soon + 8 * width)
        steps = int(_accumulate(state + 8 * width, np.float32(1)))
        rate, correction = rate / (1 - _power(beta1, steps)), 1 / np.sqrt(1 - _power(beta2, steps))
    for at in range(0, 4 * whole, 4 * LANES):
        prefetch(soon + at + LINE_BYTES - 1)
        if kind == ADAM:
            prefetch(soon + at + 4 * width + LINE_BYTES - 1)
        overflowed |= _adapt_columns(state + at, gradient + at, width, settings, correction, LANES)
    for at in range(4 * whole, 4 * width, 4):
        prefetch(soon + at)
        overflowed |= _adapt_columns(state + at, gradient + at, width, settings, correction, 1)
    return rate, overflowed


@inline
def _adapt_columns(
    state: int, place: int, width: int, settings: Settings, correction: float, lanes: int
) -> bool:
    kind, _, _, eps, beta1, beta2 = settings
    direction = gradient = load(FLOAT32, place, lanes)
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
    size = square_root(squares) * splat(FLOAT32, correction, lanes) + splat(FLOAT32, eps, lanes)
    store(FLOAT32, place, direction / size)
    overflowed: bool = overflows(FLOAT32, squares)
    return overflowed


@inline
def _sum_of_squares(address: int, count: int) -> np.float32:
    whole, squares = count & -LANES, splat(FLOAT32, 0.0, LANES)
    for column in range(0, whole, LANES):
        piece = load(FLOAT32, address + 4 * column, LANES)
        squares = squares + piece * piece
    total: np.float32 = sum_lanes(squares)
    for column in range(whole, count):
        element = read_float(address + 4 * column)
        total += element * element
    return total


@inline
def _accumulate(address: int, amount: np.float32) -> np.float32:
    """Add to the float32 at `address`, and give its new value."""
    total: np.float32 = read_float(address) + amount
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
