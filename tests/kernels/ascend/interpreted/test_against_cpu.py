"""Deterministic results equal the CPU backend's bit for bit, however the work is split."""

import numpy as np
import pytest
import torch

from embedserve_kernels.arguments import DTYPES, FLOATS
from embedserve_kernels.ascend import AscendBackend
from embedserve_kernels.ascend.chips import CHIPS, Chip
from embedserve_kernels.ascend.samples import Call
from embedserve_kernels.conformance.trial import Trial
from embedserve_kernels.cpu.backend import CpuBackend

CPU = torch.device("cpu")
# With so few cores, small inputs give each core several tiles and reach every kind of split.
SMALL = Chip("small", cube_cores=2, vector_cores=3)

SPLITS = {
    "groups-across-tiles": (SMALL, 110, 130),
    "columns": (SMALL, 9, 3 * 128 + 5),
    "several-column-tiles": (SMALL, 5, 3 * 2048 + 130),
    "rows-of-several-tiles": (CHIPS[0], 20, 2048 + 70),
    "72-cores": (CHIPS[1], 75, 9),
}
every_split = pytest.mark.parametrize(("chip", "count", "width"), SPLITS.values(), ids=SPLITS)


@pytest.fixture
def make():
    return Trial("inputs", CpuBackend(), CPU, np.random.default_rng(0))


def skewed(make, count, height):
    return torch.from_numpy((make.random.zipf(1.4, count) - 1) % height)


def assert_same_bits(chip, operator, *arguments, **options):
    call = Call(operator, arguments, options)
    results = call.run(AscendBackend(chip, "cpu"), CPU), call.run(CpuBackend(), CPU)
    for got, expected in zip(*results, strict=True):
        assert torch.equal(
            got.reshape(-1).view(torch.uint8), expected.reshape(-1).view(torch.uint8)
        )


@every_split
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_add(make, chip, count, width, dtype):
    table, values = make.numbers(dtype, 11, width), make.numbers(dtype, count, width)
    alpha = 0.7 if dtype in FLOATS else 77
    indices = skewed(make, count, 11)
    assert_same_bits(chip, "index_add_", table, indices, values, alpha=alpha, deterministic=True)


@every_split
@pytest.mark.parametrize("reduce", ["mul", "min", "max", "mean"])
def test_reduce(make, chip, count, width, reduce):
    table, values = (make.numbers(torch.float32, rows, width) for rows in (11, count))
    options = {"reduce": reduce, "include_self": count % 2 == 0, "deterministic": True}
    assert_same_bits(chip, "index_reduce_", table, skewed(make, count, 11), values, **options)


@every_split
def test_atomic_add_of_integers_and_the_copies(make, chip, count, width):
    table, values = (make.bits(torch.int32, rows, width) for rows in (count + 2, count))
    repeated, distinct = skewed(make, count, 7), torch.from_numpy(make.random.permutation(count))
    assert_same_bits(chip, "index_add_", table, repeated, values, alpha=-5)
    assert_same_bits(chip, "scatter_rows_", table, repeated, values)
    assert_same_bits(chip, "scatter_rows_", table, distinct, values, unique=True)
    assert_same_bits(chip, "gather_rows", table, repeated, values)
    table = make.numbers(torch.float16, count + 2, width)
    table[0, -1] = table[2, 0] = torch.inf
    assert_same_bits(chip, "count_nonfinite_rows", table, repeated)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("width", [3, 20])
def test_add_split_by_layers(make, width, deterministic):
    table, values = (make.bits(torch.int32, 7, rows, width) for rows in (4, 5))
    indices = skewed(make, 5, 4)
    assert_same_bits(SMALL, "index_add_", table, indices, values, deterministic=deterministic)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_half_precision_atomic_rounds_as_float32_would(make, dtype):
    table, values = (make.numbers(dtype, 9, 250) for _ in range(2))
    values *= 2.0 ** -torch.from_numpy(make.random.integers(0, 14, values.shape))
    assert_same_bits(SMALL, "index_add_", table, torch.arange(9), values, unique=True)


def test_elements_over_several_tiles_a_core(make):
    count = 7001
    target, values = make.bits(torch.int32, 5000), make.bits(torch.int32, count)
    indices = torch.from_numpy(make.random.integers(0, 5000, count))
    assert_same_bits(SMALL, "add_elements_", target, indices + 1, values, index_base=1, alpha=3)
    assert_same_bits(SMALL, "scatter_elements_", target, indices + 1, values, index_base=1)
    assert_same_bits(
        SMALL, "gather_elements", *(t[None, :, None] for t in (target, indices, values))
    )
    mask = indices % 3 == 0
    mask[:1500] = False
    assert_same_bits(SMALL, "masked_scatter_", values, mask, target)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(("count", "k", "n"), [(140, 20, 130), (3, 70, 400), (5, 2100, 130)])
def test_products_of_integers(make, dtype, count, k, n):
    a, b, out = (
        torch.from_numpy(make.random.integers(-3, 4, shape)).to(dtype)
        for shape in ((200, k), (k, n), (200, n))
    )
    indices = torch.from_numpy(make.random.integers(0, 200, count))
    assert_same_bits(SMALL, "gather_matmul_scatter", a, b, indices, out)
