import mmap
import sys

import pytest

from embedserve_kernels.cpu import memory
from embedserve_kernels.cpu.memory import HUGE_PAGE_BYTES, HugePages


@pytest.mark.parametrize("can_remap", [True, False])
def test_growth_keeps_contents_and_adds_zeros(monkeypatch, can_remap):
    if not can_remap:
        monkeypatch.setattr(memory, "_mremap", None)
    pages, old_size = HugePages(0), 0
    for size in (1, 100, 5000, HUGE_PAGE_BYTES, 5 * HUGE_PAGE_BYTES + 1, 9 * HUGE_PAGE_BYTES):
        pages.grow(size)
        assert len(pages.array) == size
        assert (pages.array[:old_size] == 7).all() and not pages.array[old_size:].any()
        alignment = HUGE_PAGE_BYTES if size >= HUGE_PAGE_BYTES else mmap.PAGESIZE
        assert pages.array.ctypes.data % alignment == 0
        pages.array[:], old_size = 7, size


@pytest.mark.skipif(sys.platform != "linux", reason="needs mremap")
def test_growth_does_not_copy(monkeypatch):
    monkeypatch.delattr(memory.ctypes, "memmove")
    pages = HugePages(HUGE_PAGE_BYTES)
    pages.array[-1] = 7
    pages.grow(2 * HUGE_PAGE_BYTES)
    assert pages.array[HUGE_PAGE_BYTES - 1] == 7


def test_a_view_outlives_growth_and_its_owner():
    pages = HugePages(HUGE_PAGE_BYTES)
    view = pages.array[8:16]
    view[:] = 7
    pages.grow(3 * HUGE_PAGE_BYTES)
    assert pages.array[8] == 7
    del pages
    assert view.tolist() == [7] * 8


@pytest.mark.parametrize("size", [2**60, 2**70, 2 * HUGE_PAGE_BYTES])
def test_failed_growth_loses_nothing(monkeypatch, size):
    monkeypatch.setattr(memory, "_mremap", lambda *_: memory._MAP_FAILED)
    pages = HugePages(HUGE_PAGE_BYTES)
    pages.array[-1] = 7
    with pytest.raises(MemoryError, match="cannot map"):
        pages.grow(size)
    assert (len(pages.array), pages.array[-1]) == (HUGE_PAGE_BYTES, 7)
