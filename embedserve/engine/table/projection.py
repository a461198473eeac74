"""A table's rows times a matrix, kept in a further column over the same slots."""

import numpy as np
from torch import Tensor

from embedserve.core.dtypes import Array
from embedserve.core.limits import MIB
from embedserve.engine.device.interface import Device

# About a millisecond of multiplying on a CPU core: the longest that a build holds up a request.
_STEP_MULTIPLICATIONS = 32_000_000
_STEP_BYTES = 4 * MIB


class ProjectedRows:
    """Pushes refresh it from the start, while `build` works through the rows that were there."""

    def __init__(self, device: Device, matrix: Array, slot_count: int) -> None:
        self.matrix = matrix.copy()
        self.column = device.column(matrix.shape[1], matrix.dtype)
        self.column.grow(slot_count)
        self._device = device
        self._staged = device.stage(self.matrix)[0].clone()
        self._unbuilt = range(1, slot_count)

    @property
    def built(self) -> bool:
        return not self._unbuilt

    def refresh(self, rows: Tensor, distinct_slots: Tensor) -> None:
        self._device.kernels.gather_matmul_scatter(
            rows, self._staged, distinct_slots, self.column.tensor, unique=True
        )

    def build(self, rows: Tensor) -> None:
        """Project a few more of the rows that were there at the start."""
        row_bytes = sum(self.matrix.shape) * self.matrix.itemsize
        count = max(16, min(_STEP_MULTIPLICATIONS // self.matrix.size, _STEP_BYTES // row_bytes))
        step, self._unbuilt = self._unbuilt[:count], self._unbuilt[count:]
        self.refresh(rows, *self._device.stage(np.arange(step.start, step.stop)))
        self._device.wait()

    def of(self, rows: Tensor) -> Tensor:
        """The projection of rows that are not in the table."""
        (positions,) = self._device.stage(np.arange(len(rows)))
        product = rows.new_empty((len(rows), self.matrix.shape[1]))
        self._device.kernels.gather_matmul_scatter(
            rows, self._staged, positions, product, unique=True
        )
        return product
