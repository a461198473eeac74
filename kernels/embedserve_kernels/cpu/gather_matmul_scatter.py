"""`out[indices] = a[indices] @ b`, from the rows of `a` straight to those of `out`.

`b` is taken a cache-sized block at a time, and the rows sweep past it six at a time while the next
ones are prefetched. Every sum runs in order of k, so a row's result depends on nothing but that
row and `b`, however the work is split.
"""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from embedserve_kernels.cpu.formats import FORMATS, Format
from embedserve_kernels.cpu.indices import Indices, indices_of
from embedserve_kernels.cpu.intrinsics import LINE_BYTES, prefetch
from embedserve_kernels.cpu.jit import inline, kernel, shared
from embedserve_kernels.cpu.plan import Integers, make_plan
from embedserve_kernels.cpu.simd import size_of
from embedserve_kernels.cpu.threads import count_parts, run_parts
from embedserve_kernels.cpu.tile import (
    TILE_BYTES,
    TILE_COLUMNS,
    TILE_ROWS,
    add_products,
    load_tile,
    pack,
    save_tile,
    scatter_tile,
    widen,
)

_BLOCK_SIDE = 256  # 256 KiB of float32: half of a small second-level cache
_BATCH_ROWS = 192 * TILE_ROWS  # if K takes several blocks, this many rows' sums wait for the next
_NEAR_ROWS, _FAR_ROWS = 2 * TILE_ROWS, 4 * TILE_ROWS
_SLOWEST_PACE = 8  # the end of a longer loop is mispredicted
_PRODUCTS_PER_BYTE = 4  # multiply-adds in the time it takes to move a byte


class Columns(NamedTuple):
    """A range of a table's columns."""

    address: int
    stride: int
    width: int


class Scratch(NamedTuple):
    sources: Integers  # addresses of a tile's rows, as float32
    targets: Integers
    lines: Integers  # addresses to prefetch
    zeros: int  # one tile
    spare: int  # another
    widened: int
    packed: int
    sums: int


def gather_matmul_scatter(
    a: Tensor, b: Tensor, indices: Tensor, out: Tensor, *, unique: bool = False, zero: bool = False
) -> None:
    if zero:
        out.zero_()
    form, (depth, width), count = FORMATS[a.dtype], b.shape, indices.numel()
    if not count or not width:
        return
    row_work = (depth + width) * form.size_bytes + depth * width // _PRODUCTS_PER_BYTE
    parts = min(count_parts(count * row_work), -(-count // TILE_ROWS))

    def multiply_part(part: int) -> None:
        tensors = (a.data_ptr(), b.data_ptr(), out.data_ptr())
        _multiply(form, tensors, depth, width, indices_of(indices), part, parts, not unique)

    run_parts(multiply_part, parts)


def can_overwrite(width: int) -> bool:
    """Whether `out` may be `a`, for a square `b`: one sweep then reads and writes whole rows."""
    return width <= _BLOCK_SIDE


@kernel
def _multiply(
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
    # Planned for a table of bytes at address 0, the rows are the distinct indices themselves.
    plan = make_plan(0, 1, indices, 0, 1, repeats)
    start, stop = len(plan.positions) * part // parts, len(plan.positions) * (part + 1) // parts
    block_depth, block_width = _block_shape(depth, width)
    waiting_rows = min(stop - start + TILE_ROWS, _BATCH_ROWS) if block_depth < depth else 0
    scratch = _allocate(block_depth, block_width, waiting_rows)
    batch_rows = waiting_rows if waiting_rows else indices[2]
    for batch in range(start, stop, batch_rows):
        rows = plan.rows[batch : min(batch + batch_rows, stop)]
        for column in range(0, width, block_width):
            written = Columns(out + column * size, width * size, min(block_width, width - column))
            for k in range(0, max(depth, 1), block_depth):
                read = Columns(a + k * size, depth * size, min(block_depth, depth - k))
                block = b + (k * width + column) * size
                pack(form, scratch.packed, block, width * size, read.width, written.width)
                _sweep(form, rows, read, written, k == 0, k + block_depth >= depth, scratch)


@shared
def _block_shape(depth: int, width: int) -> tuple[int, int]:
    """Square, unless `b` is thin one way and leaves room the other way."""
    width = -(-width // TILE_COLUMNS) * TILE_COLUMNS
    area = _BLOCK_SIDE**2
    block_depth = min(max(depth, 1), area // min(width, _BLOCK_SIDE))
    return block_depth, min(width, area // block_depth // TILE_COLUMNS * TILE_COLUMNS)


@shared
def _allocate(depth: int, width: int, waiting_rows: int) -> Scratch:
    """One allocation: the integers first, then float32 areas that start on cache lines."""
    integers = TILE_ROWS * (6 + 4 * (depth + width) // LINE_BYTES)
    packed_bytes, sums_bytes = 4 * depth * width, 4 * waiting_rows * width
    area_bytes = 2 * TILE_BYTES + packed_bytes + sums_bytes + 4 * TILE_ROWS * depth
    memory = np.empty(integers + (area_bytes + LINE_BYTES) // 8, np.int64)
    for word in range(integers, integers + (TILE_BYTES + LINE_BYTES) // 8):
        memory[word] = 0
    zeros = (int(np.int64(memory.ctypes.data)) + 8 * integers + LINE_BYTES - 1) & -LINE_BYTES
    spare, packed = zeros + TILE_BYTES, zeros + 2 * TILE_BYTES
    sums = packed + packed_bytes
    lines = memory[2 * TILE_ROWS :]
    return Scratch(memory, memory[TILE_ROWS:], lines, zeros, spare, sums + sums_bytes, packed, sums)


@shared
def _sweep(
    form: Format,
    rows: Integers,
    read: Columns,
    written: Columns,
    is_first: bool,
    is_last: bool,
    scratch: Scratch,
) -> None:
    """Multiply `rows` by the packed block. Between blocks of K, the sums wait in `scratch`."""
    sources, targets, lines, zeros, spare, widened, packed, sums = scratch
    size, depth, last = size_of(form), read.width, len(rows) - 1
    panels = -(-written.width // TILE_COLUMNS)
    copies_rows = size < 4 or read.address == written.address
    for step in range(min(_FAR_ROWS, len(rows))):
        _prefetch_starts(read, written, rows[step])
    for top in range(0, len(rows), TILE_ROWS):
        listed = 0
        for row in range(TILE_ROWS):
            step = top + row
            _prefetch_starts(read, written, rows[min(step + _FAR_ROWS, last)])
            if step + _NEAR_ROWS <= last:
                listed = _list_lines(lines, listed, read, rows[step + _NEAR_ROWS], size)
                if is_last:
                    listed = _list_lines(lines, listed, written, rows[step + _NEAR_ROWS], size)
            index = rows[min(step, last)]  # a ragged tile repeats the last row
            sources[row] = read.address + index * read.stride
            targets[row] = written.address + index * written.stride
            if copies_rows:
                widen(form, widened + 4 * row * depth, sources[row], depth)
                sources[row] = widened + 4 * row * depth
        share = -(-listed // panels)
        pace = min(depth // max(share, 1), _SLOWEST_PACE)
        for column in range(0, written.width, TILE_COLUMNS):
            taken = column // TILE_COLUMNS * share
            due = lines[taken : min(taken + share, listed)]
            tile = load_tile(zeros if is_first else sums)
            tile = add_products(tile, sources, packed + 4 * column * depth, depth, due, pace)
            if is_last:
                scatter_tile(form, targets, column, written.width - column, tile, spare)
            else:
                save_tile(sums, tile)
            sums += TILE_BYTES


@inline
def _prefetch_starts(read: Columns, written: Columns, index: int) -> None:
    """These are issued together, since addresses are translated in parallel."""
    prefetch(read.address + index * read.stride)
    prefetch(written.address + index * written.stride)


@inline
def _list_lines(lines: Integers, listed: int, columns: Columns, index: int, size: int) -> int:
    """Append the cache lines of a row, but for its first."""
    start = columns.address + index * columns.stride
    line = (start & -LINE_BYTES) + LINE_BYTES
    while line < start + columns.width * size:
        lines[np.uint64(listed)] = line
        listed, line = listed + 1, line + LINE_BYTES
    return listed
