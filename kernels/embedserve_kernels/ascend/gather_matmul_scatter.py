"""`out[indices] = a[indices] @ b` in one launch: vector cores move rows, cube cores multiply."""

import triton.language as tl
from torch import Tensor

from .chips import Chip
from .groups import is_tail
from .language import extent, gather_tile, load_tile, row_of, share, store_row
from .launch import tile_kernel
from .tiles import plan_matmul


@tile_kernel
def multiply_rows(
    a: tl.tensor,
    b: tl.tensor,
    keys: tl.tensor,
    out: tl.tensor,
    count: tl.int64,
    k: tl.int64,
    n: tl.int64,
    row_parts: tl.int64,
    column_parts: tl.int64,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    RESIDENT: tl.constexpr,
) -> None:
    """Neither the gathered rows nor their product leaves the chip. Equal keys are neighbours."""
    core = tl.program_id(0)
    begin, end = share(count, core, row_parts)
    tile_begin, tile_end = share((n + COLUMNS - 1) // COLUMNS, core // row_parts, column_parts)
    for first in range(begin, end, ROWS):
        rows = extent(first, end, ROWS)
        if RESIDENT:
            whole_rows = gather_tile(a, k, keys + first, rows, k.to(tl.int32), ROWS, DEPTH)
        for column in range(tile_begin * COLUMNS, tile_end * COLUMNS, COLUMNS):
            columns = extent(column, n, COLUMNS)
            # A resident tile makes one pass of this loop. It stays a loop because the compiler
            # drops the zero padding of `b` from a lone product, and stale bytes may be NaNs.
            product = tl.zeros((ROWS, COLUMNS), tl.float32)
            for inner in range(0, k, DEPTH):
                depth = extent(inner, k, DEPTH)
                if RESIDENT:
                    left = whole_rows
                else:
                    left = gather_tile(a + inner, k, keys + first, rows, depth, ROWS, DEPTH)
                right = load_tile(b + inner * n + column, n, depth, columns, DEPTH, COLUMNS)
                product = tl.dot(left, right, product, input_precision="ieee")
            rounded = product.to(out.dtype.element_ty)
            for i in range(rows):
                key = tl.load(keys + first + i)
                if is_tail(keys, first + i, key, count):
                    store_row(out + key * n + column, columns, row_of(rounded, i))


def gather_matmul_scatter(
    chip: Chip, a: Tensor, b: Tensor, indices: Tensor, out: Tensor, *, unique: bool
) -> None:
    k, n = b.shape
    plan = plan_matmul(chip, len(indices), k, n, a.element_size())
    keys = indices if unique else indices.sort().values
    multiply_rows.launch(
        plan.cores,
        a,
        b,
        keys,
        out,
        len(keys),
        k,
        n,
        plan.row_parts,
        plan.column_parts,
        ROWS=plan.rows,
        COLUMNS=plan.columns,
        DEPTH=plan.depth,
        RESIDENT=plan.resident,
    )
