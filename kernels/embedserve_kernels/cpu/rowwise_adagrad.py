"""Row-wise Adagrad as it is nearly always used, in a loop with nothing left to decide.

That is with float32 gradients, no scales, no weight decay, rounding to nearest, and a width that
is a multiple of `LANES`. The general loop in `optimizers` gives the same bytes.
"""

import numpy as np

from embedserve_kernels.cpu.formats import FLOAT32, Format
from embedserve_kernels.cpu.gradient_sums import LANES, Gradients, gradient_at, sum_gradients
from embedserve_kernels.cpu.intrinsics import opaque, prefetch, read_element, read_float
from embedserve_kernels.cpu.jit import inline
from embedserve_kernels.cpu.plan import END, Plan
from embedserve_kernels.cpu.simd import (
    load,
    no_peak,
    overflows,
    raise_peak,
    size_of,
    splat,
    store,
    sum_lanes,
)


@inline
def step_rowwise(
    form: Format,
    tables: tuple[int, int, int, int],
    plan: Plan,
    ahead: int,
    gradients: Gradients,
    scratch: int,
    lr: float,
    eps: float,
) -> bool:
    """`plan.rows` are indices, and `scratch` has room for one gradient. True on an overflow."""
    (table, states, width, state_bytes), size = tables, size_of(form)
    firsts, rows, last = plan.positions, plan.rows, len(plan.positions) - 1
    links = int(np.int64(plan.links.ctypes.data)) if len(plan.links) else 0
    overflowed, peak, zeros = False, no_peak(), splat(FLOAT32, 0.0, LANES)
    for step in range(len(firsts)):
        near, far = np.uint64(min(step + ahead, last)), np.uint64(min(step + 2 * ahead, last))
        row, soon = table + rows[step] * width * size, table + rows[near] * width * size
        prefetch(table + rows[far] * width * size)
        prefetch(states + rows[far] * state_bytes)
        first, coming = firsts[step], gradient_at(gradients, firsts[near], 4 * width)
        gradient = gradient_at(gradients, first, 4 * width)
        if links and read_element(links, first, 8) != END:
            sum_gradients(FLOAT32, gradients, width, first, links, firsts[near], scratch)
            gradient = scratch
        squares, column = zeros, 0
        while column < width:
            piece = load(FLOAT32, gradient + 4 * column, LANES)
            squares = squares + piece * piece
            prefetch(coming + 4 * column)
            prefetch(soon + (column + LANES) * size - 1)
            column = opaque(column + LANES)
        state = states + rows[step] * state_bytes
        total = read_float(state) + sum_lanes(squares) / np.float32(width)
        store(FLOAT32, state, splat(FLOAT32, total, 1))
        overflowed |= not total < np.inf
        rate, column = splat(FLOAT32, np.float32(lr) / (np.sqrt(total) + np.float32(eps)), LANES), 0
        while column < width:
            direction = zeros + load(FLOAT32, gradient + 4 * column, LANES)  # as a sum, from +0
            moved = load(form, row + column * size, LANES) - rate * direction
            store(form, row + column * size, moved)
            peak, column = raise_peak(peak, moved), opaque(column + LANES)
    return overflowed or overflows(form, peak)
