"""What a table needs of the place where its rows live. Each device implements these two."""

from abc import ABC, abstractmethod
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from embedserve.core.bags import Bags
from embedserve.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT32, Array, DType, Positions
from embedserve_kernels.backend import Backend

TORCH_DTYPES = {
    FLOAT32: torch.float32,
    FLOAT16: torch.float16,
    BFLOAT16: torch.bfloat16,
    INT32: torch.int32,
}


class RowType(NamedTuple):
    width: int
    dtype: DType


class Device(Protocol):
    name: str
    kernels: Backend

    def column(self, width: int, dtype: DType) -> "Column":
        """A new column, without rows."""

    def stage(self, *arrays: Array) -> list[Tensor]:
        """A batch's contiguous host arrays on the device, in at most one copy. Read-only."""

    def fetch(self, tensor: Tensor) -> Array:
        """A tensor of the caller's own, on the host, once all work on it is done."""

    def wait(self) -> None:
        """Return when every kernel launched so far has finished."""


class Column(ABC):
    """A (slots, width) array on a device, with the three commonest calls on it.

    These take and give host arrays, and have finished when they return. `slots` is (n,).
    """

    def __init__(self, device: Device, row: RowType) -> None:
        self.device, self.row = device, row

    @property
    @abstractmethod
    def tensor(self) -> Tensor:
        """The whole array. Do not keep it: `grow` may move it."""

    @abstractmethod
    def grow(self, slots: int) -> None:
        """Hold at least `slots` rows, the new ones zero, or raise MemoryError and stay intact."""

    def gather(self, slots: Positions) -> Array:
        """A copy of the rows at `slots`, (n, width)."""
        out = self.tensor.new_empty((len(slots), self.row.width))
        self.device.kernels.gather_rows(self.tensor, self.device.stage(slots)[0], out)
        return self.device.fetch(out)

    def pool(self, slots: Positions, bags: Bags) -> Array:
        """Each bag's weighted sum of the rows at `slots`, (bags, width) float32."""
        return pool(self.device, self.tensor, slots, bags)

    def add(
        self, slots: Positions, values: Array, alpha: float, deterministic: bool, unique: bool
    ) -> bool:
        """`rows[slots] += alpha * values`, in place. False if all are known to stay finite."""
        rows, (indices, staged) = self.tensor, self.device.stage(slots, values)
        may_overflow = self.device.kernels.index_add_(
            rows,
            indices,
            as_operand(staged, rows),
            alpha=alpha,
            deterministic=deterministic,
            unique=unique,
        )
        self.device.wait()
        return may_overflow


def pool(device: Device, source: Tensor, indices: Positions, bags: Bags) -> Array:
    """As `Column.pool`, from any rows on the device."""
    given = () if bags.weights is None else (bags.weights,)
    staged, offsets, *weights = device.stage(indices, bags.offsets, *given)
    out = source.new_empty((len(bags), source.shape[1]), dtype=torch.float32)
    device.kernels.pool_rows(source, staged, offsets, out, weights=weights[0] if weights else None)
    return device.fetch(out)


def as_operand(values: Tensor, rows: Tensor) -> Tensor:
    """Kernels take values in the rows' type or in float32, which holds either half type exactly."""
    return values if values.dtype == rows.dtype else values.to(torch.float32)
