"""Where rows live. Table logic sees only this interface, so each device is one more class."""

import warnings
from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from embedserve.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT32, Array, DType
from embedserve_kernels.backend import Backend
from embedserve_kernels.cpu.memory import HugePages
from embedserve_kernels.dispatch import backend_for

TORCH_DTYPES = {
    FLOAT32: torch.float32,
    FLOAT16: torch.float16,
    BFLOAT16: torch.bfloat16,
    INT32: torch.int32,
}


class RowType(NamedTuple):
    width: int
    dtype: DType


class Column(Protocol):
    """A (slots, width) array on a device."""

    row: RowType

    @property
    def tensor(self) -> Tensor:
        """The whole array. Do not keep it: `grow` may move it."""

    def grow(self, slots: int) -> None:
        """Hold at least `slots` rows, the new ones zero, or raise MemoryError and stay intact."""


class Device(Protocol):
    name: str
    kernels: Backend

    def column(self, width: int, dtype: DType) -> Column:
        """A new column, without rows."""

    def stage(self, *arrays: Array) -> list[Tensor]:
        """A batch's contiguous host arrays on the device, in at most one copy. Read-only."""

    def fetch(self, tensor: Tensor) -> Array:
        """A tensor of the caller's own, on the host, once all work on it is done."""

    def collect(self, launch: Callable[[Tensor], None], count: int, row: RowType) -> Array:
        """The `count` rows that `launch` writes to the tensor that it is given, on the host."""

    def wait(self) -> None:
        """Return when every kernel launched so far has finished."""


class CpuDevice:
    name = "cpu"

    def __init__(self) -> None:
        self.kernels = backend_for(torch.device("cpu"))

    def column(self, width: int, dtype: DType) -> Column:
        return _HostColumn(width, dtype)

    def stage(self, *arrays: Array) -> list[Tensor]:
        return list(map(as_tensor, arrays))

    def fetch(self, tensor: Tensor) -> Array:
        return as_array(tensor)

    def collect(self, launch: Callable[[Tensor], None], count: int, row: RowType) -> Array:
        rows = np.empty((count, row.width), row.dtype)  # several times cheaper than by torch
        launch(as_tensor(rows))
        return rows

    def wait(self) -> None:
        """CPU kernels have finished when they return."""


class HostArray:
    """A zero-filled array on huge pages that grows without being copied."""

    def __init__(self, dtype: DType, row_shape: tuple[int, ...] = ()) -> None:
        self._row = np.dtype((dtype, row_shape))
        self._pages = HugePages(self._row.itemsize)
        self._view(1)

    def grow(self, rows: int) -> None:
        length = len(self.array)
        if rows <= length:
            return
        # Untouched pages cost nothing, so grow ahead and seldom.
        wanted = max(rows, length + length // 4)
        del self.array  # the pages can move only while nothing points into them
        try:
            self._pages.grow(wanted * self._row.itemsize)
            length = wanted
        finally:
            self._view(length)

    def _view(self, rows: int) -> None:
        flat = self._pages.array[: rows * self._row.itemsize].view(self._row.base)
        self.array: Array = flat.reshape(rows, *self._row.shape)


class _HostColumn:
    def __init__(self, width: int, dtype: DType) -> None:
        self.row = RowType(width, dtype)
        self._rows = HostArray(dtype, (width,))
        self.tensor = as_tensor(self._rows.array)

    def grow(self, slots: int) -> None:
        if slots > len(self._rows.array):
            del self.tensor
            try:
                self._rows.grow(slots)
            finally:
                self.tensor = as_tensor(self._rows.array)


def as_tensor(array: Array) -> Tensor:
    """A CPU tensor over the array's memory."""
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def as_array(tensor: Tensor) -> Array:
    """An array over the CPU tensor's memory."""
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(BFLOAT16)
    return tensor.numpy()


# Requests are read where they arrive, in immutable bytes, and no kernel writes to its inputs.
warnings.filterwarnings("ignore", "The given NumPy array is not writable", module=__name__)
