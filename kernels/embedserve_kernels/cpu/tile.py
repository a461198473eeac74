"""The register tile of a matrix product, and the float32 layouts that feed it.

A tile is a tuple with one vector of sums for each of its rows. It is multiplied by a panel:
as many columns of a matrix as the tile has lanes, with their rows one after another.
"""

from typing import Any, TypeAlias

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.types.containers import UniTuple

from embedserve_kernels.cpu.formats import F32, FLOAT32, Format
from embedserve_kernels.cpu.host import HAS_AVX512
from embedserve_kernels.cpu.intrinsics import (
    I64,
    opaque,
    prefetch,
    prefetch_outer,
    primitive,
    read_integer,
)
from embedserve_kernels.cpu.jit import inline, shared
from embedserve_kernels.cpu.simd import (
    Vector,
    VectorKind,
    load,
    load_one,
    multiply_add,
    size_of,
    splat,
    store,
)

# The sums take three quarters of the registers: 24 of AVX-512's 32, or 12 of AVX2's 16.
TILE_ROWS = 6
TILE_COLUMNS = 64 if HAS_AVX512 else 16
TILE_BYTES = 4 * TILE_ROWS * TILE_COLUMNS
# The last columns of a matrix get a narrower tile and panel, if one is enough.
HALF, QUARTER = TILE_COLUMNS // 2, TILE_COLUMNS // 4

_BAND = 8  # rows of `b` packed together: few enough streams for the hardware prefetcher

Tile: TypeAlias = tuple[Vector, ...]


@inline
def lanes_for(columns: int) -> int:
    """The width of the next panel, when so many columns are left."""
    return TILE_COLUMNS if columns > HALF else HALF if columns > QUARTER else QUARTER


@shared
def pack(form: Format, packed: int, source: int, stride: int, depth: int, width: int) -> None:
    """Copy a matrix to float32 panels, the last padded with zeros."""
    size = size_of(form)
    for band in range(0, depth, _BAND):
        for column in range(0, width, TILE_COLUMNS):
            panel, lanes = packed + 4 * column * depth, lanes_for(width - column)
            for k in range(band, min(band + _BAND, depth)):
                piece, target = source + k * stride + column * size, panel + 4 * k * lanes
                prefetch(piece + _BAND * stride)
                if column + TILE_COLUMNS <= width:
                    store(FLOAT32, target, load(form, piece, TILE_COLUMNS))
                    continue
                for lane in range(0, lanes, QUARTER):
                    store(FLOAT32, opaque(target + 4 * lane), splat(FLOAT32, 0.0, QUARTER))
                widen(form, target, piece, width - column)


@inline
def widen(form: Format, target: int, source: int, count: int) -> None:
    done = 0
    while done + 16 <= count:
        store(FLOAT32, target + 4 * done, load(form, source + done * size_of(form), 16))
        done = opaque(done + 16)  # or LLVM calls memcpy, which is slow to begin
    while done < count:
        store(FLOAT32, target + 4 * done, load(form, source + done * size_of(form), 1))
        done = opaque(done + 1)


@inline
def add_products(
    tile: Tile, rows: int, stride: int, panel: int, depth: int, lines: tuple[int, int], pace: int
) -> Tile:
    """`tile + rows @ panel`, in order of k, for float32 rows that lie `stride` bytes apart.

    `lines` are the start and end of a list of addresses. One is prefetched each `pace` steps.
    """
    k, (line, end) = 0, lines
    while line <= end:
        stop = depth
        if line < end:
            prefetch_outer(read_integer(line, 8))
            stop = k + pace
        line += 8
        while k < stop:
            tile = _add_outer_product(tile, rows + 4 * k, stride, panel, k)
            k = opaque(k + 1)  # or LLVM unrolls the loop, and runs out of registers
    return tile


def _new_tile(lanes: Any) -> Any:
    known = isinstance(lanes, types.IntegerLiteral)
    return UniTuple(VectorKind(lanes.literal_value, True), TILE_ROWS) if known else None


@primitive(_new_tile)
def zero_tile(builder: Any, lanes: Any) -> Any:
    return ir.ArrayType(ir.VectorType(F32, lanes.constant), TILE_ROWS)(None)


@primitive(lambda tile, _address: tile)
def load_like(builder: Any, tile: Any, address: Any) -> Any:
    """A tile of that shape, from where `save_tile` put it."""
    lanes, rows = _lanes(tile), _row_addresses(builder, address, I64(4 * _lanes(tile).constant))
    return cgutils.pack_array(builder, [load(builder, FLOAT32, row, lanes) for row in rows])


@primitive(types.void)
def save_tile(builder: Any, form: Format, address: Any, tile: Any) -> None:
    """Round its rows to places that would each hold one as float32."""
    rows = _row_addresses(builder, address, I64(4 * _lanes(tile).constant))
    for row, sums in zip(rows, cgutils.unpack_tuple(builder, tile), strict=True):
        store(builder, form, row, sums)


@primitive(types.void)
def scatter_tile(builder: Any, form: Format, targets: Any, offset: Any, tile: Any) -> None:
    """Round its rows to `offset` bytes past the int64 addresses that are listed at `targets`."""
    places = _row_addresses(builder, targets, I64(8))
    for place, sums in zip(places, cgutils.unpack_tuple(builder, tile), strict=True):
        store(builder, form, builder.add(read_integer(builder, place, I64(8)), offset), sums)


@primitive(lambda tile, *_: tile)
def _add_outer_product(
    builder: Any, tile: Any, column: Any, stride: Any, panel: Any, k: Any
) -> Any:
    """Add the product of a `column` of the tile's rows and row `k` of the panel."""
    lanes, elements = _lanes(tile), _row_addresses(builder, column, stride)
    panel_row = builder.add(panel, builder.mul(k, I64(4 * lanes.constant)))
    weights = load(builder, FLOAT32, panel_row, lanes)
    rows = [
        multiply_add(builder, load_one(builder, FLOAT32, element, lanes), weights, sums)
        for element, sums in zip(elements, cgutils.unpack_tuple(builder, tile), strict=True)
    ]
    return cgutils.pack_array(builder, rows)


def _lanes(tile: Any) -> Any:
    return I64(tile.type.element.count)


def _row_addresses(builder: Any, first: Any, stride: Any) -> list[Any]:
    return [builder.add(first, builder.mul(stride, I64(row))) for row in range(TILE_ROWS)]
