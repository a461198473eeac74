"""A tensor of indices as kernels see it."""

from typing import TypeAlias

import numpy as np
from torch import Tensor

from embedserve_kernels.cpu.intrinsics import read_element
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
        read_element(address, position, 8) if size == 8 else read_element(address, position, 4)
    )
    return index


@kernel
def all_within(indices: Indices, start: int, stop: int) -> bool:
    greatest = np.uint64(0)  # an index below `start` wraps around
    for position in range(indices[2]):
        greatest = max(greatest, np.uint64(index_at(indices, position) - start))
    return bool(indices[2] == 0 or greatest < np.uint64(stop - start))


@kernel
def all_ascend(indices: Indices, least_last: int, most_last: int) -> bool:
    """Whether they start with 0, never fall, and end within these bounds."""
    if not indices[2] or index_at(indices, 0) != 0:
        return False
    falls = 0
    for position in range(1, indices[2]):
        falls += index_at(indices, position) < index_at(indices, position - 1)
    return falls == 0 and least_last <= index_at(indices, indices[2] - 1) <= most_last
