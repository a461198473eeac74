"""Folding updates into rows: `index_add_`, `index_reduce_` and `add_elements_`.

Updates are always folded in batch order. On a CPU that is also the fastest way, so both modes give
the same bytes.
"""

from typing import TypeAlias

from torch import Tensor

from embedserve_kernels.cpu.formats import FORMATS, Format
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
    Indices,
    index_at,
    indices_of,
    prefetch_row,
    rows_ahead,
    work_bytes,
)
from embedserve_kernels.cpu.simd import load, maximum, minimum, overflows, size_of, splat, store
from embedserve_kernels.cpu.threads import count_parts, run_parts

ADD, MEAN, MUL, MIN, MAX = range(5)
OPERATIONS = {"add": ADD, "mean": MEAN, "mul": MUL, "min": MIN, "max": MAX}

# Operation, alpha, whether the row itself is an operand.
Rule: TypeAlias = tuple[int, float, bool]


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
    batch = indices_of(indices)
    rule = (operation, float(alpha if form.is_float else _wrap_to_int32(int(alpha))), include_self)
    # A 32-bit row can hold its own running result. Any other must meet all its updates at once.
    grouped = not unique and (form.size_bytes < 4 or operation == MEAN or not include_self)
    parts = count_parts(work_bytes(before * batch[2], row_bytes))

    def fold_part(part: int) -> bool:
        positions, links = share(batch, row_bytes, part, parts), NO_LINKS
        if positions is None:
            return False
        if grouped:
            positions, links = group(batch, positions)
        table = target.data_ptr() - index_base * row_bytes
        sizes = (before, rows, width)
        return _fold(
            form, table, sizes, batch, positions, links, value_form, values.data_ptr(), rule
        )

    return any(run_parts(fold_part, parts))


def _wrap_to_int32(number: int) -> int:
    return (number + 2**31) % 2**32 - 2**31


@kernel
def _fold(
    form: Format,
    table: int,
    sizes: tuple[int, int, int],
    indices: Indices,
    positions: Positions,
    links: Positions,
    value_form: Format,
    values: int,
    rule: Rule,
) -> bool:
    before, rows, width = sizes
    row_bytes, value_bytes = width * size_of(form), width * size_of(value_form)
    count, ahead = count_positions(positions, indices), rows_ahead(row_bytes)
    overflowed = False
    for _ in range(before):
        for step in range(-ahead, count):
            if step + ahead < count:
                coming = position_at(positions, step + ahead)
                prefetch_row(table + index_at(indices, coming) * row_bytes, row_bytes)
            if step < 0:
                continue
            first = position_at(positions, step)
            row = table + index_at(indices, first) * row_bytes
            updates = (value_form, values, value_bytes, first)
            column = 0
            while column + 32 <= width:
                overflowed |= _fold_columns(form, row, column, 32, updates, links, rule)
                column += 32
            while column + 8 <= width:
                overflowed |= _fold_columns(form, row, column, 8, updates, links, rule)
                column += 8
            while column < width:
                overflowed |= _fold_columns(form, row, column, 1, updates, links, rule)
                column += 1
        table += rows * row_bytes
        values += indices[2] * value_bytes
    return overflowed


@inline
def _fold_columns(
    form: Format,
    row: int,
    column: int,
    lanes: int,
    updates: tuple[Format, int, int, int],
    links: Positions,
    rule: Rule,
) -> bool:
    """Fold a chain of updates into `lanes` columns of a row, which stay in registers meanwhile."""
    operation, alpha, include_self = rule
    value_form, values, value_bytes, position = updates
    row += column * size_of(form)
    values += column * size_of(value_form)
    total = load(form, row, lanes)
    operands = 1 if include_self else 0
    while position != END:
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
        position = links[position] if len(links) else END
    if operation == MEAN:
        total = total / splat(form, float(operands), lanes)
    store(form, row, total)
    overflowed: bool = overflows(form, total)
    return overflowed
