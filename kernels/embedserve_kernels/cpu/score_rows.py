"""Rows times queries, with the scores either stored or offered straight to a `Selection`.

Rows are read once, and turned into a panel with one row in each lane. A lone query is multiplied
on the way. More queries then pass the panel six at a time, in the matrix product's register tile.
Either way a sum runs in order of column, so a score depends on nothing but its row and its query.
"""

from typing import TypeAlias

import numpy as np
from torch import Tensor

from embedserve_kernels.backend import SCORE_BLOCK
from embedserve_kernels.cpu.arrays import Array
from embedserve_kernels.cpu.formats import FLOAT32, FORMATS, Format
from embedserve_kernels.cpu.host import HAS_AVX512
from embedserve_kernels.cpu.intrinsics import LINE_BYTES, copy_bytes, prefetch
from embedserve_kernels.cpu.jit import inline, kernel
from embedserve_kernels.cpu.pool_rows import ABSENT
from embedserve_kernels.cpu.selection import Candidates, Heaps, Selection, bar_of, offer_run
from embedserve_kernels.cpu.simd import (
    Vector,
    any_at_least,
    load,
    load_one,
    multiply_add,
    size_of,
    splat,
    square_root,
    store,
    transpose_four,
    where_less,
)
from embedserve_kernels.cpu.tile import TILE_ROWS, add_products, zero_tile

LANES = 32 if HAS_AVX512 else 16  # two registers
_PANEL_ROW_BYTES = 4 * LANES
# Memory delivers several sequential streams at once faster than it does one.
_STREAMS, _STREAM_BYTES = 2, 4096
_STRETCH_BYTES = _STREAMS * _STREAM_BYTES
# A sum of squares outside these has lost digits or may overflow, and is made again of scaled rows.
_LEAST_SQUARES, _MOST_SQUARES = 2.0**-60, 2.0**100
_SCALE_UP, _SCALE_DOWN = 2.0**80, 2.0**-75

# A matrix: its address, and its number of rows.
Matrix: TypeAlias = tuple[int, int]
# The address of `score_rows`' scores; or else ABSENT, and what they are offered to.
Sink: TypeAlias = tuple[int, Heaps, Candidates]


def score_rows(
    source: Tensor, queries: Tensor, scores: Tensor, peaks: Tensor, *, normalize: bool = False
) -> None:
    if scores.numel():
        _run(source, queries, normalize, (scores.data_ptr(), (0, 0, 0, 0, 0), (0, 0)))
        scores[-1, :, (len(source) - 1) % SCORE_BLOCK + 1 :] = -np.inf
        peaks.copy_(scores.nan_to_num_(-np.inf, -np.inf, -np.inf).amax(2))


def select_rows(
    source: Tensor,
    queries: Tensor,
    selection: Selection,
    first_query: int,
    keys: Array,
    wanted: Array,
    *,
    normalize: bool = False,
) -> None:
    """Offer `selection` the scores of `score_rows`, for its queries from `first_query` on.

    `keys` is int64 and `wanted` boolean: both contiguous, with one element for each row.
    """
    candidates = (keys.ctypes.data, wanted.ctypes.data)
    _run(source, queries, normalize, (ABSENT, selection.heaps(first_query), candidates))


def _run(source: Tensor, queries: Tensor, normalize: bool, sink: Sink) -> None:
    count, width = source.shape
    matrices = (source.data_ptr(), count), (queries.data_ptr(), queries.shape[0])
    _score(FORMATS[source.dtype], *matrices, width, normalize, sink)


@kernel
def _score(
    form: Format, source: Matrix, queries: Matrix, width: int, normalize: bool, sink: Sink
) -> None:
    (address, count), row_bytes = source, width * size_of(form)
    query_bytes, whole = 4 * width, queries[1] - queries[1] % TILE_ROWS
    area_bytes = (2 * width + 1) * _PANEL_ROW_BYTES + TILE_ROWS * query_bytes
    memory = np.zeros((LINE_BYTES + area_bytes) // 8, np.int64)
    spare = (int(np.int64(memory.ctypes.data)) + LINE_BYTES - 1) & -LINE_BYTES
    panel = spare + _PANEL_ROW_BYTES
    last_rows, last_queries = panel + width * _PANEL_ROW_BYTES, panel + 2 * width * _PANEL_ROW_BYTES
    copy_bytes(last_queries, queries[0] + whole * query_bytes, (queries[1] - whole) * query_bytes)
    one = splat(FLOAT32, 1.0, LANES)
    for top in range(0, count, LANES):
        rows, span = address + top * row_bytes, (top, min(top + LANES, count))
        if top + LANES > count:  # the rows that would follow may not be readable
            copy_bytes(last_rows, rows, (count - top) * row_bytes)
            rows = last_rows
        products, squares = _fill_panel(form, panel, rows, width, queries[0])
        scale, length = _measure(panel, width, squares) if normalize else (one, one)
        if queries[1] == 1:
            _emit(products * scale / length, 0, 1, span, spare, sink)
            continue
        for first in range(0, queries[1], TILE_ROWS):
            six = queries[0] + first * query_bytes if first < whole else last_queries
            tile = zero_tile(LANES)
            tile = add_products(tile, six, query_bytes, panel, width, (0, 0), 0)
            for i in range(TILE_ROWS):
                if first + i < queries[1]:
                    scores = tile[i] * scale / length if normalize else tile[i]
                    _emit(scores, first + i, queries[1], span, spare, sink)
    memory[0] = 0  # keeps the memory alive until here


@inline
def _fill_panel(
    form: Format, panel: int, rows: int, width: int, query: int
) -> tuple[Vector, Vector]:
    """Gives each row's product with `query`, and with itself."""
    size = size_of(form)
    row_bytes, whole = width * size, width & -4
    products = squares = splat(FLOAT32, 0.0, LANES)
    soon = rows + LANES * row_bytes + _STRETCH_BYTES
    for column in range(0, whole, 4):
        for ahead in range(0, 4 * LANES * size, _STREAMS * LINE_BYTES):
            _prefetch_streams(soon + column * LANES * size + ahead)
        four = transpose_four(form, rows + column * size, row_bytes, LANES)
        for i in range(4):
            store(FLOAT32, panel + (column + i) * _PANEL_ROW_BYTES, four[i])
            weight = load_one(FLOAT32, query + 4 * (column + i), LANES)
            products = multiply_add(weight, four[i], products)
            squares = multiply_add(four[i], four[i], squares)
    for column in range(whole, width):
        place = panel + column * _PANEL_ROW_BYTES
        _prefetch_streams(soon + column * LANES * size)
        for lane in range(LANES):
            store(FLOAT32, place + 4 * lane, load(form, rows + lane * row_bytes + column * size, 1))
        elements = load(FLOAT32, place, LANES)
        products = multiply_add(load_one(FLOAT32, query + 4 * column, LANES), elements, products)
        squares = multiply_add(elements, elements, squares)
    return products, squares


@inline
def _prefetch_streams(address: int) -> None:
    """As `address` runs through an aligned stretch, each stream runs through its part of that."""
    line = (address & -_STRETCH_BYTES) + (address & (_STRETCH_BYTES - 1)) // _STREAMS
    for stream in range(_STREAMS):
        prefetch(line + stream * _STREAM_BYTES)


@inline
def _measure(panel: int, width: int, squares: Vector) -> tuple[Vector, Vector]:
    """A power of two for each row, and the row's length times that. A row of zeros gets 1."""
    zero, one = splat(FLOAT32, 0.0, LANES), splat(FLOAT32, 1.0, LANES)
    least, most = splat(FLOAT32, _LEAST_SQUARES, LANES), splat(FLOAT32, _MOST_SQUARES, LANES)
    scale = where_less(squares, least, splat(FLOAT32, _SCALE_UP, LANES), one)
    scale = where_less(most, squares, splat(FLOAT32, _SCALE_DOWN, LANES), scale)
    if any_at_least(least, squares) or any_at_least(squares, most):
        squares = zero
        for column in range(width):
            scaled = load(FLOAT32, panel + column * _PANEL_ROW_BYTES, LANES) * scale
            squares = multiply_add(scaled, scaled, squares)
    return scale, where_less(zero, squares, square_root(squares), one)


@inline
def _emit(
    scores: Vector, query: int, query_count: int, span: tuple[int, int], spare: int, sink: Sink
) -> None:
    out, heaps, candidates = sink
    if out != ABSENT:
        block, lane = divmod(span[0], SCORE_BLOCK)
        store(FLOAT32, out + 4 * ((block * query_count + query) * SCORE_BLOCK + lane), scores)
    elif any_at_least(scores, splat(FLOAT32, np.float64(bar_of(heaps, query)), LANES)):
        store(FLOAT32, spare, scores)
        offer_run(heaps, query, spare, candidates, span[0], span[1])
