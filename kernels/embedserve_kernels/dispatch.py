"""Which backend serves a device."""

import functools
import importlib
from types import ModuleType

import torch

from embedserve_kernels.backend import ExtendedBackend


@functools.cache  # even reading `device.type` is slow next to a small call
def backend_for(device: torch.device) -> ExtendedBackend:
    """The backend for tensors on `device`. Its compiler is imported only now."""
    return _backend_of_type(device.type)


@functools.cache
def shortcuts() -> ModuleType:
    """`cpu.shortcuts`, imported late like the rest of Numba."""
    return importlib.import_module("embedserve_kernels.cpu.shortcuts")


@functools.cache
def _backend_of_type(device_type: str) -> ExtendedBackend:
    if device_type == "cpu":
        from embedserve_kernels.cpu import CpuBackend

        return CpuBackend()
    if device_type == "npu":
        from embedserve_kernels.ascend import AscendBackend

        return AscendBackend()
    raise ValueError(f"there are kernels for cpu and npu tensors, not for {device_type}")
