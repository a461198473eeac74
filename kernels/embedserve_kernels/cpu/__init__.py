"""The CPU backend: Numba kernels, compiled for the host they run on."""
