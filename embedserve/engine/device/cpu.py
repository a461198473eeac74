"""Rows in the host's memory."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from time import perf_counter

import numpy as np
import torch
from torch import Tensor

from embedserve.core.bags import Bags
from embedserve.core.dtypes import FLOAT32, Array, DType, Positions
from embedserve.core.histogram import Histogram
from embedserve.engine.device.host import HostArray, as_array, as_tensor
from embedserve.engine.device.interface import Column, RowType, Step, as_operand
from embedserve_kernels.cpu.arrays import add_float32, gather_bytes, pool_float32
from embedserve_kernels.dispatch import backend_for

_BYTE = np.dtype(np.uint8)
UNWEIGHTED = np.empty(0, FLOAT32)


class CpuDevice:
    name = "cpu"
    is_remote = False

    def __init__(self) -> None:
        self.kernels = backend_for(torch.device("cpu"))

    def column(self, width: int, dtype: DType) -> Column:
        return CpuColumn(self, RowType(width, dtype))

    def run(self, steps: Sequence[Step]) -> bool:
        may_overflow = False
        for arrays, launch, seconds in steps:
            began_s = perf_counter()
            if launch(*map(as_tensor, arrays)):
                may_overflow = True
            if seconds:
                seconds.observe(perf_counter() - began_s)
        return may_overflow

    def collect(self, step: Step, count: int, row: RowType) -> Array:
        began_s, out = perf_counter(), np.empty((count, row.width), row.dtype)
        step.launch(*map(as_tensor, (*step.arrays, out)))
        if step.seconds:
            step.seconds.observe(perf_counter() - began_s)
        return out

    def then(self, function: Callable[[Array], None], collected: Array) -> None:
        function(collected)

    def batch(self) -> AbstractContextManager[None]:
        return nullcontext()

    def stage(self, *arrays: Array) -> list[Tensor]:
        return list(map(as_tensor, arrays))

    def fetch(self, tensor: Tensor) -> Array:
        return as_array(tensor)

    def wait(self) -> None:
        """CPU kernels have finished when they return."""

    def memory(self) -> None:
        return None


class CpuColumn(Column):
    """Hands its arrays straight to the kernels where it can, since tensors are slow to make."""

    def __init__(self, device: CpuDevice, row: RowType) -> None:
        super().__init__(device, row)
        self._rows = HostArray(row.dtype, (row.width,))
        self.host_bytes: Array
        self._row_bytes = row.width * row.dtype.itemsize
        self._is_float32 = row.dtype == FLOAT32
        self._make_views()

    @property
    def tensor(self) -> Tensor:
        return self._tensor

    def grow(self, slots: int) -> None:
        if slots > len(self._rows.array):
            del (
                self._tensor,
                self.host_bytes,
            )  # the pages can move only while nothing points into them
            try:
                self._rows.grow(slots)
            finally:
                self._make_views()

    def lookup(self, slots: Positions, seconds: Histogram | None = None) -> Array:
        began_s, out = perf_counter(), np.empty((len(slots), self._row_bytes), _BYTE)
        gather_bytes(self.host_bytes, slots, out)
        if seconds:
            seconds.observe(perf_counter() - began_s)
        return out.view(self.row.dtype)

    gather = lookup

    def pool(self, slots: Positions, bags: Bags, seconds: Histogram) -> Array:
        if not self._is_float32:
            return super().pool(slots, bags, seconds)
        began_s, out = perf_counter(), np.empty((len(bags.offsets) - 1, self.row.width), FLOAT32)
        weights = UNWEIGHTED if bags.weights is None else bags.weights
        pool_float32(self._rows.array, slots, bags.offsets, weights, out)
        seconds.observe(perf_counter() - began_s)
        return out

    def add(
        self,
        slots: Positions,
        values: Array,
        alpha: float,
        deterministic: bool,
        unique: bool,
        seconds: Histogram,
    ) -> bool:
        began_s = perf_counter()
        if self._is_float32 and values.dtype == FLOAT32:
            overflowed = add_float32(self._rows.array, slots, values, float(alpha))
        else:  # a CPU adds in batch order in either mode
            rows, indices = self._tensor, torch.from_numpy(slots)
            operand = as_operand(as_tensor(values), rows)
            overflowed = self.device.kernels.index_add_(
                rows, indices, operand, alpha=alpha, unique=unique
            )
        seconds.observe(perf_counter() - began_s)
        return overflowed

    def _make_views(self) -> None:
        self._tensor, self.host_bytes = as_tensor(self._rows.array), self._rows.array.view(_BYTE)
