"""How a call is cut into tiles and spread over cores: pure functions of shape, type and chip.

Every distinct tile is a separate compilation, so sizes come from short lists. A tile wider than a
row costs no memory traffic, because transfers are masked to the row.
"""

from dataclasses import dataclass, replace

from ..backend import SCORE_BLOCK
from .chips import Chip

# A row under one 32-byte transfer block (of float32) is cheaper to move element by element.
NARROWEST_ROW = 8
ROW_TILE_COLUMNS = (64, 256, 2048)
# Cores split a row only at multiples of this, so that each transfer stays long and aligned.
COLUMN_BLOCK = 128
# A loaded tile, its widened copy and the result, each double-buffered.
LIVE_ROW_TILES = 6
# One element for each of a vector core's SIMT threads.
SIMT_THREADS = 1024
MASK_TILE = 4096
# Indices in one transfer, for the kernels that take a row at a time.
INDEX_BLOCK = 128
# A tile is cleared for each bag, and most bags are short.
BAG_ROWS = 8

MATMUL_DEPTHS = (64, 256, 1024, 2048)
# The cube unit multiplies blocks of 16 by 16.
MATMUL_MIN_SIDE = 16
MATMUL_MAX_ROWS = 128
MATMUL_MAX_COLUMNS = 128
# Longer rows of `a` are streamed in pieces. Few of them would fit on the chip whole, and reading
# `b` again for every few rows moves more bytes than gathering them again for each column tile.
LONGEST_RESIDENT_ROW = 256
STREAMED_BYTES = 512

# The cube unit spends as long on an absent query as on a real one, so a few get a small tile.
QUERY_TILES = (MATMUL_MIN_SIDE, 64)
SCORE_DEPTH = 64


@dataclass(frozen=True)
class RowPlan:
    """A tile of `rows` by `columns`, and how many cores share each axis of the work."""

    rows: int
    columns: int
    layer_parts: int = 1
    row_parts: int = 1
    column_parts: int = 1

    @property
    def cores(self) -> int:
        return self.layer_parts * self.row_parts * self.column_parts


@dataclass(frozen=True)
class ElementPlan:
    elements: int
    cores: int


@dataclass(frozen=True)
class MatmulPlan:
    """`rows` by `depth` of `a` meets `depth` by `columns` of `b`."""

    rows: int
    columns: int
    depth: int
    resident: bool  # one tile holds whole rows of `a`, and serves every column tile
    cores: int
    tiles_per_task: int = 1  # cores share out the product's tiles in runs of this many


@dataclass(frozen=True)
class ScorePlan:
    """`queries` by `depth` meets `depth` elements of each of `SCORE_BLOCK` rows."""

    queries: int
    depth: int
    cores: int


def is_narrow(width: int) -> bool:
    return width < NARROWEST_ROW


def plan_rows(chip: Chip, count: int, width: int, item_bytes: int, layers: int = 1) -> RowPlan:
    """Plan `layers` times `count` rows, held on the chip at `item_bytes` an element.

    One axis is split: the first of layers, columns and rows that occupies every core, or else the
    longest. Layers and columns come first because there no two cores meet on an address.
    """
    layer_parts, column_parts, row_parts = (
        min(pieces, chip.vector_cores) for pieces in (layers, width // COLUMN_BLOCK, count)
    )
    cores = max(layer_parts, column_parts, row_parts)
    by_layers = layer_parts == cores
    by_columns = column_parts == cores and not by_layers
    columns = _tile_columns(_ceil_div(width, cores) if by_columns else width)
    rows = _floor_power_of_two(chip.ub_bytes // (LIVE_ROW_TILES * columns * item_bytes))
    if by_layers:
        return RowPlan(rows, columns, layer_parts=cores)
    if by_columns:
        return RowPlan(rows, columns, column_parts=cores)
    return RowPlan(rows, columns, row_parts=cores)


def plan_whole_rows(chip: Chip, count: int, width: int) -> RowPlan:
    """Plan for a kernel that takes one row at a time and must see all of it."""
    return RowPlan(1, _tile_columns(width), row_parts=min(count, chip.vector_cores))


def plan_bags(chip: Chip, bags: int, width: int) -> RowPlan:
    """Plan for summing bags of rows in float32. No bag is shared, except by columns."""
    plan = plan_rows(chip, bags, width, item_bytes=4)
    return replace(plan, rows=min(plan.rows, BAG_ROWS))


def plan_steps(chip: Chip, count: int, width: int) -> RowPlan:
    """Plan `count` gradients. The tile depends on `width` alone, and so does a row's result."""
    plan = plan_whole_rows(chip, count, width)
    # Half of the UB is left to the row, its state and the optimizer's intermediate results.
    rows = _floor_power_of_two(chip.ub_bytes // (2 * LIVE_ROW_TILES * plan.columns * 4))
    return replace(plan, rows=min(rows, BAG_ROWS))


def plan_elements(chip: Chip, count: int, tile: int = SIMT_THREADS) -> ElementPlan:
    return ElementPlan(tile, cores=min(_ceil_div(count, tile), chip.vector_cores))


def plan_matmul(chip: Chip, count: int, k: int, n: int, item_bytes: int) -> MatmulPlan:
    """Plan `count` rows of `k` elements times a `k` by `n` matrix.

    The tile depends on `k` and the type alone, so that a row's sum has one order in every batch.
    """
    resident = k <= LONGEST_RESIDENT_ROW
    depth = min(d for d in MATMUL_DEPTHS if k <= d) if resident else STREAMED_BYTES // item_bytes
    rows, columns = _matmul_tile(chip, depth, item_bytes)
    tiles = _ceil_div(count, rows) * _ceil_div(n, columns)
    return MatmulPlan(rows, columns, depth, resident, cores=min(tiles, chip.cube_cores))


def plan_transform(chip: Chip, count: int, width: int, item_bytes: int) -> MatmulPlan | None:
    """Plan a product that overwrites its rows, unless they are too long for the chip to hold.

    One core reads all of a row before it writes any of it, and no other core touches that row.
    """
    depth = min((d for d in MATMUL_DEPTHS if width <= d), default=None)
    if depth is None:
        return None
    rows, columns = _matmul_tile(chip, depth, item_bytes)
    if rows < MATMUL_MIN_SIDE:
        return None
    cores = min(_ceil_div(count, rows), chip.cube_cores)
    return MatmulPlan(rows, columns, depth, True, cores, tiles_per_task=_ceil_div(width, columns))


def plan_scores(chip: Chip, count: int, query_count: int) -> ScorePlan:
    """Plan `count` rows. The depth is fixed, so that a score's sum has one order in every call."""
    queries = next((tile for tile in QUERY_TILES if tile >= query_count), QUERY_TILES[-1])
    return ScorePlan(queries, SCORE_DEPTH, min(_ceil_div(count, SCORE_BLOCK), chip.cube_cores))


def _matmul_tile(chip: Chip, depth: int, item_bytes: int) -> tuple[int, int]:
    # The gathered tile lies in the UB twice, as rows and in the cube's layout, beside the product.
    rows = _floor_power_of_two(chip.ub_bytes // (3 * item_bytes * depth))
    columns = _floor_power_of_two(chip.l1_bytes // (4 * item_bytes * depth))
    return min(rows, MATMUL_MAX_ROWS), min(columns, MATMUL_MAX_COLUMNS)


def _tile_columns(width: int) -> int:
    return next((columns for columns in ROW_TILE_COLUMNS if columns >= width), ROW_TILE_COLUMNS[-1])


def _ceil_div(total: int, size: int) -> int:
    return -(-total // size)


def _floor_power_of_two(value: int) -> int:
    return 1 << (value.bit_length() - 1)
