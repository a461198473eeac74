"""Overwriting single elements: a sparse vector written into a dense one."""

from torch import Tensor

from embedserve_kernels.cpu.intrinsics import copy_bytes, prefetch
from embedserve_kernels.cpu.jit import kernel
from embedserve_kernels.cpu.plan import Positions, count_positions, position_at, share
from embedserve_kernels.cpu.rows import (
    LINES_IN_FLIGHT,
    Indices,
    copy_element,
    index_at,
    indices_of,
)
from embedserve_kernels.cpu.threads import count_parts, run_parts

_SHORTEST_RUN = 16


def scatter_elements_(
    target: Tensor, indices: Tensor, values: Tensor, *, index_base: int = 0
) -> None:
    batch, size = indices_of(indices), values.element_size()
    parts = count_parts(batch[2] * size)

    def scatter_owned(part: int) -> None:
        if (positions := share(batch, size, part, parts)) is not None:
            start = target.data_ptr() - index_base * size
            _scatter(start, size, indices_of(indices), positions, values.data_ptr())

    run_parts(scatter_owned, parts)


@kernel
def _scatter(target: int, size: int, indices: Indices, positions: Positions, values: int) -> None:
    count, step = count_positions(positions, indices), 0
    while step < count:
        first = position_at(positions, step)
        start = index_at(indices, first)
        run = 1
        while (
            step + run < count
            and position_at(positions, step + run) == first + run
            and index_at(indices, first + run) == start + run
        ):
            run += 1
        if run >= _SHORTEST_RUN:
            copy_bytes(target + start * size, values + first * size, run * size)
            step += run
            continue
        # Looking for a run only now and then keeps scattered indices free of its branches.
        stop = min(step + _SHORTEST_RUN, count)
        while step < stop:
            coming = position_at(positions, min(step + LINES_IN_FLIGHT, count - 1))
            prefetch(target + index_at(indices, coming) * size)
            position = position_at(positions, step)
            element = target + index_at(indices, position) * size
            copy_element(element, values + position * size, size)
            step += 1
