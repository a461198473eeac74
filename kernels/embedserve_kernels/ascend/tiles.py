"""How a call is cut into tiles and spread over cores: pure functions of shape, type and chip.

Every distinct tile is a separate compilation, so sizes come from short lists. A tile wider than a
row costs no memory traffic, because transfers are masked to the row.
"""

from dataclasses import dataclass, replace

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
# The compiler's prefix sum needs scratch of many times its input.
MASK_TILE = 1024
# A tile is cleared for each bag, and most bags are short.
BAG_ROWS = 8

MATMUL_DEPTHS = (64, 256, 1024, 2048)
# The cube unit multiplies blocks of 16 by 16.
MATMUL_MIN_SIDE = 16
MATMUL_MAX_ROWS = 64
MATMUL_MAX_COLUMNS = 128
# Beyond the largest depth, rows of `a` do not fit on the chip and are streamed in pieces.
STREAMED_DEPTH = 256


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
class MatmulPlan(RowPlan):
    """`rows` by `depth` of `a` meets `depth` by `columns` of `b`."""

    depth: int = STREAMED_DEPTH
    resident: bool = False  # one tile holds whole rows of `a`, and serves every column tile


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
    # The gathered tile lies in the UB twice, as rows and in the cube's layout, beside the product.
    a_elements = chip.ub_bytes // (3 * item_bytes)
    b_elements = chip.l1_bytes // (4 * item_bytes)
    fitting = (d for d in MATMUL_DEPTHS if k <= d <= a_elements // MATMUL_MIN_SIDE)
    depth = next(fitting, STREAMED_DEPTH)
    rows = min(_floor_power_of_two(a_elements // depth), MATMUL_MAX_ROWS)
    columns = min(_floor_power_of_two(b_elements // depth), MATMUL_MAX_COLUMNS)
    # Cores that a short batch leaves idle take a part of the columns.
    row_parts = min(_ceil_div(count, rows), chip.cube_cores)
    column_parts = min(_ceil_div(n, columns), chip.cube_cores // row_parts)
    return MatmulPlan(
        rows,
        columns,
        row_parts=row_parts,
        column_parts=column_parts,
        depth=depth,
        resident=k <= depth,
    )


def _tile_columns(width: int) -> int:
    return next((columns for columns in ROW_TILE_COLUMNS if columns >= width), ROW_TILE_COLUMNS[-1])


def _ceil_div(total: int, size: int) -> int:
    return -(-total // size)


def _floor_power_of_two(value: int) -> int:
    return 1 << (value.bit_length() - 1)
