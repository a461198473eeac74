"""Bit for bit against the reference, on any numbers: subnormals, infinities and NaNs too."""

from unittest import mock

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from embedserve_kernels.arguments import DTYPES, FLOATS, INDEX_DTYPES
from embedserve_kernels.conformance.trial import Trial, reference
from embedserve_kernels.cpu import CpuBackend, threads
from embedserve_kernels.reference import as_bits

examples = settings(max_examples=200, derandomize=True, deadline=None, database=None)


def new_trial(seed):
    return Trial("property", CpuBackend(), torch.device("cpu"), np.random.default_rng(seed))


def call_on_threads(count, trial, *arguments, **options):
    with (
        mock.patch.object(threads, "BYTES_PER_THREAD", 1),
        mock.patch.object(torch, "get_num_threads", lambda: count),
    ):
        return trial.call(*arguments, **options)


@st.composite
def updates(draw):
    trial = new_trial(draw(st.integers(0, 2**32)))
    dtype = draw(st.sampled_from(DTYPES))
    value_dtype = draw(st.sampled_from([dtype, torch.float32] if dtype in FLOATS else [dtype]))
    rows, width = draw(st.integers(1, 40)), draw(st.integers(1, 100))
    picks = draw(st.lists(st.integers(0, rows - 1), max_size=60))
    indices = torch.tensor(picks, dtype=draw(st.sampled_from(INDEX_DTYPES)))
    fill = draw(st.sampled_from([trial.bits, trial.numbers]))
    return trial, fill(dtype, rows, width), indices, fill(value_dtype, len(picks), width)


def check_arithmetic(thread_count, operator, trial, target, indices, values, **options):
    got, flag = call_on_threads(thread_count, trial, operator, target, indices, values, **options)
    expected = reference(operator, target, indices, values, **options)
    assert ((as_bits(got) == as_bits(expected)) | (got.isnan() & expected.isnan())).all()
    assert flag == (not expected[indices].isfinite().all())


@examples
@given(updates(), st.floats(-4, 4), st.integers(1, 4))
def test_index_add(update, alpha, thread_count):
    alpha = alpha if update[1].is_floating_point() else int(alpha)
    check_arithmetic(thread_count, "index_add_", *update, alpha=alpha)


@examples
@given(updates(), st.sampled_from(["mul", "min", "max", "mean"]), st.booleans(), st.integers(1, 4))
def test_index_reduce(update, reduce, include_self, thread_count):
    reduce = "mul" if reduce == "mean" and not update[1].is_floating_point() else reduce
    options = {"reduce": reduce, "include_self": include_self}
    check_arithmetic(thread_count, "index_reduce_", *update, **options)


@examples
@given(updates(), st.integers(1, 4))
def test_row_copies(update, thread_count):
    trial, table, indices, _ = update
    rows = trial.bits(table.dtype, len(indices), table.shape[1])
    for operator in ("scatter_rows_", "gather_rows"):
        got, _ = call_on_threads(thread_count, trial, operator, table, indices, rows)
        trial.expect_bits(got, reference(operator, table, indices, rows))


@examples
@given(
    st.lists(st.tuples(st.integers(0, 60), st.integers(1, 40)), max_size=8),
    st.sampled_from(DTYPES),
    st.integers(0, 1),
    st.integers(1, 4),
)
def test_overlapping_runs_of_elements(runs, dtype, base, thread_count):
    trial = new_trial(0)
    picks = [base + start + step for start, length in runs for step in range(length)]
    operands = trial.bits(dtype, 100), torch.tensor(picks).long(), trial.bits(dtype, len(picks))
    got, _ = call_on_threads(thread_count, trial, "scatter_elements_", *operands, index_base=base)
    trial.expect_bits(got, reference("scatter_elements_", *operands, index_base=base))


@settings(examples, max_examples=60)
@given(
    st.sampled_from(FLOATS),
    st.sampled_from([1, 5, 7, 50, 1300]),
    st.sampled_from([0, 1, 17, 256, 257, 700]),
    st.sampled_from([1, 15, 33, 256, 300]),
    st.integers(1, 3),
)
def test_products_of_small_integers_are_exact(dtype, count, depth, width, thread_count):
    trial = new_trial(count)
    a, b, out = (
        torch.from_numpy(trial.random.integers(-4, 5, shape)).to(dtype)
        for shape in ((1400, depth), (depth, width), (1400, width))
    )
    indices = torch.from_numpy(trial.random.permutation(1400)[:count]).repeat(2)
    got, _ = call_on_threads(thread_count, trial, "gather_matmul_scatter", a, b, indices, out)
    out[indices] = (a[indices].float() @ b.float()).to(dtype)
    assert torch.equal(got, out)
