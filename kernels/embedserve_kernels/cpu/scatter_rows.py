"""Overwriting rows. Each is written by one thread in batch order, so the last update wins."""

from torch import Tensor

from embedserve_kernels.cpu.jit import kernel
from embedserve_kernels.cpu.plan import WHOLE_BATCH, Positions, count_positions, position_at, share
from embedserve_kernels.cpu.rows import (
    Indices,
    copy_row,
    index_at,
    indices_of,
    prefetch_row,
    rows_ahead,
    work_bytes,
)
from embedserve_kernels.cpu.threads import count_parts, run_parts, run_ranges


def scatter_rows_(target: Tensor, indices: Tensor, values: Tensor, *, unique: bool = False) -> None:
    count, width = values.shape
    row_bytes = width * values.element_size()
    work = work_bytes(count, row_bytes)

    def scatter_range(start: int, stop: int) -> None:
        batch, rows = indices_of(indices, start, stop), values.data_ptr() + start * row_bytes
        _scatter(target.data_ptr(), row_bytes, batch, WHOLE_BATCH, rows)

    def scatter_owned(part: int) -> None:
        batch = indices_of(indices)
        if (positions := share(batch, row_bytes, part, parts)) is not None:
            _scatter(target.data_ptr(), row_bytes, batch, positions, values.data_ptr())

    if unique:
        run_ranges(scatter_range, count, work)
    else:
        parts = count_parts(work)
        run_parts(scatter_owned, parts)


@kernel
def _scatter(
    table: int, row_bytes: int, indices: Indices, positions: Positions, values: int
) -> None:
    count, ahead = count_positions(positions, indices), rows_ahead(row_bytes)
    for step in range(-ahead, count):
        if step + ahead < count:
            coming = position_at(positions, step + ahead)
            prefetch_row(table + index_at(indices, coming) * row_bytes, row_bytes)
        if step >= 0:
            position = position_at(positions, step)
            row = table + index_at(indices, position) * row_bytes
            copy_row(row, values + position * row_bytes, row_bytes)
