"""What the kernels do to memory, and the parts that a conformance case is too small to reach."""

import numpy as np
import pytest
import torch
import triton.language as tl

from embedserve_kernels.ascend.divide import divide
from embedserve_kernels.ascend.launch import tile_kernel
from embedserve_kernels.ascend.self_check import self_check
from embedserve_kernels.conformance import ConformanceError

from .interpreter import recent_launches
from .test_against_cpu import SMALL

INDICES = torch.arange(120) % 7


def test_fast_add_never_reads_the_table_and_reads_indices_in_blocks(backend):
    backend.index_add_(torch.zeros(7, 16), INDICES, torch.ones(120, 16))
    launch = recent_launches[-1]
    assert sorted(launch.cores) == list(range(56))
    assert launch.count("target", "read") == launch.count("target", "write") == 0
    assert launch.count("target", "atomic") == launch.count("values", "read") == 120 * 16
    assert launch.count("indices", "read") == 120
    assert launch.transfers("indices", "read") == 56


def test_a_grouped_add_reads_and_writes_each_row_once(backend):
    backend.index_add_(torch.zeros(7, 16).half(), INDICES, torch.ones(120, 16))
    launch = recent_launches[-1]
    assert launch.count("target", "read") == launch.count("target", "write") == 7 * 16
    assert launch.count("target", "atomic") == 0


@pytest.mark.parametrize("width", [2, 16])
def test_last_writer_wins_moves_only_each_tail(backend, width):
    backend.scatter_rows_(torch.zeros(7, width), INDICES, torch.ones(120, width))
    launch = recent_launches[-1]
    assert launch.count("values", "read") == launch.count("target", "write") == 7 * width


def test_a_gathered_tile_serves_every_column(backend):
    backend.chip = type(backend.chip)("one cube core", cube_cores=1, vector_cores=2)
    a, b, out = torch.ones(7, 30), torch.ones(30, 500), torch.zeros(7, 500)
    backend.gather_matmul_scatter(a, b, torch.arange(7), out, unique=True)
    assert recent_launches[-1].count("a", "read") == 7 * 30


def test_offsets_do_not_wrap_at_32_bits(backend):
    height = 2**27 + 1
    table = torch.empty(height, 16, dtype=torch.float16)  # 4 GiB, of which one page is touched
    last, ones = torch.tensor([height - 1], dtype=torch.int32), torch.ones(1, 16).half()
    backend.scatter_rows_(table, last, ones, unique=True)
    backend.index_add_(table, last, ones, unique=True)
    backend.index_add_(table, last, ones)
    backend.index_reduce_(table, last, 2 * ones, "mul")
    out = torch.empty_like(ones)
    backend.gather_rows(table, last, out)
    assert out.tolist() == table[-1:].tolist() == [[6] * 16]


@pytest.mark.parametrize("reduce", ["min", "max"])
def test_a_nan_survives_a_minimum_or_maximum(backend, reduce):
    table = torch.tensor([[torch.nan, 1]])
    values = torch.tensor([[0, torch.nan], [2, 2]])
    backend.index_reduce_(table, torch.tensor([0, 0]), values, reduce)
    assert table.isnan().all()


@tile_kernel
def divide_all(values, count: tl.int32, SIZE: tl.constexpr):
    places = values + tl.arange(0, SIZE)
    tl.store(places, divide(tl.load(places), count))


@pytest.mark.parametrize("count", [1, 2, 3, 6, 7, 10, 255, 4096, 10_001, 2**24 + 1, 2**31 - 1])
def test_division_is_correctly_rounded_from_subnormals_to_infinity(count):
    bits = np.random.default_rng(count).integers(0, 2**32, 2**16, dtype=np.uint32)
    bits[:4096] = np.arange(4096)
    bits[4096:8192] >>= 7
    bits[-4:] = [0x80000000, 0x7F7FFFFF, 0x7F800000, 0xFF800000]
    values = bits.view(np.float32)
    values[np.isnan(values)] = np.nan
    expected = values / np.float32(count)
    divide_all.launch(1, torch.from_numpy(values), count, SIZE=len(values))
    np.testing.assert_array_equal(bits, expected.view(np.uint32))


def test_the_self_check_names_a_kernel_that_is_wrong(backend, monkeypatch):
    gather = backend.gather_rows

    def wrong_in_the_widest_tile(source, indices, out):
        gather(source, indices.flip(0) if source.shape[1] > 256 else indices, out)

    monkeypatch.setattr(backend, "gather_rows", wrong_in_the_widest_tile)
    with pytest.raises(ConformanceError, match=r"gather_rows\(float32\[32, 2047\]"):
        self_check(backend, backend.device)


def test_the_self_check_notices_a_projection_of_stale_rows(backend, monkeypatch):
    add, project, before = backend.index_add_, backend.gather_matmul_scatter, {}

    def add_and_remember(target, *arguments, **options):
        before[target] = target.clone()
        return add(target, *arguments, **options)

    def project_stale_rows(a, *arguments, **options):
        project(before.get(a, a), *arguments, **options)

    backend.chip = SMALL
    monkeypatch.setattr("embedserve_kernels.ascend.self_check.server_calls", list)
    monkeypatch.setattr(backend, "index_add_", add_and_remember)
    monkeypatch.setattr(backend, "gather_matmul_scatter", project_stale_rows)
    with pytest.raises(ConformanceError, match="add_then_project"):
        self_check(backend, backend.device)
