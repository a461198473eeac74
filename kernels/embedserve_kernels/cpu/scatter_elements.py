"""Overwriting single elements: a sparse vector written into a dense one.

Each thread owns a stretch of the target and goes through the batch in order, so the last wins.
"""

from torch import Tensor

from embedserve_kernels.cpu.copying import copy_element
from embedserve_kernels.cpu.indices import Indices, index_at, indices_of
from embedserve_kernels.cpu.intrinsics import copy_bytes, prefetch
from embedserve_kernels.cpu.jit import kernel
from embedserve_kernels.cpu.threads import run_ranges

_SHORTEST_RUN = 16
_AHEAD = 32


def scatter_elements_(
    target: Tensor, indices: Tensor, values: Tensor, *, index_base: int = 0
) -> None:
    size = values.element_size()

    def scatter_stretch(start: int, stop: int) -> None:
        origin = target.data_ptr() - index_base * size
        owned = (start + index_base, stop + index_base)
        _scatter(origin, size, owned, indices_of(indices), values.data_ptr())

    run_ranges(scatter_stretch, target.numel(), indices.nbytes + values.nbytes)


@kernel
def _scatter(target: int, size: int, owned: tuple[int, int], indices: Indices, values: int) -> None:
    (start, stop), count, position = owned, indices[2], 0
    while position < count:
        first, run = index_at(indices, position), 1
        while position + run < count and index_at(indices, position + run) == first + run:
            run += 1
        if run >= _SHORTEST_RUN:
            low, high = max(first, start), min(first + run, stop)
            source = values + (position + low - first) * size
            copy_bytes(target + low * size, source, max(0, high - low) * size)
            position += run
            continue
        # Looking for a run only now and then keeps scattered indices free of its branches.
        end = min(position + _SHORTEST_RUN, count)
        while position < end:
            coming = index_at(indices, min(position + _AHEAD, count - 1))
            prefetch(target + min(max(coming, start), stop - 1) * size)
            index = index_at(indices, position)
            if start <= index < stop:
                copy_element(target + index * size, values + position * size, size)
            position += 1
