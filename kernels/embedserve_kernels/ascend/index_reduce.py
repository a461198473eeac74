"""Fold `values[i]` into `target[indices[i]]` by product, minimum, maximum or mean.

There is one path, the deterministic one: the chip has no atomic product or mean, and its atomic
minimum and maximum do not keep the earlier operand of a tie.
"""

from typing import get_args

import torch
import triton.language as tl
from torch import Tensor

from ..backend import Reduction
from .chips import Chip
from .divide import divide
from .groups import group, is_tail, load_keys, load_order, my_groups
from .language import element, extent, gather_tile, load_row, my_columns, row_of, store_row, widen
from .launch import device_function, tile_kernel
from .tiles import plan_rows

# The reduction is an argument, not a constant: a scalar branch is nothing beside a row's transfer,
# and there are a quarter as many kernels to compile.
_CODES = {name: code for code, name in enumerate(get_args(Reduction))}
MUL = tl.constexpr(_CODES["mul"])
MIN = tl.constexpr(_CODES["min"])
MAX = tl.constexpr(_CODES["max"])
MEAN = tl.constexpr(_CODES["mean"])


@device_function
def combine(total: tl.tensor, update: tl.tensor, reduction: tl.tensor) -> tl.tensor:
    """A NaN, the one value that differs from itself, survives a minimum or maximum."""
    if reduction == MUL:
        total = total * update
    elif reduction == MIN:
        total = tl.where((update < total) | (update != update), update, total)
    elif reduction == MAX:
        total = tl.where((update > total) | (update != update), update, total)
    else:
        total = total + update
    return total


@device_function
def finish(total: tl.tensor, operands: tl.tensor, reduction: tl.tensor) -> tl.tensor:
    if total.dtype.is_floating():  # noqa: SIM102 (one test is the compiler's, one the core's)
        if reduction == MEAN:
            total = divide(total, operands)
    return total


@tile_kernel
def reduce_groups(
    target: tl.tensor,
    keys: tl.tensor,
    order: tl.tensor,
    search_steps: tl.int64,
    values: tl.tensor,
    reduction: tl.int32,
    include_self: tl.int32,
    count: tl.int64,
    width: tl.int64,
    row_parts: tl.int64,
    column_parts: tl.int64,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    begin, end = my_groups(keys, count, search_steps, row_parts)
    column_begin, column_end = my_columns(width, column_parts)
    for column in range(column_begin, column_end, COLUMNS):
        columns = extent(column, column_end, COLUMNS)
        total = widen(tl.zeros((COLUMNS,), target.dtype.element_ty))
        operands = 0
        for first in range(begin, end, ROWS):
            rows = extent(first, end, ROWS)
            places = load_order(order, first, rows, search_steps, ROWS)
            block, following = load_keys(keys, first, rows, count, ROWS)
            updates = widen(gather_tile(values + column, width, places, rows, columns, COLUMNS))
            for i in range(rows):
                row = target + element(block, i) * width + column
                if (operands == 0) & (include_self != 0):
                    total = widen(load_row(row, columns, COLUMNS))
                    operands = 1
                update = row_of(updates, i)
                total = update if operands == 0 else combine(total, update, reduction)
                operands += 1
                if is_tail(block, following, i, rows):
                    store_row(row, columns, finish(total, operands, reduction))
                    operands = 0


def index_reduce_(
    chip: Chip,
    target: Tensor,
    indices: Tensor,
    values: Tensor,
    reduce: Reduction,
    *,
    include_self: bool,
    unique: bool,
) -> None:
    count, width = values.shape
    plan = plan_rows(chip, count, width, torch.float32.itemsize)
    reduce_groups.launch(
        plan.cores,
        target,
        *group(indices, unique=unique),
        values,
        _CODES[reduce],
        int(include_self),
        count,
        width,
        plan.row_parts,
        plan.column_parts,
        ROWS=plan.rows,
        COLUMNS=plan.columns,
    )
