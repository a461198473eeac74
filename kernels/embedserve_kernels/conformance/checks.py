"""What is checked of each operator. The catalog says with which types and sizes."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from embedserve_kernels.backend import Reduction, Rule
from embedserve_kernels.conformance.trial import FLOAT32_ROUNDOFF, Pattern, Trial, reference

ROWS, UPDATES = 61, 43


@dataclass(frozen=True)
class Setting:
    dtype: torch.dtype
    index_dtype: torch.dtype = torch.int64
    width: int = 1
    pattern: Pattern = "repeated"
    deterministic: bool = False

    @property
    def unique(self) -> bool:
        return self.pattern == "unique"

    def indices(self, trial: Trial) -> Tensor:
        return trial.indices(self.index_dtype, self.pattern, ROWS, UPDATES)

    def alpha(self) -> float:
        """Not a power of two, so that a fused multiply-add gives other bits."""
        return -0.3 if self.dtype.is_floating_point else -3

    def operands(
        self, trial: Trial, float32_values: bool, before: int = 0
    ) -> tuple[Tensor, Tensor, Tensor]:
        indices, slabs = self.indices(trial), (before,) if before else ()
        value_dtype = torch.float32 if float32_values else self.dtype
        values = trial.numbers(value_dtype, *slabs, len(indices), self.width)
        return trial.numbers(self.dtype, *slabs, ROWS, self.width), indices, values


def index_add(trial: Trial, on: Setting, float32_values: bool = False, before: int = 0) -> None:
    operands = on.operands(trial, float32_values, before)
    _check_arithmetic(trial, on, "index_add_", *operands, alpha=on.alpha(), unique=on.unique)


def index_reduce(
    trial: Trial, on: Setting, reduce: Reduction, include_self: bool, float32_values: bool = False
) -> None:
    options: dict[str, Any] = {"reduce": reduce, "include_self": include_self, "unique": on.unique}
    _check_arithmetic(trial, on, "index_reduce_", *on.operands(trial, float32_values), **options)


def add_elements(trial: Trial, on: Setting, index_base: int, float32_values: bool = False) -> None:
    target, indices, values = on.operands(trial, float32_values)
    operands = (target.flatten(), indices + index_base, values.flatten())
    _check_arithmetic(
        trial, on, "add_elements_", *operands, alpha=on.alpha(), index_base=index_base
    )


def _check_arithmetic(
    trial: Trial,
    on: Setting,
    operator: str,
    target: Tensor,
    indices: Tensor,
    values: Tensor,
    **options: Any,
) -> None:
    options["deterministic"] = on.deterministic
    if (
        on.deterministic
        or not on.dtype.is_floating_point
        or options.get("reduce") in ("min", "max")
    ):
        trial.expect_reference(operator, target, indices, values, **options)
        return
    got, _ = trial.call(operator, target, indices, values, **options)
    exact = reference(operator, target.float(), indices, values.float(), **options)
    # In any order, n roundings err by at most n roundoffs of the result on absolute values.
    positive = {key: abs(value) if key == "alpha" else value for key, value in options.items()}
    size = reference(operator, target.float().abs(), indices, values.float().abs(), **positive)
    trial.expect_near(got, exact, 2 * (UPDATES + 2) * FLOAT32_ROUNDOFF * size)


def ties_keep_the_earlier(trial: Trial, on: Setting, reduce: Reduction) -> None:
    target = torch.tensor([[0.0, -0.0]], dtype=on.dtype)
    indices = torch.zeros(3, dtype=on.index_dtype)
    values = -target.repeat(3, 1)
    got, _ = trial.call("index_reduce_", target, indices, values, reduce, deterministic=True)
    trial.expect_bits(got, target)


def repeated_updates_all_count(
    trial: Trial, on: Setting, count: int, value: float, total: float
) -> None:
    """Neither a lost update nor a sum that stalls in half precision reaches `total`."""
    target = torch.zeros(8, on.width, dtype=on.dtype)
    indices = torch.full((count,), 5, dtype=on.index_dtype)
    values = torch.full((count, on.width), value, dtype=on.dtype)
    got, _ = trial.call("index_add_", target, indices, values, deterministic=on.deterministic)
    target[5] = total
    trial.expect_bits(got, target)


def overflow_is_reported(trial: Trial, on: Setting) -> None:
    target = torch.full((3, on.width), torch.finfo(on.dtype).max, dtype=on.dtype)
    values = torch.zeros(2, on.width, dtype=on.dtype)
    values[1, -1] = target[0, 0]
    indices = torch.tensor([0, 2], dtype=on.index_dtype)
    got, flag = trial.call("index_add_", target, indices, values, deterministic=on.deterministic)
    target[2, -1] = torch.inf
    trial.expect_bits(got, target)
    trial.require(bool(flag), "a row overflowed, but the results were said to be finite")


def scatter_rows(trial: Trial, on: Setting) -> None:
    indices = on.indices(trial)
    target, values = (trial.bits(on.dtype, rows, on.width) for rows in (ROWS, len(indices)))
    trial.expect_reference("scatter_rows_", target, indices, values, unique=on.unique)


def last_writer_wins(trial: Trial, on: Setting) -> None:
    target = torch.zeros(9, 1, dtype=on.dtype)
    indices = torch.tensor([7, 7, 7], dtype=on.index_dtype)
    values = torch.tensor([[1], [2], [3]], dtype=on.dtype)
    got, _ = trial.call("scatter_rows_", target, indices, values)
    target[7] = 3
    trial.expect_bits(got, target)


def gather_rows(trial: Trial, on: Setting) -> None:
    indices = on.indices(trial)
    source, out = (trial.bits(on.dtype, rows, on.width) for rows in (ROWS, len(indices)))
    trial.expect_reference("gather_rows", source, indices, out)


def scatter_elements(trial: Trial, on: Setting, index_base: int) -> None:
    indices = on.indices(trial) + index_base
    target, values = trial.bits(on.dtype, ROWS), trial.bits(on.dtype, len(indices))
    trial.expect_reference("scatter_elements_", target, indices, values, index_base=index_base)


def masked_scatter(trial: Trial, on: Setting, true_share: float) -> None:
    mask = torch.from_numpy(trial.random.random(on.width) < true_share)
    target, source = trial.bits(on.dtype, on.width), trial.bits(on.dtype, int(mask.sum()))
    trial.expect_reference("masked_scatter_", target, mask, source)


def gather_elements(trial: Trial, on: Setting, before: int) -> None:
    shape = (before, 0 if on.pattern == "empty" else 7, on.width)
    indices = torch.from_numpy(trial.random.integers(0, 5, shape)).to(on.index_dtype)
    source, out = trial.bits(on.dtype, before, 5, on.width), trial.bits(on.dtype, *shape)
    trial.expect_reference("gather_elements", source, indices, out)


def gather_matmul_scatter(trial: Trial, on: Setting, columns: int) -> None:
    a, b = trial.numbers(on.dtype, ROWS, on.width), trial.numbers(on.dtype, on.width, columns)
    indices, out = on.indices(trial), trial.numbers(on.dtype, ROWS, columns)
    got, _ = trial.call("gather_matmul_scatter", a, b, indices, out, unique=on.unique)
    _expect_product(trial, got, a, b, indices, out)
    # In other company and another order, a row must get the same bits.
    few = indices[-5:].flip(0)
    alone, _ = trial.call("gather_matmul_scatter", a, b, few, out)
    trial.expect_bits(alone[few], got[few])


def other_rows_are_zeroed(trial: Trial, on: Setting, columns: int) -> None:
    a, b = trial.numbers(on.dtype, ROWS, on.width), trial.numbers(on.dtype, on.width, columns)
    indices, out = on.indices(trial), trial.numbers(on.dtype, ROWS, columns)
    got, _ = trial.call("gather_matmul_scatter", a, b, indices, out, unique=on.unique, zero=True)
    _expect_product(trial, got, a, b, indices, torch.zeros_like(out))


def transform_rows(trial: Trial, on: Setting) -> None:
    rows, matrix = (trial.numbers(on.dtype, height, on.width) for height in (ROWS, on.width))
    indices = on.indices(trial)
    got, _ = trial.call("transform_rows_", rows, indices, matrix)
    _expect_product(trial, got, rows, matrix, indices, rows)


def sgd_in_any_order(trial: Trial, on: Setting) -> None:
    rows, indices, gradients = on.operands(trial, float32_values=False)
    step = (rows, None, indices, gradients, Rule("sgd", lr=0.3))
    got, _ = trial.call("apply_gradients_", *step, unique=on.unique, deterministic=False)
    exact = rows.double().index_add(0, indices, gradients.double(), alpha=-0.3)
    size = rows.abs().index_add(0, indices, gradients.abs(), alpha=0.3)
    trial.expect_near(got, exact, 2 * (UPDATES + 2) * FLOAT32_ROUNDOFF * size)


def add_then_project(trial: Trial, on: Setting, columns: int) -> None:
    """A push as a server makes it. With no wait in between, stale rows would show."""
    rows, indices, values = on.operands(trial, float32_values=False)
    b, out = trial.numbers(on.dtype, on.width, columns), trial.numbers(on.dtype, ROWS, columns)
    table, slots, updates, matrix, projected = trial.on_device(rows, indices, values, b, out)
    for _ in range(2):
        trial.backend.index_add_(table, slots, updates, deterministic=True)
        trial.backend.gather_matmul_scatter(table, matrix, slots, projected)
        rows = reference("index_add_", rows, indices, values)
    _expect_product(trial, projected.cpu(), rows, b, indices, out)
    trial.expect_bits(table.cpu(), rows)


def _expect_product(
    trial: Trial, got: Tensor, a: Tensor, b: Tensor, indices: Tensor, before: Tensor
) -> None:
    exact, error = before.double(), torch.zeros_like(before, dtype=torch.float64)
    rows, matrix = a[indices].double(), b.double()
    exact[indices] = rows @ matrix
    error[indices] = 2 * len(b) * FLOAT32_ROUNDOFF * (rows.abs() @ matrix.abs())
    trial.expect_near(got, exact, error)


def count_nonfinite_rows(trial: Trial, on: Setting) -> None:
    source, indices = trial.numbers(on.dtype, ROWS, on.width), on.indices(trial)
    source[1::4] = torch.finfo(on.dtype).max
    source[0::4, -1], source[2::8, 0], source[3::8] = torch.inf, torch.nan, -torch.inf
    expected = int((~source[indices].isfinite().all(dim=1)).sum())
    counted = trial.backend.count_nonfinite_rows(*trial.on_device(source, indices))
    trial.require(counted == expected, f"counted {counted} rows, expected {expected}")
