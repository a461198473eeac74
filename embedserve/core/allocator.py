"""Keeps freed message buffers in the process, since faulting in fresh pages halves throughput."""

import ctypes

from embedserve.core.limits import MIB

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3


def tune_allocator() -> bool:
    """Have glibc reuse large buffers instead of mapping each anew. Returns whether it could.

    It affects the whole process, which may then hold on to 256 MiB of freed memory an arena. The
    server calls it for itself; a client that moves many rows gains from calling it too.
    """
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    settings = {_M_MMAP_THRESHOLD: 32 * MIB, _M_TRIM_THRESHOLD: 256 * MIB, _M_TOP_PAD: 64 * MIB}
    return mallopt is not None and all(mallopt(*setting) for setting in settings.items())


def release_freed_memory() -> None:
    """Have glibc give back all that it holds on to. It may take tens of milliseconds."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
