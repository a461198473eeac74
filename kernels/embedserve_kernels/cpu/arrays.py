"""The server's three commonest calls, on NumPy arrays and on one thread.

They run the same kernels as the operators on tensors. Making tensors would take a small call
several times as long as its work. Nothing is checked: arrays are contiguous, and indices are int64
and in range.
"""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from embedserve_kernels.cpu.fold import ADD, fold_rows
from embedserve_kernels.cpu.formats import FLOAT32
from embedserve_kernels.cpu.gather_rows import _gather
from embedserve_kernels.cpu.indices import Indices
from embedserve_kernels.cpu.jit import inline, kernel
from embedserve_kernels.cpu.pool_rows import ABSENT, sum_bags

Array: TypeAlias = NDArray[Any]


@inline
def _address(array: Array) -> int:
    return int(np.int64(array.ctypes.data))


@inline
def _indices(array: Array) -> Indices:
    return _address(array), array.itemsize, len(array)


@kernel
def gather_bytes(source: Array, indices: Array, out: Array) -> None:
    """`out[i] = source[indices[i]]`, where both are uint8, (rows, bytes of a row)."""
    _gather(_address(source), source.shape[1], _indices(indices), _address(out))


@kernel
def add_float32(target: Array, indices: Array, values: Array, alpha: float) -> bool:
    """`target[indices[i]] += alpha * values[i]`, in batch order. True if a result overflowed."""
    sizes, whole, rule = (1, len(target), target.shape[1]), (0, 1, False), (ADD, alpha, True)
    table, updates = _address(target), _address(values)
    return fold_rows(FLOAT32, table, sizes, _indices(indices), whole, FLOAT32, updates, rule)


@kernel
def pool_float32(source: Array, indices: Array, offsets: Array, weights: Array, out: Array) -> None:
    """As `pool_rows`, into `out`, (bags, width). Empty `weights` are all 1."""
    scales = _address(weights) if len(weights) else ABSENT
    bags = (_address(offsets), _address(indices), scales, len(indices))
    sum_bags(FLOAT32, _address(source), source.shape[1], bags, 0, len(out), _address(out))
