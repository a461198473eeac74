"""Rows times queries on the cube unit, with each block's best score found on the way out."""

import triton.language as tl
from torch import Tensor

from ..backend import SCORE_BLOCK
from .chips import Chip
from .language import extent, load_tile, my_share, store_row, widen
from .launch import device_function, tile_kernel
from .tiles import plan_scores

ROWS = tl.constexpr(SCORE_BLOCK)
INFINITY = tl.constexpr(float("inf"))
LEAST_SIZE = tl.constexpr(1e-30)  # its inverse is finite


@device_function
def operand(
    start: tl.tensor,
    width: tl.tensor,
    rows: tl.tensor,
    depth: tl.tensor,
    HEIGHT: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """A float32 tile for the cube, padded with zeros by a vector core.

    If the cube loaded it, the compiler would drop that padding, and multiply stale bytes.
    """
    tile = widen(load_tile(start, width, rows, depth, HEIGHT, DEPTH))
    return tl.where(tl.arange(0, DEPTH)[None, :] < depth, tile, 0.0)


@device_function
def measure(
    start: tl.tensor, width: tl.tensor, rows: tl.tensor, DEPTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Each row's largest magnitude, and its length over that, whose squares cannot overflow."""
    size, squares = tl.full((ROWS,), LEAST_SIZE, tl.float32), tl.zeros((ROWS,), tl.float32)
    for inner in range(0, width, DEPTH):
        tile = widen(
            load_tile(start + inner, width, rows, extent(inner, width, DEPTH), ROWS, DEPTH)
        )
        grown = tl.maximum(size, tl.max(tl.abs(tile), 1))
        shrink, scaled = size / grown, tile / grown[:, None]
        squares = squares * shrink * shrink + tl.sum(scaled * scaled, 1)
        size = grown
    return size, tl.where(squares > 0, tl.sqrt(squares), 1.0)


@tile_kernel
def score_blocks(
    source: tl.tensor,
    queries: tl.tensor,
    scores: tl.tensor,
    peaks: tl.tensor,
    normalize: tl.int32,
    count: tl.int64,
    query_count: tl.int64,
    width: tl.int64,
    QUERIES: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Each core takes a run of blocks of rows. Half-precision rows are widened, so that the
    queries lose no digits.
    """
    begin, end = my_share((count + ROWS - 1) // ROWS, tl.num_programs(0))
    down, across = tl.arange(0, QUERIES)[:, None], tl.arange(0, ROWS)[None, :]
    for block in range(begin, end):
        start, rows = source + block * ROWS * width, extent(block * ROWS, count, ROWS)
        size, length = tl.full((ROWS,), 1.0, tl.float32), tl.full((ROWS,), 1.0, tl.float32)
        if normalize != 0:
            size, length = measure(start, width, rows, DEPTH)
        for first in range(0, query_count, QUERIES):
            taken = extent(first, query_count, QUERIES)
            product = tl.zeros((QUERIES, ROWS), tl.float32)
            for inner in range(0, width, DEPTH):
                depth = extent(inner, width, DEPTH)
                left = operand(queries + first * width + inner, width, taken, depth, QUERIES, DEPTH)
                right = operand(start + inner, width, rows, depth, ROWS, DEPTH)
                product = tl.dot(left, tl.trans(right), product, input_precision="ieee")
            product = product / size[None, :] / length[None, :]
            product = tl.where((tl.abs(product) < INFINITY) & (across < rows), product, -INFINITY)
            place = block * query_count + first
            tl.store(scores + (place + down) * ROWS + across, product, mask=down < taken)
            store_row(peaks + place, taken, tl.max(product, 1))


def score_rows(
    chip: Chip, source: Tensor, queries: Tensor, scores: Tensor, peaks: Tensor, *, normalize: bool
) -> None:
    plan = plan_scores(chip, len(source), len(queries))
    score_blocks.launch(
        plan.cores,
        source,
        queries,
        scores,
        peaks,
        int(normalize),
        len(source),
        *queries.shape,
        QUERIES=plan.queries,
        DEPTH=plan.depth,
    )
