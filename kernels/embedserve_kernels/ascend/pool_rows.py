"""`out[b]` = the sum of `weights[i] * source[indices[i]]` over bag b, which one core owns."""

import triton.language as tl
from torch import Tensor

from .chips import Chip
from .language import (
    INDEX_BLOCK,
    element,
    extent,
    load_row,
    my_columns,
    my_share,
    row_of,
    store_row,
    widen,
    with_row,
)
from .launch import device_function, tile_kernel
from .tiles import plan_bags


@device_function
def sum_bag(
    start: tl.tensor,
    width: tl.tensor,
    indices: tl.tensor,
    weights: tl.tensor,
    weighted: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    columns: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Weighting and adding are separate loops, so that the compiler cannot fuse them."""
    total = tl.zeros((COLUMNS,), tl.float32)
    for first in range(begin, end, ROWS):
        rows = extent(first, end, ROWS)
        terms = tl.zeros((ROWS, COLUMNS), tl.float32)
        block = load_row(indices + first, rows, ROWS)
        factors = tl.full((ROWS,), 1, tl.float32)
        if weighted != 0:
            factors = load_row(weights + first, rows, ROWS)
        for i in range(rows):
            row = load_row(start + element(block, i) * width, columns, COLUMNS)
            terms = with_row(terms, i, widen(row) * element(factors, i))
        for i in range(rows):
            total += row_of(terms, i)
    return total


@tile_kernel
def pool_bags(
    source: tl.tensor,
    indices: tl.tensor,
    weights: tl.tensor,
    weighted: tl.int32,
    offsets: tl.tensor,
    out: tl.tensor,
    bags: tl.int64,
    width: tl.int64,
    row_parts: tl.int64,
    column_parts: tl.int64,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    first_bag, last_bag = my_share(bags, row_parts)
    column_begin, column_end = my_columns(width, column_parts)
    for column in range(column_begin, column_end, COLUMNS):
        columns = extent(column, column_end, COLUMNS)
        # A block's last offset only ends a bag, so the next block starts with it.
        for first in range(first_bag, last_bag, INDEX_BLOCK - 1):
            count = extent(first, last_bag, INDEX_BLOCK - 1)
            bounds = load_row(offsets + first, count + 1, INDEX_BLOCK)
            for i in range(count):
                total = sum_bag(
                    source + column,
                    width,
                    indices,
                    weights,
                    weighted,
                    element(bounds, i),
                    element(bounds, i + 1),
                    columns,
                    ROWS,
                    COLUMNS,
                )
                store_row(out + (first + i) * width + column, columns, total)


def pool_rows(
    chip: Chip,
    source: Tensor,
    indices: Tensor,
    offsets: Tensor,
    out: Tensor,
    weights: Tensor | None,
) -> None:
    bags, width = out.shape
    plan = plan_bags(chip, bags, width)
    pool_bags.launch(
        plan.cores,
        source,
        indices.long(),
        out if weights is None else weights,  # unread, but the kernel needs a pointer
        int(weights is not None),
        offsets,
        out,
        bags,
        width,
        plan.row_parts,
        plan.column_parts,
        ROWS=plan.rows,
        COLUMNS=plan.columns,
    )
