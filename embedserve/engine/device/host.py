"""Arrays in the host's memory, and the tensors over them."""

import warnings

import numpy as np
import torch
from torch import Tensor

from embedserve.core.dtypes import BFLOAT16, Array, DType
from embedserve_kernels.cpu.memory import HugePages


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
