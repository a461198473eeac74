"""Folding updates into rows: `index_add_`, `index_reduce_` and `add_elements_`.

Updates are always folded in batch order. On a CPU that is also the fastest way, so both modes give
the same bytes.
"""

from typing import TypeAlias

import numpy as np
from torch import Tensor

from embedserve_kernels.cpu.formats import FORMATS, Format
from embedserve_kernels.cpu.indices import Indices, indices_of
from embedserve_kernels.cpu.intrinsics import (
    LINE_BYTES,
    SEQUENCE_AHEAD_BYTES,
    prefetch,
    read_integer,
)
from embedserve_kernels.cpu.jit import inline, kernel, shared
from embedserve_kernels.cpu.plan import END, make_plan, work_bytes
from embedserve_kernels.cpu.simd import (
    Vector,
    load,
    maximum,
    minimum,
    no_peak,
    overflows,
    raise_peak,
    size_of,
    splat,
    store,
)
from embedserve_kernels.cpu.threads import count_parts, run_parts

ADD, MEAN, MUL, MIN, MAX = range(5)
OPERATIONS = {"add": ADD, "mean": MEAN, "mul": MUL, "min": MIN, "max": MAX}

# Operation, alpha, whether the row itself is an operand.
Rule: TypeAlias = tuple[int, float, bool]
# Their format, their address, the bytes in each, the first one's position, and the address of the
# links from there on, or 0 if it is the only one.
Updates: TypeAlias = tuple[Format, int, int, int, int]


def fold_(
    target: Tensor,
    indices: Tensor,
    values: Tensor,
    operation: int,
    *,
    alpha: float = 1,
    include_self: bool = True,
    unique: bool = False,
    index_base: int = 0,
) -> bool:
    """`target` is (rows,), (rows, width) or (before, rows, width). True if a result overflowed."""
    if not values.numel():
        return False
    shape = target.shape
    before, rows, width = (1, shape[0], 1) if len(shape) == 1 else (1, *shape)[-3:]
    form, value_form = FORMATS[target.dtype], FORMATS[values.dtype]
    row_bytes = width * form.size_bytes
    rule = (operation, float(alpha if form.is_float else _wrap_to_int32(int(alpha))), include_self)
    # A 32-bit row can hold its own running result. Any other must meet all its updates at once.
    grouped = not unique and (form.size_bytes < 4 or operation == MEAN or not include_self)
    parts = count_parts(work_bytes(before * indices.numel(), row_bytes))

    def fold_part(part: int) -> bool:
        table, updates = target.data_ptr() - index_base * row_bytes, values.data_ptr()
        sizes, share = (before, rows, width), (part, parts, grouped)
        return fold_rows(form, table, sizes, indices_of(indices), share, value_form, updates, rule)

    return any(run_parts(fold_part, parts))


def _wrap_to_int32(number: int) -> int:
    return (number + 2**31) % 2**32 - 2**31


@kernel
def fold_rows(
    form: Format,
    table: int,
    sizes: tuple[int, int, int],
    indices: Indices,
    share: tuple[int, int, bool],
    value_form: Format,
    values: int,
    rule: Rule,
) -> bool:
    (before, rows, width), (part, parts, grouped) = sizes, share
    row_bytes, value_bytes = width * size_of(form), width * size_of(value_form)
    plan = make_plan(table, row_bytes, indices, part, parts, grouped)
    links = int(np.int64(plan.links.ctypes.data)) if grouped else 0
    peak = no_peak()
    for slab in range(before):
        offset, slab_values = slab * rows * row_bytes, values + slab * indices[2] * value_bytes
        for step in range(len(plan.positions)):
            prefetch(plan.later[step] + offset)
            row, soon = plan.rows[step] + offset, plan.soon[step] + offset
            first = plan.positions[step]
            if rule[0] == ADD and not (grouped and read_integer(links + 8 * first, 8) != END):
                value = slab_values + first * value_bytes
                peak = _add_row(form, row, soon, width, value_form, value, rule[1], peak)
            else:
                updates = (value_form, slab_values, value_bytes, first, links)
                peak = _fold_row(form, row, soon, width, updates, rule, peak)
    overflowed: bool = overflows(form, peak)
    return overflowed


@inline
def _add_row(
    form: Format,
    row: int,
    soon: int,
    width: int,
    value_form: Format,
    value: int,
    alpha: float,
    peak: Vector,
) -> Vector:
    """The common case, one addition, with nothing left to decide."""
    size, value_size = size_of(form), size_of(value_form)
    end, ahead = row + width * size, soon - row - 1
    while size == 2 and row + LINE_BYTES <= end:
        peak = raise_peak(peak, _add_columns(form, row, value_form, value, alpha, 32))
        row, value = row + LINE_BYTES, value + 32 * value_size
        prefetch(row + ahead)
        prefetch(value + SEQUENCE_AHEAD_BYTES)
    while row + 16 * size <= end:
        peak = raise_peak(peak, _add_columns(form, row, value_form, value, alpha, 16))
        row, value = row + 16 * size, value + 16 * value_size
        prefetch(row + ahead)
        prefetch(value + SEQUENCE_AHEAD_BYTES)
    if row == end:
        return peak
    prefetch(end + ahead)
    while row + 4 * size <= end:
        peak = raise_peak(peak, _add_columns(form, row, value_form, value, alpha, 4))
        row, value = row + 4 * size, value + 4 * value_size
    while row < end:
        peak = raise_peak(peak, _add_columns(form, row, value_form, value, alpha, 1))
        row, value = row + size, value + value_size
    return peak


@inline
def _add_columns(
    form: Format, row: int, value_form: Format, value: int, alpha: float, lanes: int
) -> Vector:
    total = load(form, row, lanes) + splat(form, alpha, lanes) * load(value_form, value, lanes)
    store(form, row, total)
    return total


@shared
def _fold_row(
    form: Format, row: int, soon: int, width: int, updates: Updates, rule: Rule, peak: Vector
) -> Vector:
    size, column = size_of(form), 0
    for offset in range(width * size - 1, 0, -LINE_BYTES):
        prefetch(soon + offset)
    while column + 32 <= width:
        peak = raise_peak(peak, _fold_columns(form, row, column, 32, updates, rule))
        column += 32
    while column + 8 <= width:
        peak = raise_peak(peak, _fold_columns(form, row, column, 8, updates, rule))
        column += 8
    while column < width:
        peak = raise_peak(peak, _fold_columns(form, row, column, 1, updates, rule))
        column += 1
    return peak


@inline
def _fold_columns(
    form: Format, row: int, column: int, lanes: int, updates: Updates, rule: Rule
) -> Vector:
    """Fold a chain of updates into `lanes` columns of a row, which stay in registers meanwhile."""
    operation, alpha, include_self = rule
    value_form, values, value_bytes, position, links = updates
    row += column * size_of(form)
    values += column * size_of(value_form)
    total = load(form, row, lanes)
    operands = 1 if include_self else 0
    while True:
        value = load(value_form, values + position * value_bytes, lanes)
        if operands == 0:
            total = value
        elif operation <= MEAN:
            total = total + splat(form, alpha, lanes) * value
        elif operation == MUL:
            total = total * value
        else:
            total = minimum(total, value) if operation == MIN else maximum(total, value)
        operands += 1
        position = read_integer(links + 8 * position, 8) if links else END
        if position == END:
            break
    if operation == MEAN:
        total = total / splat(form, float(operands), lanes)
    store(form, row, total)
    return total
