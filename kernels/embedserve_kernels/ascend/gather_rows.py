"""`out[i] = source[indices[i]]`."""

import triton.language as tl
from torch import Tensor

from .chips import Chip
from .gather_elements import gather_elements
from .language import extent, gather_tile, load_row, my_columns, my_share
from .launch import bits, tile_kernel
from .tiles import is_narrow, plan_rows


@tile_kernel
def gather_row_tiles(
    source: tl.tensor,
    indices: tl.tensor,
    out: tl.tensor,
    count: tl.int64,
    width: tl.int64,
    row_parts: tl.int64,
    column_parts: tl.int64,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One load a row, and one 2-D store a tile."""
    begin, end = my_share(count, row_parts)
    column_begin, column_end = my_columns(width, column_parts)
    down = tl.arange(0, ROWS)[:, None]
    across = tl.arange(0, COLUMNS)[None, :]
    for column in range(column_begin, column_end, COLUMNS):
        columns = extent(column, column_end, COLUMNS)
        for first in range(begin, end, ROWS):
            rows = extent(first, end, ROWS)
            block = load_row(indices + first, rows, ROWS)
            tile = gather_tile(source + column, width, block, rows, columns, COLUMNS)
            start = out + first * width + column
            tl.store(start + down * width + across, tile, mask=(down < rows) & (across < columns))


def gather_rows(chip: Chip, source: Tensor, indices: Tensor, out: Tensor) -> None:
    count, width = out.shape
    if is_narrow(width):
        gather_elements(chip, source[None], indices[None, :, None], out[None])
        return
    plan = plan_rows(chip, count, width, out.element_size())
    gather_row_tiles.launch(
        plan.cores,
        bits(source),
        indices,
        bits(out),
        count,
        width,
        plan.row_parts,
        plan.column_parts,
        ROWS=plan.rows,
        COLUMNS=plan.columns,
    )
