"""`target[..., indices[i], :] += alpha * values[..., i, :]`, by atomics or by one owner a row."""

import torch
import triton.language as tl
from torch import Tensor

from .add_elements import add_elements_atomically
from .chips import Chip
from .groups import group, is_tail, load_keys, load_order, my_groups
from .language import (
    element,
    extent,
    load_row,
    load_tile,
    my_columns,
    my_share,
    row_of,
    store_row,
    widen,
    with_row,
)
from .launch import scale_for, tile_kernel
from .tiles import is_narrow, plan_rows


@tile_kernel
def add_rows(
    target: tl.tensor,
    indices: tl.tensor,
    values: tl.tensor,
    alpha: tl.tensor,
    layers: tl.int64,
    height: tl.int64,
    count: tl.int64,
    width: tl.int64,
    layer_parts: tl.int64,
    row_parts: tl.int64,
    column_parts: tl.int64,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One 2-D load, one scale, one atomic store a row. The transfer engine does the adding."""
    layer_begin, layer_end = my_share(layers, layer_parts)
    begin, end = my_share(count, row_parts)
    column_begin, column_end = my_columns(width, column_parts)
    lanes = tl.arange(0, COLUMNS)
    for layer in range(layer_begin, layer_end):
        for column in range(column_begin, column_end, COLUMNS):
            columns = extent(column, column_end, COLUMNS)
            table = target + layer * height * width + column
            for first in range(begin, end, ROWS):
                rows = extent(first, end, ROWS)
                updates = values + (layer * count + first) * width + column
                tile = load_tile(updates, width, rows, columns, ROWS, COLUMNS)
                scaled = (widen(tile) * alpha).to(target.dtype.element_ty)
                block = load_row(indices + first, rows, ROWS)
                for i in range(rows):
                    row = table + element(block, i) * width
                    tl.atomic_add(row + lanes, row_of(scaled, i), mask=lanes < columns)


@tile_kernel
def add_groups(
    target: tl.tensor,
    keys: tl.tensor,
    order: tl.tensor,
    search_steps: tl.int64,
    values: tl.tensor,
    alpha: tl.tensor,
    layers: tl.int64,
    height: tl.int64,
    count: tl.int64,
    width: tl.int64,
    layer_parts: tl.int64,
    row_parts: tl.int64,
    column_parts: tl.int64,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A row's owner reads it once, adds its updates in batch order, and rounds it once.

    Scaling and adding are separate loops. No option forbids this compiler a fused multiply-add, and
    it would move the scaling of a whole tile down beside the add; across loops it can do neither.
    """
    layer_begin, layer_end = my_share(layers, layer_parts)
    begin, end = my_groups(keys, count, search_steps, row_parts)
    column_begin, column_end = my_columns(width, column_parts)
    for layer in range(layer_begin, layer_end):
        for column in range(column_begin, column_end, COLUMNS):
            columns = extent(column, column_end, COLUMNS)
            table = target + layer * height * width + column
            updates = values + layer * count * width + column
            total = widen(tl.zeros((COLUMNS,), target.dtype.element_ty))
            previous = tl.full((), -1, tl.int64)
            for first in range(begin, end, ROWS):
                rows = extent(first, end, ROWS)
                scaled = tl.zeros((ROWS, COLUMNS), total.dtype)
                places = load_order(order, first, rows, search_steps, ROWS)
                block, following = load_keys(keys, first, rows, count, ROWS)
                for i in range(rows):
                    update = load_row(updates + element(places, i) * width, columns, COLUMNS)
                    scaled = with_row(scaled, i, widen(update) * alpha)
                for i in range(rows):
                    key = element(block, i)
                    if key != previous:
                        total = widen(load_row(table + key * width, columns, COLUMNS))
                    total += row_of(scaled, i)
                    if is_tail(block, following, i, rows):
                        store_row(table + key * width, columns, total)
                    previous = key


def index_add_(
    chip: Chip,
    target: Tensor,
    indices: Tensor,
    values: Tensor,
    *,
    alpha: float,
    deterministic: bool,
    unique: bool,
) -> None:
    layers = len(target) if target.dim() == 3 else 1
    height, width = target.shape[-2:]
    scale = scale_for(target, alpha)
    plan = plan_rows(chip, len(indices), width, torch.float32.itemsize, layers)
    sizes = (layers, height, len(indices), width)
    parts = (plan.layer_parts, plan.row_parts, plan.column_parts)
    tile = {"ROWS": plan.rows, "COLUMNS": plan.columns}

    # A row with one update has only one order to add it in.
    if (deterministic and not unique) or not _atomics_round_once(target, values, alpha, unique):
        groups = group(indices, unique=unique)
        add_groups.launch(plan.cores, target, *groups, values, scale, *sizes, *parts, **tile)
    elif is_narrow(width):
        add_elements_atomically(chip, target, indices, values, scale)
    else:
        add_rows.launch(plan.cores, target, indices, values, scale, *sizes, *parts, **tile)


def add_elements_(
    chip: Chip,
    target: Tensor,
    indices: Tensor,
    values: Tensor,
    *,
    index_base: int,
    alpha: float,
    deterministic: bool,
) -> None:
    """`index_add_` on rows of one element."""
    target, values = target[:, None], values[:, None]
    if deterministic or not _atomics_round_once(target, values, alpha, unique=False):
        rows = indices - index_base if index_base else indices
        index_add_(chip, target, rows, values, alpha=alpha, deterministic=True, unique=False)
    else:
        add_elements_atomically(chip, target, indices, values, scale_for(target, alpha), index_base)


def _atomics_round_once(target: Tensor, values: Tensor, alpha: float, unique: bool) -> bool:
    """Whether atomics in the target's type keep the promise of float32 sums."""
    if target.element_size() == 4:
        return True
    # A half-precision atomic rounds its operand and then its sum, so it must be a row's only update
    # and already exact. The SIMT threads that take narrow rows have no such atomic.
    exact = alpha == 1 and values.dtype == target.dtype
    return unique and exact and not is_narrow(target.shape[-1])
