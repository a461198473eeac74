"""Host memory that behaves as an NPU's does: limited, not zeroed, and reached by counted copies."""

import ctypes
import weakref
from typing import NamedTuple

import numpy as np
import torch

from embedserve.engine.device.npu import WORKING_BYTES

_arrays = weakref.WeakValueDictionary()  # by address


def within_reach_of(tensor):
    """A table on a simulated NPU stands for those like it that lie whole rows further up."""
    table = _arrays.get(tensor.data_ptr())
    if table is None or table.shape != tensor.shape:
        return []
    row_bytes = table.shape[1] * table.element_size()
    return [
        other
        for address, other in list(_arrays.items())
        if (other.dtype, other.shape[1]) == (table.dtype, table.shape[1])
        and address > table.data_ptr()
        and (address - table.data_ptr()) % row_bytes == 0
    ]


class SimulatedNpu:
    """A `Runtime`. Tables have room for `table_bytes`."""

    device = torch.device("cpu")

    def __init__(self, kernels, table_bytes=2**30):
        self.kernels = _Queued(kernels, self)
        self.capacity_bytes = WORKING_BYTES + table_bytes
        self.used_bytes = self.peak_bytes = self.uploads = self.downloads = self.waits = 0
        self.launches = self.rereads = 0
        self._arriving = []
        self.busy = False  # something was queued and has not been waited for

    def allocate(self, rows, width, dtype):
        size_bytes = rows * width * dtype.itemsize
        if size_bytes > self.free_bytes():
            raise torch.OutOfMemoryError("NPU out of memory")
        array = torch.full((rows, width), -1, dtype=dtype)
        self._count(size_bytes)
        weakref.finalize(array.untyped_storage(), self._count, -size_bytes)
        _arrays[array.data_ptr()] = array
        return array

    def pinned(self, size_bytes):
        return torch.empty(size_bytes, dtype=torch.uint8)

    def upload(self, pinned):
        self.uploads += 1
        self.busy = True
        copy = torch.empty_like(pinned)
        copy.numpy()[:] = pinned.numpy()  # not by torch, whose operators count as launches
        return copy

    def download(self, tensor):
        """The copy holds rubbish until it is waited for."""
        self.downloads += 1
        pinned = torch.from_numpy(np.full(tensor.nbytes, 0x55, np.uint8))
        self._arriving.append((pinned, tensor))
        return pinned.view(tensor.dtype).view(tensor.shape)

    def record(self):
        return _Event(self, self.launches, self.waits)

    def free_and_total_bytes(self):
        return self.free_bytes(), self.capacity_bytes

    def free_bytes(self):
        return self.capacity_bytes - self.used_bytes

    def synchronize(self):
        self.waits += 1
        self.busy = False
        while self._arriving:
            pinned, tensor = self._arriving.pop()
            ctypes.memmove(pinned.data_ptr(), tensor.data_ptr(), tensor.nbytes)

    def _count(self, size_bytes):
        self.used_bytes += size_bytes
        self.peak_bytes = max(self.peak_bytes, self.used_bytes)


class _Event(NamedTuple):
    """Each launch takes a millisecond."""

    npu: SimulatedNpu
    launches: int
    waits: int

    def elapsed_time(self, later):
        assert self.npu.waits > later.waits, "the stream may not have reached this event"
        return later.launches - self.launches


class _Queued:
    def __init__(self, kernels, npu):
        self._kernels, self._npu = kernels, npu

    def __getattr__(self, name):
        member = getattr(self._kernels, name)

        def launch(*arguments, **options):
            self._npu.launches += 1
            self._npu.busy = name != "count_nonfinite_rows"  # which waits for its own result
            if not self._npu.busy:
                self._npu.waits += 1
                self._npu.rereads += 1
            return member(*arguments, **options)

        return launch if callable(member) else member
