"""The CPU backend: Numba kernels, compiled for the host they run on."""

from embedserve_kernels.cpu.backend import CpuBackend

__all__ = ["CpuBackend"]
