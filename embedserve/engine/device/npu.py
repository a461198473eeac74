"""Rows on an Ascend NPU. A shard sees one NPU, and queues all its work on that NPU's one stream."""

from itertools import accumulate
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from embedserve.core.dtypes import Array, DType
from embedserve.core.limits import MIB
from embedserve.engine.device.host import as_array, as_tensor
from embedserve.engine.device.interface import TORCH_DTYPES, Column, RowType
from embedserve_kernels.ascend.self_check import self_check
from embedserve_kernels.backend import Backend
from embedserve_kernels.dispatch import backend_for

# A push is logged before it is staged, widened and sorted, so that must not run out of memory.
# Tables leave this much free: over a dozen times the largest message.
WORKING_BYTES = 4096 * MIB
_FIRST_COLUMN_BYTES = MIB
# Each staged array starts where the device's allocator would have put it.
_ALIGNMENT_BYTES = 512


class Runtime(Protocol):
    """All that is asked of the hardware besides running kernels."""

    device: torch.device
    kernels: Backend

    def allocate(self, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        """An unfilled array on the device, or `torch.OutOfMemoryError`."""

    def pinned(self, size_bytes: int) -> Tensor:
        """Bytes on the host, which are not handed out again while a copy from them is under way."""

    def upload(self, pinned: Tensor) -> Tensor:
        """Queue a copy to the device."""

    def free_bytes(self) -> int: ...

    def synchronize(self) -> None: ...


class TorchNpu:
    """The real thing. Both of torch_npu's allocators cache, so a batch costs no driver call."""

    def __init__(self) -> None:
        import torch_npu

        self._npu = torch_npu.npu
        if not self._npu.is_available():
            raise RuntimeError("torch_npu sees no NPU; check ASCEND_RT_VISIBLE_DEVICES and npu-smi")
        self.device = torch.device("npu", self._npu.current_device())
        self.kernels = backend_for(self.device)

    def allocate(self, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        return torch.empty((rows, width), dtype=dtype, device=self.device)

    def pinned(self, size_bytes: int) -> Tensor:
        return torch.empty(size_bytes, dtype=torch.uint8, pin_memory=True)

    def upload(self, pinned: Tensor) -> Tensor:
        return pinned.to(self.device, non_blocking=True)

    def free_bytes(self) -> int:
        self._npu.empty_cache()  # or the driver would count outgrown columns as in use
        return int(self._npu.mem_get_info(self.device)[0])

    def synchronize(self) -> None:
        self._npu.current_stream(self.device).synchronize()


class NpuDevice:
    name = "npu"

    def __init__(self, runtime: Runtime) -> None:
        self.kernels = runtime.kernels
        self._runtime = runtime

    def check(self) -> None:
        """Compile every kernel, and raise unless each agrees with the reference on this device."""
        self_check(self.kernels, self._runtime.device)

    def column(self, width: int, dtype: DType) -> Column:
        return _NpuColumn(self, self._runtime, width, dtype)

    def stage(self, *arrays: Array) -> list[Tensor]:
        padded = (array.nbytes + -array.nbytes % _ALIGNMENT_BYTES for array in arrays)
        *starts, total = accumulate(padded, initial=0)
        pinned = self._runtime.pinned(total)
        for array, start in zip(arrays, starts, strict=True):
            pinned.numpy()[start : start + array.nbytes] = array.reshape(-1).view(np.uint8)
        staged = self._runtime.upload(pinned)
        return [
            staged[start : start + array.nbytes].view(_torch_type(array.dtype)).view(array.shape)
            for array, start in zip(arrays, starts, strict=True)
        ]

    def fetch(self, tensor: Tensor) -> Array:
        self.wait()
        return as_array(tensor.cpu())

    def wait(self) -> None:
        self._runtime.synchronize()


class _NpuColumn(Column):
    """Kernels need one contiguous array, and the device cannot extend one in place.

    So a column moves to grow: within the device while both copies fit, and otherwise by way of host
    memory, which is slow but lets one table fill the device.
    """

    def __init__(self, device: NpuDevice, runtime: Runtime, width: int, dtype: DType) -> None:
        super().__init__(device, RowType(width, dtype))
        self._runtime = runtime
        self._row_bytes = width * dtype.itemsize
        self._rows: Tensor | Array = np.empty((0, width), dtype)  # an array while on the host

    @property
    def tensor(self) -> Tensor:
        return self._rows if isinstance(self._rows, Tensor) else self._move(len(self._rows))

    def grow(self, slots: int) -> None:
        held = len(self.tensor)
        if slots <= held:
            return
        spare = max(0, self._runtime.free_bytes() - WORKING_BYTES) // self._row_bytes
        if slots - held > spare:
            raise MemoryError(f"{slots - held} more rows are needed and there is room for {spare}")
        # Grow ahead, but leave half of what is spare to the other columns.
        ahead = min(max(held // 2, _FIRST_COLUMN_BYTES // self._row_bytes), spare // 2)
        wanted = max(slots, held + ahead)
        if wanted > spare:
            self._park_on_host()
        self._move(wanted)

    def _park_on_host(self) -> None:
        parked = np.empty(self.tensor.shape, self.row.dtype)
        as_tensor(parked).copy_(self.tensor)
        self._rows = parked

    def _move(self, slots: int) -> Tensor:
        """Move to a new array on the device. If there is none, the rows stay where they are."""
        try:
            new = self._runtime.allocate(slots, self.row.width, TORCH_DTYPES[self.row.dtype])
        except torch.OutOfMemoryError as error:
            raise MemoryError(str(error)) from None
        old = self._rows if isinstance(self._rows, Tensor) else as_tensor(self._rows)
        new[: len(old)].copy_(old)
        new[len(old) :].zero_()
        self._rows = new
        return new


def _torch_type(dtype: DType) -> torch.dtype:
    return as_tensor(np.empty(0, dtype)).dtype
