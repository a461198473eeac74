"""The public operators, against torch and the operator designs' worked examples."""

from unittest import mock

import pytest
import torch

import embedserve_kernels as kernels
from tests.kernels.negated import CALLS, check_negated, every_argument


def numbers(*shape):
    """Small integers as floats, so that no sum depends on its order."""
    return torch.randint(-9, 10, shape, generator=torch.Generator().manual_seed(sum(shape))).float()


def picks(limit, *shape):
    return torch.randint(limit, shape, generator=torch.Generator().manual_seed(limit))


@pytest.mark.parametrize("base", [0, 1])
def test_sparse_vector_example(base):
    dense, indices = torch.full((8,), 10.0), torch.tensor([0, 2, 5, 7], dtype=torch.int32)
    kernels.scatter_elements_(dense, indices + base, torch.arange(1.0, 5.0), index_base=base)
    assert dense.tolist() == [1, 10, 2, 10, 10, 3, 10, 4]


@pytest.mark.parametrize("unique", [True, False])
def test_simt_scatter_example(unique):
    base, updates = numbers(4096, 8).int(), torch.arange(2048 * 8, dtype=torch.int32).view(-1, 8)
    indices = (torch.arange(2048) * 1237 % 4096 if unique else picks(300, 2048)).int()
    expected = base.clone()
    for index, update in zip(indices, updates, strict=True):
        expected[index] = update
    assert torch.equal(kernels.scatter_rows_(base, indices, updates, unique=unique), expected)


def test_matmul_gather_scatter_example():
    a, b, indices = numbers(64, 32).half(), numbers(32, 48).half(), torch.tensor([63, 0, 17])
    product = (a.index_select(0, indices).float() @ b.float()).half()
    expected = torch.zeros(64, 48).half().index_copy_(0, indices, product)
    assert torch.equal(kernels.gather_matmul_scatter(a, b, indices.int()), expected)


@pytest.mark.parametrize("dim", [0, 1, 2, -1, -3])
def test_operators_along_any_dim(dim):
    target, shape = numbers(4, 5, 6), [4, 5, 6]
    shape[dim] = 9
    rows, elements, values = picks(4, 9), picks(4, *shape), numbers(*shape)
    added = kernels.index_add_(target.clone(), rows, values, alpha=-2, dim=dim)
    assert torch.equal(added, target.index_add(dim, rows, values, alpha=-2))
    assert torch.equal(
        kernels.gather_elements(target, elements, dim=dim), target.gather(dim, elements)
    )
    written = kernels.scatter_elements_(target.clone(), elements.int(), values, dim=dim)
    assert torch.equal(written, target.scatter(dim, elements, values))
    options = {"dim": dim, "reduce": "add", "index_base": 1}
    summed = kernels.scatter_elements_(target.clone(), elements + 1, values, **options)
    assert torch.equal(summed, target.scatter_add(dim, elements, values))


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("include_self", [True, False])
@pytest.mark.parametrize("reduce", ["mul", "min", "max", "mean"])
def test_index_reduce(reduce, include_self):
    target, indices, values = numbers(6, 2, 3), picks(5, 9), numbers(9, 2, 3)
    name = {"mul": "prod", "min": "amin", "max": "amax"}.get(reduce, reduce)
    expected = target.index_reduce(0, indices, values, name, include_self=include_self)
    kernels.index_reduce_(target, indices, values, reduce, include_self=include_self)
    assert torch.equal(target, expected)


@pytest.mark.parametrize("depth", [1, 2, 3])
def test_scatter_nd_add(depth):
    target, indices = numbers(3, 4, 5), picks(3, 2, 10, depth)
    values = numbers(2, 10, *target.shape[depth:])
    expected = target.index_put(indices.unbind(-1), 2 * values, accumulate=True)
    assert torch.equal(kernels.scatter_nd_add_(target, indices.int(), values, alpha=2), expected)


def test_masked_scatter_broadcasts_its_mask():
    target, mask, source = numbers(5, 21), picks(2, 21).bool(), numbers(11, 10)
    expected = target.masked_scatter(mask, source)
    assert torch.equal(kernels.masked_scatter_(target, mask, source), expected)


@pytest.mark.parametrize("shape", [(), (0,), (2, 3)])
@pytest.mark.parametrize("row", [(), (0,), (2, 5)])
def test_gather_rows_of_any_shape(shape, row):
    source, indices = numbers(7, *row), picks(7, *shape)
    assert torch.equal(kernels.gather_rows(source, indices), source[indices])


def test_strided_tensors():
    whole, indices, values = numbers(6, 10), picks(6, 8)[::2], numbers(5, 4).t()
    expected = whole.clone()
    expected[:, ::2].index_add_(0, indices, values)
    kernels.index_add_(whole[:, ::2], indices, values)
    assert torch.equal(whole, expected)


def test_the_imaginary_part_of_a_conjugate_keeps_its_sign():
    values = torch.tensor([1 + 2j]).conj().imag
    assert kernels.index_add_(torch.zeros(1), torch.tensor([0]), values).item() == -2


@every_argument
def test_a_negated_view_is_read_and_written_as_torch_sees_it(operator, argument):
    check_negated(operator, argument)


def test_every_operator_is_given_negated_views():
    assert set(CALLS) == {name for name in kernels.__all__ if name.islower()} - {"backend_for"}


def test_inputs_that_overlap_the_output_are_read_as_they_were():
    table, square, indices = numbers(8, 300), numbers(300, 300), torch.arange(1, 8)
    expected = table.index_add(0, indices, table[:7])
    assert torch.equal(kernels.index_add_(table, indices, table[:7]), expected)
    expected[indices] = expected[indices] @ square
    assert torch.equal(kernels.gather_matmul_scatter(table, square, indices, out=table), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("width", "is_in_place"), [(1, True), (70, True), (256, True), (257, False)]
)
def test_a_transform_builds_nothing_unless_its_rows_are_long(dtype, width, is_in_place):
    rows, matrix = numbers(3000, width).to(dtype), numbers(width, width).to(dtype)
    indices, expected = torch.arange(2999, 0, -2), rows.clone()
    expected[indices] = (rows[indices].float() @ matrix.float()).to(dtype)
    with mock.patch.object(rows, "new_empty", wraps=rows.new_empty) as allocate:
        kernels.backend_for(rows.device).transform_rows_(rows, indices, matrix)
    assert torch.equal(rows, expected)
    assert allocate.called != is_in_place


def test_autograd_notices_an_update_under_no_grad():
    weight = torch.ones(3, 2, requires_grad=True)
    loss = (weight * weight).sum()
    with torch.no_grad():
        kernels.index_add_(weight, torch.tensor([1]), torch.ones(1, 2))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inference_tensors():
    with torch.inference_mode():
        assert kernels.index_add_(torch.ones(1), torch.tensor([0]), torch.ones(1)).item() == 2


TWO, ROWS = torch.tensor([1, 2]), torch.ones(2, 3)
REFUSALS = {
    r"indices\[1\] is 100, outside \[0, 100\)": lambda t: kernels.index_add_(
        t, torch.tensor([1, 100]), ROWS
    ),
    r"indices\[1\] is -1,": lambda t: kernels.scatter_rows_(t, torch.tensor([1, -1]).int(), ROWS),
    f"is {2**63 - 1},": lambda t: kernels.gather_rows(t, torch.tensor([1, 2**63 - 1])),
    f"is {-(2**63)},": lambda t: kernels.gather_matmul_scatter(
        t, ROWS.t(), torch.tensor([-(2**63)])
    ),
    r"is 0, outside \[1, 4\)": lambda t: kernels.scatter_elements_(
        t[0], TWO - 1, ROWS[:, 0], index_base=1
    ),
    r"coordinate 1 of indices\[0\] is 3": lambda t: kernels.scatter_nd_add_(
        t, TWO[None] + 1, ROWS[0, :1]
    ),
    "must hold 1 to 2 coordinates": lambda t: kernels.scatter_nd_add_(t, ROWS.long(), ROWS[:, 0]),
    r"values must have shape \(2, 3\), got \(3, 2\)": lambda t: kernels.index_add_(
        t, TWO, ROWS.t()
    ),
    r"out must have shape \(2, 3\)": lambda t: kernels.gather_rows(t, TWO, out=t),
    r"b must have shape \(3, 3\)": lambda t: kernels.gather_matmul_scatter(t, ROWS, TWO),
    r"indices must have shape \(1, 3\)": lambda t: kernels.gather_elements(t, TWO[None]),
    "indices must be 1-D": lambda t: kernels.index_add_(t, TWO[None], ROWS),
    "has no dimension 2": lambda t: kernels.index_add_(t, TWO, ROWS, dim=2),
    "values must be torch.float32, got": lambda t: kernels.index_add_(t, TWO, ROWS.half()),
    "target must be .* got torch.float64": lambda t: kernels.index_add_(t.double(), TWO, ROWS),
    "indices must be torch.int32 or": lambda t: kernels.index_add_(t, TWO.short(), ROWS),
    "must be a torch tensor, got list": lambda t: kernels.index_add_(t, [1, 2], ROWS),
    "must be dense": lambda t: kernels.index_add_(t, TWO, ROWS.to_sparse()),
    "values has no memory": lambda t: kernels.index_add_(t, TWO, torch._efficientzerotensor(2, 3)),
    "values is on meta": lambda t: kernels.index_add_(t, TWO, ROWS.to("meta")),
    "not for meta": lambda t: kernels.gather_rows(t.to("meta"), TWO.to("meta")),
    "values requires grad": lambda t: kernels.index_add_(t, TWO, ROWS.clone().requires_grad_()),
    "may share memory": lambda t: kernels.index_add_(t[0].expand(4, 3), TWO, ROWS),
    "alpha must be a 32-bit": lambda t: kernels.index_add_(t.int(), TWO, ROWS.int(), alpha=0.5),
    "alpha must be a real": lambda t: kernels.index_add_(t, TWO, ROWS, alpha="1"),
    "a mean needs a float": lambda t: kernels.index_reduce_(t.int(), TWO, ROWS.int(), "mean"),
    "reduce must be one of": lambda t: kernels.index_reduce_(t, TWO, ROWS, "sum"),
    "does not broadcast": lambda t: kernels.masked_scatter_(t, TWO.bool(), ROWS),
    "chooses 300 elements, but source has 6": lambda t: kernels.masked_scatter_(t, t == 0, ROWS),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_bad_input_is_refused_and_changes_nothing(message):
    target = torch.zeros(100, 3)
    with pytest.raises((IndexError, TypeError, ValueError), match=message):
        REFUSALS[message](target)
    assert not target.any()


def test_a_view_of_freed_storage_is_refused():
    view = torch.zeros(100, 3)[10:]
    view.untyped_storage().resize_(0)  # as FSDP does between passes
    with pytest.raises(TypeError, match="target has no memory"):
        kernels.index_add_(view, TWO, ROWS)


@pytest.mark.parametrize("columns", [3, 6])
def test_an_inference_tensor_is_written_like_any_other(columns):
    with torch.inference_mode():
        target, means = torch.zeros(100, columns)[:, :3], torch.zeros(1, columns)[:, :3]
    kernels.index_add_(target, TWO, ROWS)
    kernels.pool_rows(target, TWO, torch.tensor([0]), mode="mean", out=means)
    assert torch.equal(target[TWO], ROWS) and torch.equal(means[0], ROWS.mean(0))
