"""Copying a sequence to where a mask is true."""

from torch import Tensor

from embedserve_kernels.cpu.copying import copy_element
from embedserve_kernels.cpu.intrinsics import copy_bytes, read_integer
from embedserve_kernels.cpu.jit import kernel
from embedserve_kernels.cpu.threads import run_ranges

_EIGHT_TRUE = 0x0101_0101_0101_0101


def masked_scatter_(target: Tensor, mask: Tensor, source: Tensor) -> None:
    size = target.element_size()

    def scatter_range(start: int, stop: int) -> None:
        used = _count_true(mask.data_ptr(), start) if start else 0
        elements, flags = target.data_ptr() + start * size, mask.data_ptr() + start
        _scatter(elements, size, flags, stop - start, source.data_ptr() + used * size)

    run_ranges(scatter_range, target.numel(), target.nbytes)


@kernel
def _count_true(mask: int, count: int) -> int:
    total = 0
    for position in range(count):
        total += read_integer(mask + position, 1) != 0
    return total


@kernel
def _scatter(target: int, size: int, mask: int, count: int, source: int) -> None:
    for start in range(0, count, 8):
        if start + 8 <= count:
            flags = read_integer(mask + start, 8)
            if flags == 0:
                continue
            if flags == _EIGHT_TRUE:
                copy_bytes(target + start * size, source, 8 * size)
                source += 8 * size
                continue
        for position in range(start, min(start + 8, count)):
            # A mixed mask defeats branch prediction, so an unchosen element is copied to itself.
            element, chosen = target + position * size, read_integer(mask + position, 1) != 0
            copy_element(element, element + chosen * (source - element), size)
            source += chosen * size
