"""A tensor of indices as kernels see it."""

from typing import TypeAlias

import numpy as np
from torch import Tensor

from embedserve_kernels.cpu.intrinsics import read_integer
from embedserve_kernels.cpu.jit import inline, kernel

# Address, bytes per index, count. With the size read at run time, int32 and int64 share one kernel.
Indices: TypeAlias = tuple[int, int, int]


def indices_of(tensor: Tensor, start: int = 0, stop: int | None = None) -> Indices:
    """All of `tensor`, or its elements from `start` to `stop`."""
    size = tensor.element_size()
    count = tensor.numel() if stop is None else stop - start
    return tensor.data_ptr() + start * size, size, count


@inline
def index_at(indices: Indices, position: int) -> int:
    address, size, _ = indices
    index: int = (
        read_integer(address + 8 * position, 8)
        if size == 8
        else read_integer(address + 4 * position, 4)
    )
    return index


def all_within(tensor: Tensor, start: int, stop: int) -> bool:
    """`tensor` is contiguous."""
    return _all_within(indices_of(tensor), start, stop)


@kernel
def _all_within(indices: Indices, start: int, stop: int) -> bool:
    signs = np.int64(0)
    for position in range(indices[2]):
        index = index_at(indices, position)
        signs |= index | (index - start) | (stop - 1 - index)
    return bool(signs >= 0)
