"""What the CPU that Numba compiles for can do."""

import platform

import numba
from numba.core.codegen import get_host_cpu_features

_chosen = numba.config.CPU_FEATURES
_FEATURES = (get_host_cpu_features() if _chosen is None else _chosen).split(",")

HAS_AVX512 = "+avx512f" in _FEATURES
# Elsewhere LLVM converts float16 by calling a runtime library that a JIT does not have.
CONVERTS_FLOAT16 = "+f16c" in _FEATURES or platform.machine() in ("aarch64", "arm64")
