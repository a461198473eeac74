"""Reading single elements along the middle axis of a (before, rows, after) view."""

from torch import Tensor

from embedserve_kernels.cpu.copying import copy_element
from embedserve_kernels.cpu.indices import Indices, index_at, indices_of
from embedserve_kernels.cpu.jit import kernel
from embedserve_kernels.cpu.threads import run_ranges


def gather_elements(source: Tensor, indices: Tensor, out: Tensor) -> None:
    if not out.numel():
        return
    before, count, after = out.shape
    sizes = (source.shape[1], count, after, out.element_size())

    def gather_range(start: int, stop: int) -> None:
        _gather(source.data_ptr(), sizes, indices_of(indices), out.data_ptr(), start, stop)

    run_ranges(gather_range, before * count, out.nbytes + indices.nbytes)


@kernel
def _gather(
    source: int, sizes: tuple[int, int, int, int], indices: Indices, out: int, start: int, stop: int
) -> None:
    """Fill lines `start` to `stop` of `out`, seen as (before * count, after)."""
    rows, count, after, size = sizes
    row_bytes = after * size
    while start < stop:
        slab = source + start // count * rows * row_bytes
        slab_stop = min(stop, start - start % count + count)
        column = 0
        for position in range(start * after, slab_stop * after):
            element = slab + index_at(indices, position) * row_bytes + column
            copy_element(out + position * size, element, size)
            column = 0 if column + size == row_bytes else column + size
        start = slab_stop
