"""What a backend implements: the operators with their arguments already checked."""

from typing import Literal, NamedTuple, Protocol

from torch import Tensor

Reduction = Literal["mul", "min", "max", "mean"]
Optimizer = Literal["sgd", "adagrad", "rowwise_adagrad", "adam"]
Rounding = Literal["nearest", "stochastic"]

# How many rows share one of the `peaks` of `score_rows`.
SCORE_BLOCK = 128


class Rule(NamedTuple):
    """An optimizer, with `torch.optim`'s formulas. Weight decay is L2: it joins the gradient.

    Stochastic `rounding` is for half-precision rows. Its draws come from `seed`, of 64 bits, as
    `embedserve_kernels.rounding` defines.
    """

    kind: Optimizer
    lr: float
    weight_decay: float = 0
    eps: float = 1e-8
    beta1: float = 0.9
    beta2: float = 0.999
    rounding: Rounding = "nearest"
    seed: int = 0

    def state_width(self, width: int) -> int:
        """How many float32 of state, starting from zero, a row of `width` elements has.

        Adagrad sums each element's squared gradients, and row-wise Adagrad their mean over the row.
        Adam keeps first moments, second moments, and last the row's own count of steps.
        Stochastic rounding keeps a count of its own after those.
        """
        own = {"sgd": 0, "adagrad": width, "rowwise_adagrad": 1, "adam": 2 * width + 1}[self.kind]
        return own + (self.rounding == "stochastic")


class Backend(Protocol):
    """One device's kernels.

    Nothing is checked here. Tensors are contiguous, not lazily negated (`Tensor.is_neg`), on the
    backend's device, and do not overlap. Indices are one-dimensional, int32 or int64, and in range.
    Inputs may be empty, and their memory may be read-only. `unique=True` promises that no index
    repeats.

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

    def pool_rows(
        self,
        source: Tensor,
        indices: Tensor,
        offsets: Tensor,
        out: Tensor,
        *,
        weights: Tensor | None = None,
    ) -> None:
        """`out[b]` = the sum of `weights[i] * source[indices[i]]` from `offsets[b]` to the next.

        `source` has any float type; `out` and `weights` are float32; `offsets` is int64, with one
        entry more than `out` has rows. Sums start from +0 and run in bag order, with each product
        and sum rounded to float32, so every backend gives the same bits.
        """

    def apply_gradients_(
        self,
        target: Tensor,
        state: Tensor | None,
        indices: Tensor,
        gradients: Tensor,
        rule: Rule,
        *,
        sources: Tensor | None = None,
        scales: Tensor | None = None,
        unique: bool = False,
    ) -> bool:
        """One step of `rule` for each row named, on the sum of its gradients in batch order.

        Update i's gradient is `scales[i] * gradients[sources[i]]`; int64 `sources` default to i,
        and float32 `scales` to 1. `state` is float32 (rows, `rule.state_width(width)`), or None if
        the rule has none, and counts among the results. On one backend, a row's result depends on
        nothing but that row, its state and its gradients.
        """


class ExtendedBackend(Backend, Protocol):
    """What this package's own backends add, most to save a device a launch or a pass over rows."""

    def gather_matmul_scatter(
        self,
        a: Tensor,
        b: Tensor,
        indices: Tensor,
        out: Tensor,
        *,
        unique: bool = False,
        zero: bool = False,
    ) -> None:
        """With `zero`, the other rows of `out` become zeros."""

    def transform_rows_(self, target: Tensor, indices: Tensor, matrix: Tensor) -> None:
        """`target[indices] = target[indices] @ matrix`, summed in float32. No index repeats.

        `matrix` is (width, width), of the target's float type.
        """

    def score_rows(
        self,
        source: Tensor,
        queries: Tensor,
        scores: Tensor,
        peaks: Tensor,
        *,
        normalize: bool = False,
    ) -> None:
        """`scores[b, q, i] = source[b * SCORE_BLOCK + i] @ queries[q]`, summed in float32.

        `source` has any float type, and the others are float32. `peaks[b, q]` is the largest of
        `scores[b, q]`. With `normalize`, a score is divided by its row's length, unless that is 0.
        One that is not finite, or has no row, is -inf. It depends on its row and query alone.
        """

    def apply_gradients_(
        self,
        target: Tensor,
        state: Tensor | None,
        indices: Tensor,
        gradients: Tensor,
        rule: Rule,
        *,
        sources: Tensor | None = None,
        scales: Tensor | None = None,
        unique: bool = False,
        deterministic: bool = True,
        keys: Tensor | None = None,
    ) -> bool:
        """Unless `deterministic`, plain SGD may add each gradient to its row, in any order.

        The rule's rounding may be stochastic. Row `indices[i]` then draws as the int64 `keys[i]`,
        which by default is its index. Equal indices have equal keys.
        """
