"""Device functions that the kernels are written in: sharing out work, and moving rows."""

import triton.language as tl

from . import tiles
from .launch import device_function

try:
    import triton.language.extra.cann.extension as extension
except ImportError:  # before 3.2.1 the extensions are part of the language itself
    import triton.language as extension

COLUMN_BLOCK = tl.constexpr(tiles.COLUMN_BLOCK)
INDEX_BLOCK = tl.constexpr(tiles.INDEX_BLOCK)
# The compiler numbers its own flags between cores upwards from 0.
BARRIER_FLAG = tl.constexpr(15)


@device_function
def barrier() -> None:
    """Wait until every vector core of the launch has come here, and its stores have landed."""
    extension.sync_block_all("all_vector", BARRIER_FLAG)


@device_function
def share(total: tl.tensor, core: tl.tensor, parts: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """This core's range of `total` items. The first cores take one each of the remainder."""
    part = core % parts
    base = total // parts
    remainder = total % parts
    begin = part * base + tl.minimum(part, remainder)
    end = (part + 1) * base + tl.minimum(part + 1, remainder)
    return begin, end


@device_function
def my_share(total: tl.tensor, parts: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """`share` along an axis that all cores split, or that none does (`parts` is 1)."""
    return share(total, tl.program_id(0), parts)


@device_function
def my_columns(width: tl.tensor, parts: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    begin, end = my_share((width + COLUMN_BLOCK - 1) // COLUMN_BLOCK, parts)
    return begin * COLUMN_BLOCK, tl.minimum(end * COLUMN_BLOCK, width)


@device_function
def extent(start: tl.tensor, end: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """How much of the tile at `start` lies before `end`."""
    return tl.minimum(end - start, TILE).to(tl.int32)


@device_function
def widen(tile: tl.tensor) -> tl.tensor:
    """The type that arithmetic is done in: float32, or int32 as it is."""
    if tile.dtype.is_floating():
        tile = tile.to(tl.float32)
    return tile


@device_function
def element(block: tl.tensor, position: tl.tensor) -> tl.tensor:
    """One scalar from the UB, where indices arrive a block at a time."""
    return extension.get_element(block, (position,))


@device_function
def row_of(tile: tl.tensor, row: tl.tensor) -> tl.tensor:
    COLUMNS: tl.constexpr = tile.shape[1]
    return tl.reshape(extension.extract_slice(tile, (row, 0), (1, COLUMNS), (1, 1)), (COLUMNS,))


@device_function
def with_row(tile: tl.tensor, row: tl.tensor, values: tl.tensor) -> tl.tensor:
    return extension.insert_slice(tile, values[None, :], (row, 0), (1, tile.shape[1]), (1, 1))


@device_function
def load_row(start: tl.tensor, columns: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    lanes = tl.arange(0, COLUMNS)
    return tl.load(start + lanes, mask=lanes < columns, other=0)


@device_function
def store_row(start: tl.tensor, columns: tl.tensor, row: tl.tensor) -> None:
    """Store the first `columns` of `row`, rounded to nearest even for a narrower destination."""
    lanes = tl.arange(0, row.shape[0])
    tl.store(start + lanes, row.to(start.dtype.element_ty), mask=lanes < columns)


@device_function
def load_tile(
    start: tl.tensor,
    width: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Consecutive rows in one 2-D transfer, padded with zeros."""
    down = tl.arange(0, ROWS)[:, None]
    across = tl.arange(0, COLUMNS)[None, :]
    return tl.load(start + down * width + across, mask=(down < rows) & (across < columns), other=0)


@device_function
def gather_tile(
    start: tl.tensor,
    width: tl.tensor,
    indices: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """The rows that the block `indices` names, padded with zeros.

    One transfer a row, because the compiler drops the mask of a 2-D indirect load and would read
    past the end of the last row.
    """
    tile = tl.zeros((indices.shape[0], COLUMNS), start.dtype.element_ty)
    for i in range(rows):
        tile = with_row(tile, i, load_row(start + element(indices, i) * width, columns, COLUMNS))
    return tile
