"""Each check on the IR catches a kernel that has the fault."""

import dataclasses
import subprocess
import sys

import pytest
import torch
import triton.language as tl

from embedserve_kernels.ascend import AscendBackend
from embedserve_kernels.ascend.chips import CHIPS
from embedserve_kernels.ascend.launch import simt_kernel, tile_kernel

from . import reading
from .compiler import Rejected, compile_for, recorded_launches

ROWS = torch.zeros(4, 64)
INDICES = torch.zeros(4, dtype=torch.int64)


def final_ir(function, decorator, *arguments):
    with recorded_launches() as launches:
        decorator(function).launch(1, *arguments)
    ((variant, _),) = launches
    return compile_for(variant).final


@pytest.mark.parametrize("chip", CHIPS, ids=lambda chip: chip.name)
def test_an_oversized_tile_is_rejected(chip):
    with recorded_launches() as launches:
        AscendBackend(chip, device="cpu").index_add_(ROWS, INDICES, ROWS)
    oversized = dataclasses.replace(launches[0][0], constants=(("ROWS", 1024), ("COLUMNS", 64)))
    with pytest.raises(Rejected, match="ub overflow"):
        compile_for(oversized, chip)


def test_the_mask_that_a_2d_indirect_load_loses_is_noticed():
    def gather(source, indices, out, width):
        rows = tl.load(indices + tl.arange(0, 16), mask=tl.arange(0, 16) < width, other=0)[:, None]
        across = tl.arange(0, 64)[None, :]
        tile = tl.load(source + rows * width + across, mask=across < width)
        tl.store(out + tl.arange(0, 64), tl.sum(tile, 0), mask=tl.arange(0, 64) < width)

    assert reading.unmasked_transfers(final_ir(gather, tile_kernel, ROWS, INDICES, ROWS, 60))


def test_an_unmasked_simt_load_is_noticed():
    def copy(source, out, count):
        lanes = tl.arange(0, 1024)
        tl.store(out + lanes, tl.load(source + lanes), mask=lanes < count)

    (access,) = reading.unguarded_simt_accesses(final_ir(copy, simt_kernel, ROWS, ROWS, 60))
    assert "llvm.load" in access


def test_a_product_beside_its_sum_is_noticed():
    def add(target, values, alpha):
        lanes = tl.arange(0, 64)
        tl.store(target + lanes, tl.load(target + lanes) + alpha * tl.load(values + lanes))

    assert reading.can_fuse_multiply_and_add(final_ir(add, tile_kernel, ROWS, ROWS, 0.5))


MOVED_SLICES = """
import sys, types, torch, triton.language as tl, triton.language.extra as extra
for name in ("cann", "cann.extension"):
    sys.modules[f"{extra.__name__}.{name}"] = types.ModuleType(f"{extra.__name__}.{name}")
extra.cann = sys.modules[f"{extra.__name__}.cann"]
extra.cann.extension = extension = sys.modules[f"{extra.__name__}.cann.extension"]
for name in ("extract_slice", "insert_slice", "get_element", "sync_block_all"):
    setattr(extension, name, getattr(tl, name))
    delattr(tl, name)

from embedserve_kernels.ascend import AscendBackend
from embedserve_kernels.ascend.chips import CHIPS
from tests.kernels.ascend.compiled.compiler import compile_for, recorded_launches

rows, indices = torch.zeros(4, 64), torch.zeros(4, dtype=torch.int64)
with recorded_launches() as launches:
    AscendBackend(CHIPS[0], "cpu").index_add_(rows, indices, rows, deterministic=True)
compile_for(launches[0][0])
"""


def test_a_kernel_compiles_with_the_extensions_where_3_2_1_keeps_them(pytestconfig):
    subprocess.run([sys.executable, "-c", MOVED_SLICES], cwd=pytestconfig.rootpath, check=True)
