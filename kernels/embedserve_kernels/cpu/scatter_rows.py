"""Overwriting rows. Each is written by one thread in batch order, so the last update wins."""

from torch import Tensor

from embedserve_kernels.cpu.copying import copy_row
from embedserve_kernels.cpu.indices import Indices, indices_of
from embedserve_kernels.cpu.intrinsics import prefetch
from embedserve_kernels.cpu.jit import kernel
from embedserve_kernels.cpu.plan import make_plan, work_bytes
from embedserve_kernels.cpu.threads import count_parts, run_parts, run_ranges


def scatter_rows_(target: Tensor, indices: Tensor, values: Tensor, *, unique: bool = False) -> None:
    count, width = values.shape
    row_bytes = width * values.element_size()
    work = work_bytes(count, row_bytes)

    def scatter_range(start: int, stop: int) -> None:
        batch, rows = indices_of(indices, start, stop), values.data_ptr() + start * row_bytes
        _scatter(target.data_ptr(), row_bytes, batch, 0, 1, rows)

    def scatter_owned(part: int) -> None:
        _scatter(target.data_ptr(), row_bytes, indices_of(indices), part, parts, values.data_ptr())

    if unique:
        run_ranges(scatter_range, count, work)
    else:
        parts = count_parts(work)
        run_parts(scatter_owned, parts)


@kernel
def _scatter(
    table: int, row_bytes: int, indices: Indices, part: int, parts: int, values: int
) -> None:
    plan = make_plan(table, row_bytes, indices, part, parts, False)
    for step in range(len(plan.positions)):
        prefetch(plan.later[step])
        value = values + plan.positions[step] * row_bytes
        copy_row(plan.rows[step], value, row_bytes, plan.soon[step], value)
