"""Host memory that behaves as an NPU's does: limited, not zeroed, and reached by counted copies."""

import weakref

import torch

from embedserve.engine.device.npu import WORKING_BYTES


class SimulatedNpu:
    """A `Runtime`. Tables have room for `table_bytes`."""

    device = torch.device("cpu")

    def __init__(self, kernels, table_bytes=2**30):
        self.kernels = _Queued(kernels, self)
        self.capacity_bytes = WORKING_BYTES + table_bytes
        self.used_bytes = self.peak_bytes = self.uploads = 0
        self.busy = False  # something was queued and has not been waited for

    def allocate(self, rows, width, dtype):
        size_bytes = rows * width * dtype.itemsize
        if size_bytes > self.free_bytes():
            raise torch.OutOfMemoryError("NPU out of memory")
        array = torch.full((rows, width), -1, dtype=dtype)
        self._count(size_bytes)
        weakref.finalize(array.untyped_storage(), self._count, -size_bytes)
        return array

    def pinned(self, size_bytes):
        return torch.empty(size_bytes, dtype=torch.uint8)

    def upload(self, pinned):
        self.uploads += 1
        self.busy = True
        return pinned.clone()

    def free_bytes(self):
        return self.capacity_bytes - self.used_bytes

    def synchronize(self):
        self.busy = False

    def _count(self, size_bytes):
        self.used_bytes += size_bytes
        self.peak_bytes = max(self.peak_bytes, self.used_bytes)


class _Queued:
    def __init__(self, kernels, npu):
        self._kernels, self._npu = kernels, npu

    def __getattr__(self, name):
        self._npu.busy = name != "count_nonfinite_rows"  # which waits for its own result
        return getattr(self._kernels, name)
