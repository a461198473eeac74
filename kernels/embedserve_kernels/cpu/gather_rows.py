"""Reading rows."""

from torch import Tensor

from embedserve_kernels.cpu.jit import kernel
from embedserve_kernels.cpu.rows import (
    Indices,
    copy_row,
    index_at,
    indices_of,
    prefetch_row,
    rows_ahead,
    work_bytes,
)
from embedserve_kernels.cpu.threads import run_ranges


def gather_rows(source: Tensor, indices: Tensor, out: Tensor) -> None:
    count, width = out.shape
    row_bytes = width * out.element_size()

    def gather_range(start: int, stop: int) -> None:
        batch = indices_of(indices, start, stop)
        _gather(source.data_ptr(), row_bytes, batch, out.data_ptr() + start * row_bytes)

    run_ranges(gather_range, count, work_bytes(count, row_bytes))


@kernel
def _gather(table: int, row_bytes: int, indices: Indices, out: int) -> None:
    count, ahead = indices[2], rows_ahead(row_bytes)
    for position in range(-ahead, count):
        if position + ahead < count:
            prefetch_row(table + index_at(indices, position + ahead) * row_bytes, row_bytes)
        if position >= 0:
            row = table + index_at(indices, position) * row_bytes
            copy_row(out + position * row_bytes, row, row_bytes)
