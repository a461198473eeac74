"""Kernels on memory that is huge, unaligned, read-only, or followed by a page that faults."""

import ctypes
import mmap

import numpy as np
import pytest
import torch

import embedserve_kernels as kernels
from embedserve_kernels import conformance
from embedserve_kernels.conformance.trial import Trial
from embedserve_kernels.cpu import CpuBackend
from embedserve_kernels.cpu.memory import HugePages


@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
def test_offsets_past_32_bits(index_dtype):
    rows = 2**27 + 3
    table = torch.from_numpy(HugePages(rows * 32).array).view(torch.float16).view(rows, 16)
    indices, values = torch.tensor([rows - 1], dtype=index_dtype), torch.ones(1, 16).half()
    kernels.scatter_rows_(table, indices, values)
    kernels.index_add_(table, indices, values)
    kernels.scatter_nd_add_(table, torch.cat([indices, indices * 0])[None], values[0, :1])
    kernels.scatter_elements_(table.view(-1), torch.tensor([rows * 16 - 1]), 7 * values[0, :1])
    expected = [[3] + [2] * 14 + [7]]
    assert table[-1:].tolist() == kernels.gather_rows(table, indices).tolist() == expected
    assert kernels.gather_elements(table, indices.expand(1, 16)).tolist() == expected
    out = torch.from_numpy(HugePages(rows * 32).array).view(torch.float16).view(rows, 16)
    kernels.gather_matmul_scatter(table, torch.eye(16).half(), indices, out=out)
    assert out[-1:].tolist() == expected


def placed(tensor, gap_bytes):
    """A copy that ends `gap_bytes` before a page that cannot be touched."""
    if not isinstance(tensor, torch.Tensor) or not tensor.numel():
        return tensor
    size = (tensor.nbytes // mmap.PAGESIZE + 2) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    fence = ctypes.c_void_p(memory.ctypes.data + size)
    assert ctypes.CDLL(None).mprotect(fence, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    window = memory[size - gap_bytes - tensor.nbytes : size - gap_bytes]
    window[:] = tensor.flatten().view(torch.uint8).numpy()
    return torch.frombuffer(window, dtype=tensor.dtype).view(tensor.shape)


@pytest.mark.parametrize("gap_bytes", [0, 1], ids=["at the fence", "unaligned"])
def test_no_access_past_the_end(monkeypatch, gap_bytes):
    monkeypatch.setattr(Trial, "on_device", lambda _, *given: [placed(x, gap_bytes) for x in given])
    for case in conformance.cases():
        case.run(CpuBackend(), torch.device("cpu"))
