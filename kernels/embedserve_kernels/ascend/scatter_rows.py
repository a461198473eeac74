"""`target[indices[i]] = values[i]`; of equal indices the last wins."""

import triton.language as tl
from torch import Tensor

from .chips import Chip
from .groups import group, is_tail, load_keys
from .language import (
    INDEX_BLOCK,
    element,
    extent,
    load_row,
    load_tile,
    my_columns,
    my_share,
    row_of,
    store_row,
)
from .launch import bits, tile_kernel
from .scatter_elements import scatter_elements_
from .tiles import is_narrow, plan_rows


@tile_kernel
def scatter_unique_rows(
    target: tl.tensor,
    indices: tl.tensor,
    values: tl.tensor,
    count: tl.int64,
    width: tl.int64,
    row_parts: tl.int64,
    column_parts: tl.int64,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    begin, end = my_share(count, row_parts)
    column_begin, column_end = my_columns(width, column_parts)
    for column in range(column_begin, column_end, COLUMNS):
        columns = extent(column, column_end, COLUMNS)
        for first in range(begin, end, ROWS):
            rows = extent(first, end, ROWS)
            tile = load_tile(values + first * width + column, width, rows, columns, ROWS, COLUMNS)
            block = load_row(indices + first, rows, ROWS)
            for i in range(rows):
                row = target + element(block, i) * width + column
                store_row(row, columns, row_of(tile, i))


@tile_kernel
def scatter_tail_rows(
    target: tl.tensor,
    keys: tl.tensor,
    order: tl.tensor,
    values: tl.tensor,
    count: tl.int64,
    width: tl.int64,
    row_parts: tl.int64,
    column_parts: tl.int64,
    COLUMNS: tl.constexpr,
) -> None:
    """Only the last update of each group is read or written, so groups may span cores."""
    begin, end = my_share(count, row_parts)
    column_begin, column_end = my_columns(width, column_parts)
    for first in range(begin, end, INDEX_BLOCK):
        rows = extent(first, end, INDEX_BLOCK)
        places = load_row(order + first, rows, INDEX_BLOCK)
        block, following = load_keys(keys, first, rows, count, INDEX_BLOCK)
        for i in range(rows):
            if is_tail(block, following, i, rows):
                winner = values + element(places, i) * width
                row = target + element(block, i) * width
                for column in range(column_begin, column_end, COLUMNS):
                    columns = extent(column, column_end, COLUMNS)
                    store_row(row + column, columns, load_row(winner + column, columns, COLUMNS))


def scatter_rows_(
    chip: Chip, target: Tensor, indices: Tensor, values: Tensor, *, unique: bool
) -> None:
    count, width = values.shape
    if is_narrow(width):
        scatter_elements_(chip, target, indices, values, unique=unique)
        return
    target, values = bits(target), bits(values)
    plan = plan_rows(chip, count, width, target.element_size())
    layout = (count, width, plan.row_parts, plan.column_parts)
    if unique:
        scatter_unique_rows.launch(
            plan.cores, target, indices, values, *layout, ROWS=plan.rows, COLUMNS=plan.columns
        )
    else:
        keys, order, _ = group(indices)
        scatter_tail_rows.launch(
            plan.cores, target, keys, order, values, *layout, COLUMNS=plan.columns
        )
