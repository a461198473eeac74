"""Every kernel that the host can launch compiles for both chips, and its IR keeps the promises."""

import gc
import os
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import make_dataclass
from itertools import product

import pytest
import torch
import triton.language as tl

from embedserve_kernels import Rule
from embedserve_kernels.arguments import DTYPES, FLOATS
from embedserve_kernels.ascend import AscendBackend
from embedserve_kernels.ascend.chips import CHIPS
from embedserve_kernels.ascend.launch import Kernel, tile_kernel
from embedserve_kernels.ascend.samples import sample_calls

from . import reading
from .compiler import Compiled, compile_for, recorded_launches

INDEX_TYPES = (torch.int64, torch.int32)


def launches_of(call):
    backend = AscendBackend(CHIPS[0], device="cpu")
    with recorded_launches() as launches:
        call.run(backend, backend.device)
    return [variant for variant, _ in launches]


def variants_of(calls):
    return list(dict.fromkeys(variant for call in calls for variant in launches_of(call)))


def each(variants):
    assert variants
    return pytest.mark.parametrize("variant", variants, ids=str)


def named(*names):
    return [variant for variant in VARIANTS if variant.name in names]


CALLS = [call for index_type in INDEX_TYPES for call in sample_calls(index_type)]
VARIANTS = variants_of(CALLS)


@pytest.fixture(scope="module")
def compilations(request):
    """Start compiling what the selected tests will read, on all cores."""
    chosen = (getattr(item, "callspec", None) for item in request.session.items)
    wanted = dict.fromkeys(c.params["variant"] for c in chosen if c and "variant" in c.params)
    pool = ThreadPoolExecutor(os.cpu_count())
    yield {variant: pool.submit(compile_for, variant) for variant in wanted}
    pool.shutdown(cancel_futures=True)


@pytest.fixture
def compiled(compilations, variant):
    return compilations[variant].result()


def test_the_samples_launch_every_kernel():
    kernels = [thing.function for thing in gc.get_objects() if type(thing) is Kernel]
    ours = {k for k in kernels if k.module.startswith("embedserve_kernels.")}
    assert ours == {variant.function for variant in VARIANTS}


def test_warming_up_launches_every_variant_that_a_server_can():
    with recorded_launches() as launches:
        AscendBackend(CHIPS[0], device="cpu").warm_up()
    wanted = set(variants_of(sample_calls(torch.int64))) - set(named("fill_where_true"))
    assert {variant for variant, _ in launches} == wanted


@pytest.mark.parametrize("chip", CHIPS, ids=lambda chip: chip.name)
def test_no_shape_picks_a_variant_that_the_samples_miss(chip):
    backend = AscendBackend(chip, device="cpu")
    widths = [1, *(2**power + over for power in range(2, 15) for over in (0, 1))]
    with recorded_launches() as launches:
        for dtype, index_type, width, count in product(DTYPES, INDEX_TYPES, widths, (1, 16, 100)):
            call_every_operator(backend, torch.empty(count, width, dtype=dtype), index_type)
    assert {variant for variant, _ in launches} == set(VARIANTS)
    for variant, (cores,) in launches:
        uses_cube = variant.name in ("multiply_rows", "score_blocks")
        assert cores <= (chip.cube_cores if uses_cube else chip.vector_cores)


def call_every_operator(backend, rows, index_type):
    indices = torch.zeros(len(rows), dtype=index_type)
    column = rows.view(-1)[: len(rows)]
    value_types = {rows.dtype, torch.float32} if rows.dtype in FLOATS else {rows.dtype}
    for dtype, deterministic, unique in product(value_types, (False, True), (False, True)):
        values = torch.empty_like(rows, dtype=dtype)
        options = {"deterministic": deterministic, "unique": unique}
        backend.index_add_(rows, indices, values, **options)
        backend.index_add_(rows[:, None], indices[:1], values[:, None], alpha=2, **options)
        backend.index_reduce_(rows, indices, values, "max", **options)
        backend.add_elements_(column, indices, column.to(dtype), deterministic=deterministic)
    for unique in (False, True):
        backend.scatter_rows_(rows, indices, rows, unique=unique)
    backend.gather_rows(rows, indices, rows)
    backend.scatter_elements_(column, indices, column)
    backend.masked_scatter_(column, indices == 0, column)
    backend.gather_elements(column[None, :, None], indices[None, :, None], column[None, :, None])
    if rows.dtype in FLOATS:
        backend.count_nonfinite_rows(rows, indices)
        backend.gather_matmul_scatter(rows, rows.T, indices, rows)
        backend.gather_matmul_scatter(rows, rows.T, indices, rows, zero=True)
        if rows.shape[1] <= 2049:
            backend.transform_rows_(rows, indices, rows.new_empty(rows.shape[1], rows.shape[1]))
        wide = torch.empty_like(rows, dtype=torch.float32)
        backend.pool_rows(rows, indices, torch.arange(len(rows) + 1), wide)
        backend.score_rows(rows, wide, wide, wide)
        backend.apply_gradients_(rows, None, indices, rows, Rule("sgd", lr=1))
        backend.apply_gradients_(rows, wide, indices, wide, Rule("adagrad", lr=1), unique=True)


@each([variant for variant in VARIANTS if not variant.is_simt])
def test_tile_kernel_fits_the_ub_keeps_its_masks_and_needs_no_workspace(variant, compiled):
    assert all(compiled.ub_bytes <= chip.ub_bytes for chip in CHIPS)
    whole = ["4"] if variant.name == "fill_where_true" else []  # a core's own count
    assert reading.unmasked_transfers(compiled.final) == whole
    assert not reading.uses_workspace(compiled.final)


@each(list({variant.name: variant for variant in VARIANTS}.values()))
def test_the_other_chip_gets_the_same_code(variant, compiled):
    """So the other tests compile for one. Only `auto-blockify`, which is off, reads core counts."""
    first, other = CHIPS
    expected = compiled.final.replace(first.name, other.name)
    for kind, cores in (("AI", "cube_cores"), ("CUBE", "cube_cores"), ("VECTOR", "vector_cores")):
        old, new = (f'"{kind}_CORE_COUNT", {getattr(chip, cores)} ' for chip in CHIPS)
        assert old in expected
        expected = expected.replace(old, new)
    assert compile_for(variant, other) == Compiled(expected, compiled.log)


@each([variant for variant in VARIANTS if variant.is_simt])
def test_simt_kernel_runs_as_threads_and_keeps_its_masks(variant, compiled):
    assert f"launch_func @{variant.name}_vf_simt threads" in compiled.final
    assert not reading.unguarded_simt_accesses(compiled.final)


def is_atomic_add(call):
    """Fast adds are atomic, unless that would round a half-precision row more than once."""
    fast = call.operator in ("index_add_", "add_elements_") and "deterministic" not in call.options
    target = call.arguments[0]
    return fast and (target.element_size() == 4 or (target.dim() == 2 and target.shape[1] >= 8))


@each(variants_of(call for call in CALLS if is_atomic_add(call)))
def test_fast_add_is_atomic(compiled):
    assert reading.has_atomic(compiled.final)


@each(variants_of(call for call in CALLS if not is_atomic_add(call)))
def test_deterministic_add_and_everything_else_has_no_atomic(compiled):
    assert not reading.has_atomic(compiled.final)


@each(named("add_rows", "scatter_unique_rows"))
def test_updates_arrive_in_double_buffered_2d_loads(variant, compiled):
    constants = dict(variant.constants)
    item_bytes = 2 if "16" in dict(variant.types)["values"] else 4
    loads = re.findall(r"call @load_gm_to_ubuf_(\dd)", compiled.final)
    assert sorted(loads) == ["1d", "2d"], "a block of indices, and a tile of updates"
    assert compiled.ub_bytes >= 2 * constants["ROWS"] * constants["COLUMNS"] * item_bytes


@each(named("add_groups", "pool_bags"))
def test_product_and_sum_cannot_be_contracted(compiled):
    assert not reading.can_fuse_multiply_and_add(compiled.final)


@each(named("reduce_groups"))
def test_a_mean_avoids_the_inexact_division(compiled):
    assert "intr.hivm.vdiv." not in compiled.final


@each(named("multiply_rows"))
def test_the_fused_kernel_is_one_mixed_kernel_that_keeps_its_operands_on_the_chip(compiled):
    entries = reading.entry_points(compiled.final)
    assert set(entries) == {"multiply_rows_mix_aic", "multiply_rows_mix_aiv"}
    cube, vector = entries["multiply_rows_mix_aic"], entries["multiply_rows_mix_aiv"]
    assert "call @copy_ubuf_to_cbuf" in vector
    assert "call @set_l1_2d" in cube, "the padding of b is no longer zeroed"
    assert "call @mma_tile" in cube
    assert "_to_2d_ubuf(" in cube
    assert vector.count("call @store_ubuf_to_gm") == 2, "the zeros and the product"


@each(named("score_blocks"))
def test_rows_are_scored_on_the_cube_from_operands_that_a_vector_core_padded(compiled):
    entries = reading.entry_points(compiled.final)
    cube, vector = entries["score_blocks_mix_aic"], entries["score_blocks_mix_aiv"]
    assert "call @mma_tile_float_to_float" in cube
    assert "_to_2d_ubuf(" in cube
    assert "call @nd2nz" not in cube, "the cube loads an operand, and may not pad it"
    assert vector.count("call @copy_ubuf_to_cbuf") == 2
    assert vector.count("call @store_ubuf_to_gm") == 2, "the scores and their peaks"


@each(named("multiply_rows", "fill_where_true"))
def test_the_barrier_waits_for_stores_and_has_a_flag_to_itself(compiled):
    uses = [line for line in compiled.final.splitlines() if "flag = 15" in line]
    assert [re.search(r"sync_block_(\w+)", line)[1] for line in uses] == ["set", "wait"]
    assert all("<PIPE_MTE3>" in line and "INTER_BLOCK" in line for line in uses)


def test_options_are_passed_where_the_release_has_them(monkeypatch):
    def copy(source):
        tl.store(source, tl.load(source))

    always = {"compile_mode": "simd", "multibuffer": True, "num_stages": 2}
    assert tile_kernel(copy).options == always | {"enable_auto_bind_sub_block": False}
    later = make_dataclass("NPUOptions", [*always, "enable_dynamic_cv_pipeline"])
    monkeypatch.setattr("embedserve_kernels.ascend.launch.NPUOptions", later)
    assert tile_kernel(copy).options == always | {"enable_dynamic_cv_pipeline": False}
