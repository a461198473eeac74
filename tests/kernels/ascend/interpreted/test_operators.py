"""What the public operators cost an NPU, from their first check to their last launch."""

import pytest
import torch

import embedserve_kernels as kernels
from tests.kernels.negated import check_negated, every_argument

from .counting import counted

A, B = torch.arange(200.0).view(10, 20).half() % 7, torch.ones(20, 9).half()
INDICES = torch.tensor([7, 0, 4], dtype=torch.int32)


@pytest.fixture(autouse=True)
def as_on_an_npu(backend, monkeypatch):
    for module in ("operators", "optimizers", "pooling"):
        monkeypatch.setattr(f"embedserve_kernels.{module}.backend_for", lambda device: backend)
    for module in ("arguments", "operators", "optimizers", "pooling"):
        monkeypatch.setattr(f"embedserve_kernels.{module}.is_on_cpu", lambda tensor: False)


def test_with_unique_valid_indices_the_fused_operator_is_one_launch_and_no_wait():
    with counted() as work:
        out = kernels.gather_matmul_scatter(A, B, INDICES, unique=True, check_indices=False)
    assert (work.launches, work.waits) == (["multiply_rows"], 0)
    assert work.kernels[0].count("out", "write") == out.numel() + len(INDICES) * 9
    assert torch.equal(out, torch.zeros(10, 9).half().index_put((INDICES,), A[INDICES] @ B))


def test_without_those_promises_it_checks_and_sorts():
    with counted() as work:
        kernels.gather_matmul_scatter(A, B, INDICES)
    assert (work.launches[-2:], work.waits) == (["torch.sort", "multiply_rows"], 1)


@pytest.mark.parametrize(
    ("unique", "last"), [(True, ["add_rows"]), (False, ["torch.sort", "add_groups"])]
)
def test_unique_indices_make_a_deterministic_add_atomic(unique, last):
    table, indices, values = A.float(), INDICES.long(), torch.ones(3, 20)
    with counted() as work:
        kernels.index_add_(table, indices, values, alpha=0.3, deterministic=True, unique=unique)
    assert work.launches[-len(last) :] == last
    assert work.kernels[0].bytes_loaded_from(table) == (0 if unique else values.nbytes)


@every_argument
def test_a_negated_view_is_read_and_written_as_torch_sees_it(operator, argument):
    check_negated(operator, argument)


def test_a_masked_scatter_is_one_launch(backend):
    target, mask, source = torch.zeros(9000), torch.arange(9000) % 3 == 0, torch.ones(3000)
    with counted() as work:
        backend.masked_scatter_(target, mask, source)
    assert work.launches == ["fill_where_true"]


@pytest.mark.parametrize(("width", "launches"), [(300, 1), (1025, 4)])
def test_a_transform_builds_nothing_unless_a_row_is_too_long_to_hold(backend, width, launches):
    rows, reverse = torch.arange(3.0 * width).view(3, width), torch.eye(width).flip(0)
    expected, indices = (
        torch.stack([rows[0].flip(0), rows[1], rows[2].flip(0)]),
        torch.tensor([2, 0]),
    )
    with counted() as work:
        backend.transform_rows_(rows, indices, reverse)
    assert len(work.launches) == launches
    assert torch.equal(rows, expected)
