"""The register tile of a matrix product, and the float32 layouts that feed it."""

from typing import TypeAlias

from embedserve_kernels.cpu.formats import FLOAT32, Format
from embedserve_kernels.cpu.host import HAS_AVX512
from embedserve_kernels.cpu.intrinsics import copy_bytes, opaque, prefetch
from embedserve_kernels.cpu.jit import inline, shared
from embedserve_kernels.cpu.plan import Integers
from embedserve_kernels.cpu.simd import Vector, load, load_one, multiply_add, size_of, splat, store

# Six rows of two registers: twelve sums, with room for the operands in AVX2's sixteen registers.
TILE_ROWS = 6
TILE_COLUMNS = 32 if HAS_AVX512 else 16
TILE_ROW_BYTES = 4 * TILE_COLUMNS
TILE_BYTES = TILE_ROWS * TILE_ROW_BYTES

_BAND = 8  # rows of `b` packed together: few enough streams for the hardware prefetcher

Tile: TypeAlias = tuple[Vector, Vector, Vector, Vector, Vector, Vector]


@shared
def pack(form: Format, packed: int, source: int, stride: int, depth: int, width: int) -> None:
    """Copy a matrix to float32 panels of (depth, TILE_COLUMNS), the last padded with zeros."""
    size = size_of(form)
    for band in range(0, depth, _BAND):
        for column in range(0, width, TILE_COLUMNS):
            panel = packed + 4 * column * depth
            for k in range(band, min(band + _BAND, depth)):
                piece, target = source + k * stride + column * size, panel + k * TILE_ROW_BYTES
                prefetch(piece + _BAND * stride)
                if column + TILE_COLUMNS <= width:
                    store(FLOAT32, target, load(form, piece, TILE_COLUMNS))
                else:
                    store(FLOAT32, target, splat(FLOAT32, 0.0, TILE_COLUMNS))
                    widen(form, target, piece, width - column)


@inline
def widen(form: Format, target: int, source: int, count: int) -> None:
    done = 0
    while done + 8 <= count:
        store(FLOAT32, target + 4 * done, load(form, source + done * size_of(form), 8))
        done += 8
    while done < count:
        store(FLOAT32, target + 4 * done, load(form, source + done * size_of(form), 1))
        done += 1


@inline
def load_tile(address: int) -> Tile:
    return (
        load(FLOAT32, address, TILE_COLUMNS),
        load(FLOAT32, address + TILE_ROW_BYTES, TILE_COLUMNS),
        load(FLOAT32, address + 2 * TILE_ROW_BYTES, TILE_COLUMNS),
        load(FLOAT32, address + 3 * TILE_ROW_BYTES, TILE_COLUMNS),
        load(FLOAT32, address + 4 * TILE_ROW_BYTES, TILE_COLUMNS),
        load(FLOAT32, address + 5 * TILE_ROW_BYTES, TILE_COLUMNS),
    )


@inline
def save_tile(address: int, tile: Tile) -> None:
    for row in range(TILE_ROWS):
        store(FLOAT32, address + row * TILE_ROW_BYTES, tile[row])


@inline
def add_products(
    tile: Tile, rows: Integers, panel: int, depth: int, lines: Integers, pace: int
) -> Tile:
    """`tile + rows @ panel`, in order of k. One of `lines` is prefetched each `pace` steps."""
    s0, s1, s2, s3, s4, s5 = tile
    a0, a1, a2, a3, a4, a5 = rows[0], rows[1], rows[2], rows[3], rows[4], rows[5]
    k = 0
    for line in range(len(lines) + 1):
        stop = depth
        if line < len(lines):
            prefetch(lines[line])
            stop = k + pace
        while k < stop:
            weights = load(FLOAT32, panel + k * TILE_ROW_BYTES, TILE_COLUMNS)
            s0 = multiply_add(load_one(FLOAT32, a0 + 4 * k, TILE_COLUMNS), weights, s0)
            s1 = multiply_add(load_one(FLOAT32, a1 + 4 * k, TILE_COLUMNS), weights, s1)
            s2 = multiply_add(load_one(FLOAT32, a2 + 4 * k, TILE_COLUMNS), weights, s2)
            s3 = multiply_add(load_one(FLOAT32, a3 + 4 * k, TILE_COLUMNS), weights, s3)
            s4 = multiply_add(load_one(FLOAT32, a4 + 4 * k, TILE_COLUMNS), weights, s4)
            s5 = multiply_add(load_one(FLOAT32, a5 + 4 * k, TILE_COLUMNS), weights, s5)
            k = opaque(k + 1)  # or LLVM unrolls the loop, and runs out of registers
    return s0, s1, s2, s3, s4, s5


@inline
def scatter_tile(
    form: Format, rows: Integers, column: int, columns_left: int, tile: Tile, spare: int
) -> None:
    """Round a tile into six rows. A ragged one goes by way of `spare`."""
    size = size_of(form)
    if columns_left >= TILE_COLUMNS:
        for row in range(TILE_ROWS):
            store(form, rows[row] + column * size, tile[row])
        return
    for row in range(TILE_ROWS):
        store(form, spare + row * TILE_ROW_BYTES, tile[row])
    for row in range(TILE_ROWS):
        copy_bytes(rows[row] + column * size, spare + row * TILE_ROW_BYTES, columns_left * size)
