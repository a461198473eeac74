"""Growable memory on huge pages, which spare a random row access its page-table walk."""

import ctypes
import mmap
import os
import weakref

import numpy as np
from numpy.typing import NDArray

HUGE_PAGE_BYTES = 2 << 20

_MAP_FAILED = ctypes.c_size_t(-1).value
_MREMAP_MAYMOVE, _MREMAP_FIXED = 1, 2
_WORD, _INT = ctypes.c_size_t, ctypes.c_int

# The mmap module can neither align a mapping nor choose where it moves to.
_libc = ctypes.CDLL(None, use_errno=True)
_mmap = ctypes.CFUNCTYPE(_WORD, _WORD, _WORD, _INT, _INT, _INT, _WORD, use_errno=True)(
    ("mmap", _libc)
)
_munmap = ctypes.CFUNCTYPE(_INT, _WORD, _WORD)(("munmap", _libc))
_madvise = ctypes.CFUNCTYPE(_INT, _WORD, _WORD, _INT)(("madvise", _libc))
_mremap = (
    ctypes.CFUNCTYPE(_WORD, _WORD, _WORD, _WORD, _INT, _WORD, use_errno=True)(("mremap", _libc))
    if hasattr(_libc, "mremap")
    else None
)


class HugePages:
    """Zero-filled private memory. A page costs nothing until it is touched.

    `array` is a uint8 view of exactly the size asked for. Below one huge page, ordinary pages are
    used. The memory is released with its last view.
    """

    def __init__(self, size_bytes: int) -> None:
        if size_bytes < 0:
            raise ValueError(f"size_bytes must not be negative, got {size_bytes}")
        self._mapping = _Mapping(size_bytes)
        self._expose(size_bytes)

    def grow(self, size_bytes: int) -> None:
        """Make `array` at least this long, keeping its contents, even on MemoryError.

        Drop every view first and the pages are moved, not copied. A view that is still held stays
        readable, but may no longer be the same memory. No other thread may use `array` meanwhile.
        """
        kept_bytes = len(self.array)
        if size_bytes <= kept_bytes:
            return
        if size_bytes > self._mapping.size_bytes:
            larger = _Mapping(size_bytes)
            try:
                self._move_to(larger)
            except MemoryError:
                self._expose(kept_bytes)
                raise
            self._mapping = larger
        self._expose(size_bytes)

    def _move_to(self, larger: "_Mapping") -> None:
        kept_bytes = len(self.array)
        del self.array
        if self._mapping.can_move():
            self._mapping.move_over(larger)
        else:
            ctypes.memmove(larger.address, self._mapping.address, kept_bytes)

    def _expose(self, size_bytes: int) -> None:
        self.array: NDArray[np.uint8] = self._mapping.view(size_bytes)


class _Mapping:
    """An anonymous mapping, aligned to its page size."""

    def __init__(self, size_bytes: int) -> None:
        page_bytes = HUGE_PAGE_BYTES if size_bytes >= HUGE_PAGE_BYTES else mmap.PAGESIZE
        self.size_bytes = _round_up(max(size_bytes, 1), page_bytes)
        self.address = _map_aligned(self.size_bytes, page_bytes)
        self._windows: weakref.WeakSet[_Window] = weakref.WeakSet()
        self._unmap = weakref.finalize(self, _munmap, self.address, self.size_bytes)
        self._unmap.atexit = False  # other threads may still be reading
        if page_bytes == HUGE_PAGE_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
            _madvise(self.address, self.size_bytes, mmap.MADV_HUGEPAGE)

    def view(self, size_bytes: int) -> NDArray[np.uint8]:
        window = _Window(self, size_bytes)
        self._windows.add(window)
        return np.asarray(window)

    def can_move(self) -> bool:
        # Small pages would stay small after a move.
        return _mremap is not None and not self._windows and self.size_bytes >= HUGE_PAGE_BYTES

    def move_over(self, larger: "_Mapping") -> None:
        """Put these pages at the start of `larger`."""
        assert _mremap is not None
        flags = _MREMAP_MAYMOVE | _MREMAP_FIXED
        moved = _mremap(self.address, self.size_bytes, larger.size_bytes, flags, larger.address)
        if moved == _MAP_FAILED:
            larger._unmap.detach()  # the kernel may have unmapped it, and reused the addresses
            raise _out_of_memory(larger.size_bytes)
        self._unmap.detach()


class _Window:
    """The base object of NumPy views: it lives, and keeps the mapping, as long as any of them."""

    def __init__(self, mapping: _Mapping, size_bytes: int) -> None:
        self._mapping = mapping
        self.__array_interface__ = {
            "version": 3,
            "data": (mapping.address, False),
            "shape": (size_bytes,),
            "typestr": "|u1",
        }


def _map_aligned(size_bytes: int, alignment: int) -> int:
    # The page left free keeps tables from lying a power of two apart, where row i of one evicts row
    # i of the next: that halved the speed of a projection on an AMD EPYC.
    padded = size_bytes + (2 * alignment if alignment > mmap.PAGESIZE else 0)
    if padded >= _MAP_FAILED:
        raise MemoryError(f"cannot map {size_bytes} bytes: larger than the address space")
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    start: int = _mmap(0, padded, access, flags, -1, 0)
    if start == _MAP_FAILED:
        raise _out_of_memory(size_bytes)
    aligned = _round_up(start, alignment)
    for first, end in ((start, aligned), (aligned + size_bytes, start + padded)):
        if first < end:
            _munmap(first, end - first)
    return aligned


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def _out_of_memory(size_bytes: int) -> MemoryError:
    return MemoryError(f"cannot map {size_bytes} bytes: {os.strerror(ctypes.get_errno())}")
