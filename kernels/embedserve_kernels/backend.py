"""What a backend implements: the operators with their arguments already checked."""

from typing import Literal, Protocol

from torch import Tensor

Reduction = Literal["mul", "min", "max", "mean"]


class Backend(Protocol):
    """One device's kernels.

    Nothing is checked here. Tensors are contiguous, on the backend's device, and do not overlap.
    Indices are one-dimensional, int32 or int64, and in range. Inputs may be empty, and their memory
    may be read-only. `unique=True` promises that no index repeats.

    Arithmetic widens a row to float32, folds its updates into it with each product and sum rounded
    to float32, and rounds the row once to its own type. int32 wraps. `deterministic=True` folds in
    batch order; otherwise the order is the backend's choice. Where arithmetic is done on a float
    target, `values` has the target's type or float32.

    The arithmetic operators return False if every result is known to be finite. A backend that
    would have to read the rows back to know returns True; `count_nonfinite_rows` then tells.
    """

    name: str

    def warm_up(self) -> None:
        """Compile or load what a server calls: int64 indices, 2-D targets, every type."""

    def index_add_(
        self,
        target: Tensor,
        indices: Tensor,
        values: Tensor,
        *,
        alpha: float = 1,
        deterministic: bool = False,
        unique: bool = False,
    ) -> bool:
        """`target[..., indices[i], :] += alpha * values[..., i, :]`.

        `target` is (rows, width) or (before, rows, width); `values` has len(indices) for rows.
        """

    def index_reduce_(
        self,
        target: Tensor,
        indices: Tensor,
        values: Tensor,
        reduce: Reduction,
        *,
        include_self: bool = True,
        deterministic: bool = False,
        unique: bool = False,
    ) -> bool:
        """Fold `values[i]` into `target[indices[i]]`, both 2-D.

        With `include_self` the row is the first operand; without, its first update is. A mean
        divides once. On a tie, min and max keep the earlier operand.
        """

    def scatter_rows_(
        self, target: Tensor, indices: Tensor, values: Tensor, *, unique: bool = False
    ) -> None:
        """`target[indices[i]] = values[i]`, bit for bit; of equal indices the last wins."""

    def gather_rows(self, source: Tensor, indices: Tensor, out: Tensor) -> None:
        """`out[i] = source[indices[i]]`, bit for bit."""

    def scatter_elements_(
        self, target: Tensor, indices: Tensor, values: Tensor, *, index_base: int = 0
    ) -> None:
        """`target[indices[i] - index_base] = values[i]` on 1-D tensors; the last wins."""

    def add_elements_(
        self,
        target: Tensor,
        indices: Tensor,
        values: Tensor,
        *,
        index_base: int = 0,
        alpha: float = 1,
        deterministic: bool = False,
    ) -> bool:
        """`target[indices[i] - index_base] += alpha * values[i]` on 1-D tensors."""

    def masked_scatter_(self, target: Tensor, mask: Tensor, source: Tensor) -> None:
        """Copy `source`, in order, to where the boolean `mask` is true. All three are 1-D."""

    def gather_elements(self, source: Tensor, indices: Tensor, out: Tensor) -> None:
        """`out[b, i, a] = source[b, indices[b, i, a], a]`. Here alone, indices are 3-D."""

    def gather_matmul_scatter(
        self, a: Tensor, b: Tensor, indices: Tensor, out: Tensor, *, unique: bool = False
    ) -> None:
        """`out[indices] = a[indices] @ b`, summed in float32; other rows of `out` stay.

        All three have one float type. A row's result depends on that row and `b` alone.
        """

    def count_nonfinite_rows(self, source: Tensor, indices: Tensor) -> int:
        """How many of the float rows `source[indices[i]]` hold a NaN or an infinity."""
