import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from embedserve_kernels.ascend.chips import ASCEND_950PR_9579, ASCEND_950PR_9599, CHIPS
from embedserve_kernels.ascend.tiles import (
    RowPlan,
    plan_bags,
    plan_elements,
    plan_matmul,
    plan_rows,
    plan_steps,
    plan_transform,
    plan_whole_rows,
)

chips = st.sampled_from(CHIPS)
sizes = st.integers(1, 300) | st.integers(1, 20_000) | st.integers(1, 2**33)
item_sizes = st.sampled_from([2, 4])


def test_planning_does_not_import_triton():
    code = "import sys, embedserve_kernels.ascend.tiles; sys.exit('triton' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("chip", "layers", "count", "width", "expected"),
    [
        (ASCEND_950PR_9579, 1, 4096, 64, RowPlan(128, 64, row_parts=56)),
        (ASCEND_950PR_9599, 1, 4096, 65, RowPlan(32, 256, row_parts=72)),
        (ASCEND_950PR_9579, 1, 3, 64, RowPlan(128, 64, row_parts=3)),
        (ASCEND_950PR_9579, 1, 4096, 56 * 128 - 1, RowPlan(4, 2048, row_parts=56)),
        (ASCEND_950PR_9579, 1, 4096, 56 * 128, RowPlan(32, 256, column_parts=56)),
        (ASCEND_950PR_9599, 1, 4096, 56 * 128, RowPlan(4, 2048, row_parts=72)),
        (ASCEND_950PR_9579, 1, 2, 1024, RowPlan(32, 256, column_parts=8)),
        (ASCEND_950PR_9579, 100, 4096, 64, RowPlan(128, 64, layer_parts=56)),
        (ASCEND_950PR_9579, 3, 4096, 64, RowPlan(128, 64, row_parts=56)),
    ],
)
def test_the_host_picks_the_split(chip, layers, count, width, expected):
    assert plan_rows(chip, count, width, 4, layers) == expected


@given(chips, sizes, sizes, item_sizes, sizes)
def test_row_tiles_fit_double_buffered_and_every_core_has_work(chip, count, width, item, layers):
    plan = plan_rows(chip, count, width, item, layers)
    assert 0 < 2 * 3 * plan.rows * plan.columns * item <= chip.ub_bytes
    assert plan.layer_parts <= layers
    assert plan.row_parts <= count
    assert plan.column_parts == 1 or plan.column_parts * 128 <= width
    assert plan.cores == min(max(layers, count, width // 128), chip.vector_cores)


@given(chips, sizes, sizes)
def test_other_plans_stay_on_the_physical_cores(chip, count, width):
    assert plan_whole_rows(chip, count, width).cores == min(count, chip.vector_cores)
    plan = plan_elements(chip, count)
    assert (plan.cores - 1) * plan.elements < count
    assert plan.cores == chip.vector_cores or count <= plan.cores * plan.elements


@given(chips, sizes, sizes, sizes, item_sizes)
def test_matmul_tiles_fit_the_buffers(chip, count, k, n, item):
    plan = plan_matmul(chip, count, k, n, item)
    assert plan.resident == (k <= 256)
    assert plan.cores == min(-(-count // plan.rows) * -(-n // plan.columns), chip.cube_cores)
    assert_fits(chip, plan, item)


@given(chips, sizes, sizes, item_sizes)
def test_a_transform_holds_whole_rows_and_gives_each_to_one_core(chip, count, width, item):
    plan = plan_transform(chip, count, width, item)
    assert (plan is not None) == (width * item <= 4096)
    if plan:
        assert plan.depth >= width
        assert plan.tiles_per_task == -(-width // plan.columns)
        assert_fits(chip, plan, item)


def assert_fits(chip, plan, item):
    left, right = plan.rows * plan.depth * item, plan.depth * plan.columns * item
    assert 2 * left + plan.rows * plan.columns * 4 <= chip.ub_bytes
    assert 2 * (left + right) <= chip.l1_bytes
    assert plan.rows % 16 == plan.columns % 16 == plan.depth % 16 == 0
    assert 1 <= plan.cores <= chip.cube_cores


@given(st.tuples(chips, sizes, sizes), st.tuples(chips, sizes, sizes), sizes, item_sizes)
def test_matmul_tiles_depend_on_k_and_type_alone(one, other, k, item):
    plans = [plan_matmul(chip, count, k, n, item) for chip, count, n in (one, other)]
    assert len({(p.rows, p.columns, p.depth, p.resident) for p in plans}) == 1


def test_a_short_batch_spreads_its_columns_over_the_idle_cores():
    plan = plan_matmul(ASCEND_950PR_9579, count=100, k=64, n=4096, item_bytes=2)
    assert plan.cores == 28


@given(chips, sizes, sizes)
def test_bags_and_steps_fit_and_a_step_s_tile_depends_on_width_alone(chip, count, width):
    bags, steps = plan_bags(chip, count, width), plan_steps(chip, count, width)
    assert 0 < 2 * 3 * bags.rows * bags.columns * 4 <= chip.ub_bytes
    assert 0 < 2 * 3 * steps.rows * steps.columns * 4 <= chip.ub_bytes // 2
    assert steps.cores == steps.row_parts == min(count, chip.vector_cores)
    assert steps.columns == plan_steps(CHIPS[0], 1, width).columns
