"""Half-precision conversions, in hardware and in software, against torch's."""

import os
import platform
import subprocess
import sys

import pytest
import torch

from embedserve_kernels.cpu.formats import FLOAT32, FORMATS, SoftwareFloat16
from embedserve_kernels.cpu.host import HAS_AVX512
from embedserve_kernels.cpu.jit import kernel
from embedserve_kernels.cpu.simd import load, overflows, size_of, store
from embedserve_kernels.cpu.tile import TILE_COLUMNS
from embedserve_kernels.reference import as_bits


@kernel
def convert(source_form, source, target_form, target, overflowed):
    for i in range(len(overflowed)):
        wide = load(source_form, source + i * size_of(source_form), 1)
        store(target_form, target + i * size_of(target_form), wide)
        overflowed[i] = overflows(target_form, wide)


def check(source_form, source, target_form, expected):
    got, overflowed = torch.empty_like(expected), torch.empty(len(source), dtype=torch.bool)
    convert(source_form, source.data_ptr(), target_form, got.data_ptr(), overflowed.numpy())
    assert ((as_bits(got) == as_bits(expected)) | (got.isnan() & expected.isnan())).all()
    assert torch.equal(overflowed, ~expected.isfinite())


@pytest.mark.parametrize(
    ("dtype", "form"),
    [
        (torch.float16, FORMATS[torch.float16]),
        (torch.float16, SoftwareFloat16()),
        (torch.bfloat16, FORMATS[torch.bfloat16]),
    ],
    ids=str,
)
def test_every_value_and_every_rounding_boundary(dtype, form):
    halves = torch.arange(-(2**15), 2**15).short().view(dtype)
    check(form, halves, FLOAT32, halves.float())
    steps = torch.arange(-(2**31), 2**31, 2**12)
    floats = torch.cat([steps - 1, steps, steps + 1]).int().view(torch.float32)
    check(FLOAT32, floats, form, floats.to(dtype))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the targets are x86")
def test_other_cpus():
    """Plain x86-64, with the tile that this host does not use."""
    program = f"""
import sys, types, torch
from embedserve_kernels import conformance
host = types.SimpleNamespace(HAS_AVX512={not HAS_AVX512}, CONVERTS_FLOAT16=False)
sys.modules["embedserve_kernels.cpu.host"] = host
from embedserve_kernels.cpu import CpuBackend, formats, tile
assert isinstance(formats.FORMATS[torch.float16], formats.SoftwareFloat16)
assert tile.TILE_COLUMNS != {TILE_COLUMNS}
for case in conformance.cases():
    chosen = case.name.startswith(("index_add[float16", "gather_matmul_scatter[float16"))
    if chosen and "float32_values" not in case.options:
        case.run(CpuBackend(), torch.device("cpu"))
"""
    environment = {**os.environ, "NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": ""}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)
