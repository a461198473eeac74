"""`out[indices] = a[indices] @ b`, from the rows of `a` straight to those of `out`.

`b` is taken a cache-sized block at a time, and the rows sweep past it a tile at a time while the
next ones are prefetched. Every sum runs in order of k, so a row's result depends on nothing but
that row and `b`, however the work is split.
"""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from embedserve_kernels.cpu.formats import FLOAT32, FORMATS, Format
from embedserve_kernels.cpu.host import HAS_AVX512
from embedserve_kernels.cpu.indices import Indices, indices_of
from embedserve_kernels.cpu.intrinsics import (
    LINE_BYTES,
    copy_bytes,
    opaque,
    prefetch,
    read_element,
    read_integer,
    write_eight_lines,
    write_integer,
)
from embedserve_kernels.cpu.jit import inline, kernel, shared
from embedserve_kernels.cpu.plan import Integers, make_plan
from embedserve_kernels.cpu.simd import size_of
from embedserve_kernels.cpu.threads import count_parts, run_parts
from embedserve_kernels.cpu.tile import (
    HALF,
    QUARTER,
    TILE_BYTES,
    TILE_COLUMNS,
    TILE_ROWS,
    add_products,
    lanes_for,
    load_like,
    pack,
    save_tile,
    scatter_tile,
    widen,
    zero_tile,
)

_BLOCK_DEPTH = 256
_BLOCK_AREA = _BLOCK_DEPTH * (512 if HAS_AVX512 else 256)  # half of such a CPU's second-level cache
# A tile's rows are copied this far apart. A constant spares the tile a register for each row, and
# the extra line keeps the rows in different sets of the cache.
_STRIP_STRIDE = 4 * _BLOCK_DEPTH + LINE_BYTES
_BATCH_ROWS = 342 * TILE_ROWS  # if K takes several blocks, this many rows' sums wait for the next
_ROWS_AHEAD = 3 * TILE_ROWS
_FIRST_LINES = 128
_NEXT_ROWS = 16  # of the next block of `b`, prefetched during one tile
_SLOWEST_PACE = 8  # the end of a longer loop is mispredicted
_PRODUCTS_PER_BYTE = 4  # multiply-adds in the time it takes to move a byte
_FEWEST_PRODUCTS_TO_GROUP = 16_384  # a smaller row is multiplied again sooner than recognized


class Columns(NamedTuple):
    """A range of a table's columns."""

    address: int
    stride: int
    width: int


class Block(NamedTuple):
    """A rectangle of `b`."""

    address: int
    stride: int
    depth: int
    width: int


class Scratch(NamedTuple):
    """Addresses within one allocation."""

    lines: int  # a list of those to prefetch
    targets: int  # a list of a tile's rows in `out`
    strip: int  # a tile's rows of `a`, as float32
    spare: int  # one tile
    packed: int
    sums: int


def gather_matmul_scatter(
    a: Tensor, b: Tensor, indices: Tensor, out: Tensor, *, unique: bool = False, zero: bool = False
) -> None:
    if zero:
        out.zero_()
    form, (depth, width), batch = FORMATS[a.dtype], b.shape, indices_of(indices)
    if not batch[2] or not width:
        return
    parts = min(count_parts(batch[2] * row_work(form, depth, width)), -(-batch[2] // TILE_ROWS))

    def multiply_part(part: int) -> None:
        tensors = (a.data_ptr(), b.data_ptr(), out.data_ptr())
        multiply(form, tensors, depth, width, batch, part, parts, not unique)

    run_parts(multiply_part, parts)


def row_work(form: Format, depth: int, width: int) -> int:
    """How many bytes could be moved in the time that one row takes."""
    return (depth + width) * form.size_bytes + depth * width // _PRODUCTS_PER_BYTE


def can_overwrite(width: int) -> bool:
    """Whether `out` may be `a`, for a square `b`: one sweep then reads and writes whole rows."""
    return width <= _BLOCK_DEPTH


@kernel
def multiply(
    form: Format,
    tensors: tuple[int, int, int],
    depth: int,
    width: int,
    indices: Indices,
    part: int,
    parts: int,
    repeats: bool,
) -> None:
    (a, b, out), size = tensors, size_of(form)
    grouped = repeats and depth * width >= _FEWEST_PRODUCTS_TO_GROUP
    # Planned for a table of bytes at address 0, the rows are the indices themselves.
    plan = make_plan(0, 1, indices, 0, 1, grouped)
    start, stop = len(plan.positions) * part // parts, len(plan.positions) * (part + 1) // parts
    block_depth = min(max(depth, 1), _BLOCK_DEPTH)
    panels = min(-(-width // TILE_COLUMNS), _BLOCK_AREA // (block_depth * TILE_COLUMNS))
    block_width = panels * TILE_COLUMNS
    waiting_rows = min(stop - start + TILE_ROWS, _BATCH_ROWS) if block_depth < depth else 0
    memory, scratch = _allocate(block_depth, block_width, waiting_rows)
    batch_rows = waiting_rows if waiting_rows else indices[2]
    whole, most = Block(b, width * size, depth, width), (block_depth, block_width)
    for batch in range(start, stop, batch_rows):
        rows = plan.rows[batch : min(batch + batch_rows, stop)]
        for column in range(0, width, block_width):
            for k in range(0, max(depth, 1), block_depth):
                block, is_last = _block_at(whole, size, k, column, most), k + block_depth >= depth
                corner = (0, column + block_width) if is_last else (k + block_depth, column)
                following = _block_at(whole, size, corner[0], corner[1], most)
                pack(form, scratch.packed, block.address, block.stride, block.depth, block.width)
                read = Columns(a + k * size, depth * size, block.depth)
                written = Columns(out + column * size, width * size, block.width)
                _sweep(form, rows, read, written, k == 0, is_last, following, scratch)
    memory[0] = 0  # keeps the memory alive until here


@shared
def _block_at(b: Block, size: int, k: int, column: int, most: tuple[int, int]) -> Block:
    """Past the last column, it has no rows."""
    depth = min(most[0], b.depth - k) if column < b.width else 0
    address = b.address + k * b.stride + column * size
    return Block(address, b.stride, depth, min(most[1], b.width - column))


@shared
def _allocate(depth: int, width: int, waiting_rows: int) -> tuple[Integers, Scratch]:
    """The lists come first, then float32 areas that start on cache lines."""
    lines_per_row = 16 + 4 * (depth + 2 * width) // LINE_BYTES
    integers = TILE_ROWS + (TILE_ROWS + _NEXT_ROWS) * lines_per_row
    strip_bytes, packed_bytes = TILE_ROWS * _STRIP_STRIDE, 4 * depth * width
    area_bytes = strip_bytes + TILE_BYTES + packed_bytes + 4 * waiting_rows * width
    memory = np.empty(integers + (area_bytes + LINE_BYTES) // 8, np.int64)
    targets = int(np.int64(memory.ctypes.data))
    strip = (targets + 8 * integers + LINE_BYTES - 1) & -LINE_BYTES
    spare = strip + strip_bytes
    packed = spare + TILE_BYTES
    lines = targets + 8 * TILE_ROWS
    return memory, Scratch(lines, targets, strip, spare, packed, packed + packed_bytes)


@shared
def _sweep(
    form: Format,
    rows: Integers,
    read: Columns,
    written: Columns,
    is_first: bool,
    is_last: bool,
    following: Block,
    scratch: Scratch,
) -> None:
    """Multiply `rows` by the packed block. Between blocks of K, the sums wait in `scratch`.

    All that later tiles need is listed, and prefetched at an even pace during the multiplying.
    The last tiles also fetch the `following` block.
    """
    lines, targets, strip, spare, packed, sums = scratch
    size, depth, panels = size_of(form), read.width, -(-written.width // TILE_COLUMNS)
    read_bytes, written_bytes = depth * size, written.width * size
    at, last = int(np.int64(rows.ctypes.data)), len(rows) - 1
    for top in range(-_ROWS_AHEAD, len(rows), TILE_ROWS):
        end = lines
        for row in range(TILE_ROWS):
            step = opaque(top + row)
            if step + _ROWS_AHEAD <= last:
                later = read_element(at, step + _ROWS_AHEAD, 8)
                end = _list_row(end, read.address + later * read.stride, read_bytes)
                if is_last:
                    end = _list_row(end, written.address + later * written.stride, written_bytes)
            if top < 0:
                continue
            index = read_element(at, min(step, last), 8)  # a ragged tile repeats the last row
            widen(form, strip + row * _STRIP_STRIDE, read.address + index * read.stride, depth)
            write_integer(targets + 8 * row, written.address + index * written.stride)
        if top < 0:  # nothing is multiplied yet, so the first rows are prefetched at once
            for line in range(lines, min(end, lines + 8 * _FIRST_LINES), 8):
                prefetch(read_integer(line, 8))
            continue
        if not (is_first and is_last):
            end = _list_lines(end, sums + panels * TILE_BYTES, panels * TILE_BYTES)
        first = (last - top) // TILE_ROWS * _NEXT_ROWS
        for k in range(first, min(first + _NEXT_ROWS, following.depth)):
            end = _list_lines(end, following.address + k * following.stride, following.width * size)
        share = -(-(end - lines) // (8 * panels))
        pace, taken = min(depth // max(share, 1), _SLOWEST_PACE), lines
        for column in range(0, written.width, TILE_COLUMNS):
            left, due = written.width - column, (taken, min(taken + 8 * share, end))
            operands = (strip, packed + 4 * column * depth, depth, pace)
            waiting = (0 if is_first else sums, 0 if is_last else sums)
            place = (targets, column * size, left, spare)
            if lanes_for(left) == TILE_COLUMNS:
                _run_tile(form, TILE_COLUMNS, operands, due, waiting, place)
            elif lanes_for(left) == HALF:
                _run_tile(form, HALF, operands, due, waiting, place)
            else:
                _run_tile(form, QUARTER, operands, due, waiting, place)
            sums, taken = sums + TILE_BYTES, due[1]


@inline
def _run_tile(
    form: Format,
    lanes: int,
    operands: tuple[int, int, int, int],
    due: tuple[int, int],
    waiting: tuple[int, int],
    place: tuple[int, int, int, int],
) -> None:
    """`waiting` has the addresses of the sums before and after, or 0 for zeros and for `out`."""
    (strip, panel, depth, pace), (targets, offset, columns_left, spare) = operands, place
    tile = zero_tile(lanes)
    if waiting[0]:
        tile = load_like(tile, waiting[0])
    tile = add_products(tile, strip, _STRIP_STRIDE, panel, depth, due, pace)
    if waiting[1]:
        save_tile(FLOAT32, waiting[1], tile)
    elif columns_left >= lanes:
        scatter_tile(form, targets, offset, tile)
    else:
        save_tile(form, spare, tile)
        for row in range(TILE_ROWS):
            target = read_integer(targets + 8 * row, 8) + offset
            copy_bytes(target, spare + 4 * row * lanes, columns_left * size_of(form))


@inline
def _list_row(end: int, start: int, size_bytes: int) -> int:
    """Prefetch a row's first line now, and list the others.

    Its address must be translated, and that is done in parallel for prefetches that come together.
    """
    prefetch(start)
    second = (start | LINE_BYTES - 1) + 1
    return _list_lines(end, second, start + size_bytes - second)


@inline
def _list_lines(end: int, start: int, size_bytes: int) -> int:
    """Append the cache lines of a range of memory to the list that ends at `end`: its new end."""
    if size_bytes <= 0:
        return end
    line = start & -LINE_BYTES
    new_end = end + 8 * ((start + size_bytes - line + LINE_BYTES - 1) >> 6)
    while end < new_end:
        write_eight_lines(end, line)
        end, line = opaque(end + 8 * 8), line + 8 * LINE_BYTES
    return new_end
