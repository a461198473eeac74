"""Reading rows."""

from torch import Tensor

from embedserve_kernels.cpu.copying import copy_row
from embedserve_kernels.cpu.indices import Indices, indices_of
from embedserve_kernels.cpu.intrinsics import prefetch
from embedserve_kernels.cpu.jit import kernel
from embedserve_kernels.cpu.plan import make_plan, work_bytes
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
    plan = make_plan(table, row_bytes, indices, 0, 1, False)
    for step in range(len(plan.positions)):
        prefetch(plan.later[step])
        found = out + step * row_bytes
        copy_row(found, plan.rows[step], row_bytes, plan.soon[step], found)
