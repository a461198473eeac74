"""`out[indices] = a[indices] @ b` in one launch: vector cores move rows, cube cores multiply."""

import triton.language as tl
from torch import Tensor

from .chips import Chip
from .groups import is_tail, load_keys
from .language import barrier, element, extent, gather_tile, load_tile, my_share, row_of, store_row
from .launch import device_function, tile_kernel
from .tiles import MatmulPlan, plan_matmul

ZERO_TILE = tl.constexpr(4096)


@device_function
def zero_my_share(out: tl.tensor, elements: tl.tensor) -> None:
    begin, end = my_share((elements + ZERO_TILE - 1) // ZERO_TILE, tl.num_programs(0))
    zeros = tl.zeros((ZERO_TILE,), out.dtype.element_ty)
    for first in range(begin * ZERO_TILE, end * ZERO_TILE, ZERO_TILE):
        store_row(out + first, extent(first, elements, ZERO_TILE), zeros)


@tile_kernel
def multiply_rows(
    a: tl.tensor,
    b: tl.tensor,
    keys: tl.tensor,
    out: tl.tensor,
    zeroed: tl.int64,
    count: tl.int64,
    k: tl.int64,
    n: tl.int64,
    tiles_per_task: tl.int64,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    RESIDENT: tl.constexpr,
) -> None:
    """Neither the gathered rows nor their product leaves the chip. Equal keys are neighbours.

    The first `zeroed` elements of `out` are cleared beforehand. The product's tiles are numbered
    row by row, and each core takes a run of them.
    """
    if zeroed > 0:
        zero_my_share(out, zeroed)
        barrier()
    across = (n + COLUMNS - 1) // COLUMNS
    tasks = (count + ROWS - 1) // ROWS * across // tiles_per_task
    first_task, last_task = my_share(tasks, tl.num_programs(0))
    begin, end = first_task * tiles_per_task, last_task * tiles_per_task
    for band in range(begin // across, (end + across - 1) // across):
        rows = extent(band * ROWS, count, ROWS)
        block, following = load_keys(keys, band * ROWS, rows, count, ROWS)
        if RESIDENT:
            whole_rows = gather_tile(a, k, block, rows, k.to(tl.int32), DEPTH)
        for tile in range(tl.maximum(begin, band * across), tl.minimum(end, (band + 1) * across)):
            column = tile % across * COLUMNS
            columns = extent(column, n, COLUMNS)
            # A resident tile makes one pass of this loop. It stays a loop because the compiler
            # drops the zero padding of `b` from a lone product, and stale bytes may be NaNs.
            product = tl.zeros((ROWS, COLUMNS), tl.float32)
            for inner in range(0, k, DEPTH):
                depth = extent(inner, k, DEPTH)
                if RESIDENT:
                    left = whole_rows
                else:
                    left = gather_tile(a + inner, k, block, rows, depth, DEPTH)
                right = load_tile(b + inner * n + column, n, depth, columns, DEPTH, COLUMNS)
                product = tl.dot(left, right, product, input_precision="ieee")
            rounded = product.to(out.dtype.element_ty)
            for i in range(rows):
                if is_tail(block, following, i, rows):
                    store_row(out + element(block, i) * n + column, columns, row_of(rounded, i))


def gather_matmul_scatter(
    chip: Chip, a: Tensor, b: Tensor, indices: Tensor, out: Tensor, *, unique: bool, zero: bool
) -> None:
    k, n = b.shape
    plan = plan_matmul(chip, len(indices), k, n, a.element_size())
    keys = indices if unique else indices.sort().values
    cores = chip.cube_cores if zero else plan.cores
    launch_product(plan, cores, a, b, keys, out, zeroed=out.numel() if zero else 0)


def launch_product(
    plan: MatmulPlan, cores: int, a: Tensor, b: Tensor, keys: Tensor, out: Tensor, zeroed: int = 0
) -> None:
    multiply_rows.launch(
        cores,
        a,
        b,
        keys,
        out,
        zeroed,
        len(keys),
        *b.shape,
        plan.tiles_per_task,
        ROWS=plan.rows,
        COLUMNS=plan.columns,
        DEPTH=plan.depth,
        RESIDENT=plan.resident,
    )
