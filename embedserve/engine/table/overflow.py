"""Counts rows that overflow on a device whose kernels never read their results back.

The host keeps a bound on the size of every element of a table. While it is within the table's type,
no row can have overflowed, and none is read. Python's floats are doubles, so the bound itself has
room; it is infinite where nothing is known.
"""

import math

import ml_dtypes
import numpy as np

from embedserve.core.definition import TableDefinition
from embedserve.core.dtypes import Array, Positions
from embedserve.core.optimizers import SGD, Adam
from embedserve.core.updates import Operation, Update
from embedserve.engine.device.interface import Column

# Rounding to nearest moves a sum by no more than was added, and a half-precision row rounds twice.
_ROUNDED_STEP = 4
# More than any one rounding makes a value grow, even to bfloat16.
_ROUNDED = 1.01
# Squares of gradients above the first are not finite in float32. Below the second, they may be 0.
_LARGEST_GRADIENT, _SMALLEST_GRADIENT = 1e18, 1e-18
_LARGEST_SUM = 1e38
_LEAST_FLOAT16 = 2.0**-24
# Added to the root of a second moment, it makes up for squares that were too small for float32.
_LEAST_ROOT = 1e-12
_COPIES = (Operation.SET, Operation.SET_ELEMENTS, Operation.SET_STATE)


class OverflowCounter:
    """For one float table. It must be shown every write, once that is queued."""

    def __init__(self, rows: Column) -> None:
        self._rows = rows
        self._limit = float(ml_dtypes.finfo(rows.row.dtype).max)
        self._bound = 0.0
        # On every gradient and first moment so far. Infinite if the state could give a NaN.
        self._gradient_bound = 0.0
        # On each of Adam's first moments, over the root of its second plus `_LEAST_ROOT`.
        self._moment_ratio = 0.0
        self._rows_reread = 0

    def seeded(self, initial: Array) -> None:
        self._bound = max(self._bound, _ROUNDED * largest(initial))

    def count(self, table: TableDefinition, update: Update, distinct: Positions) -> int:
        """How many rows, of those at the slots `distinct`, its arithmetic left not finite."""
        bound = self._bound_after(table, update, len(update.keys) - len(distinct) + 1)
        self._bound = bound if bound <= self._limit else math.inf  # NaN too
        if self._bound <= self._limit or update.operation in _COPIES:
            return 0
        device, rows = self._rows.device, self._rows.tensor
        count = device.kernels.count_nonfinite_rows(rows, *device.stage(distinct))
        # The bound only grows, so the table is measured anew once rereading has cost as much.
        self._rows_reread += len(distinct)
        if self._rows_reread >= len(rows):
            self._rows_reread = 0
            ends = abs(float(rows.min())), abs(float(rows.max()))
            self._bound = max(ends) if all(map(math.isfinite, ends)) else math.inf
        return count

    def _bound_after(self, table: TableDefinition, update: Update, repeats: int) -> float:
        """No key comes more than `repeats` times."""
        given = update.matrix if update.values is None else update.values
        assert given is not None
        bound, size = self._bound, largest(given)
        match update.operation:
            case Operation.ADD | Operation.ADD_ELEMENTS:
                return bound + _ROUNDED_STEP * repeats * abs(update.alpha) * size
            case Operation.GRADIENTS:
                if update.bags is not None and update.bags.weights is not None:
                    size *= largest(update.bags.weights)
                bound += _ROUNDED_STEP * self._step(table, 2 * repeats * size, update.lr)
                # Rounded stochastically, the smallest step may move an element by its last place.
                return _ROUNDED * bound + _LEAST_FLOAT16 if table.is_stochastic else bound
            case Operation.SET_STATE:
                self._note_state(table, given)
                return bound
            case Operation.SET | Operation.SET_ELEMENTS | Operation.MIN | Operation.MAX:
                return max(bound, _ROUNDED * size)
            case Operation.MEAN:
                total = bound + 2 * repeats * size
                return _ROUNDED * total if total < _LARGEST_SUM else math.inf
            case Operation.MUL if size <= 1:
                return max(bound, 1)
            case Operation.MUL if repeats * math.log(_ROUNDED * size) < math.log(_LARGEST_SUM):
                return max(bound, 1) * math.pow(_ROUNDED * size, repeats)
            case Operation.TRANSFORM:
                return bound * max(1, _ROUNDED * table.dim * size)
        return math.inf

    def _step(self, table: TableDefinition, gradient: float, lr: float | None) -> float:
        """How far the optimizer can move an element whose summed gradient is within `gradient`."""
        optimizer = table.check_has_optimizer()
        lr = optimizer.lr if lr is None else lr
        if optimizer.weight_decay:
            gradient += optimizer.weight_decay * self._bound
        if isinstance(optimizer, SGD):
            return lr * gradient if gradient < _LARGEST_SUM else math.inf
        if not gradient < _LARGEST_GRADIENT or self._gradient_bound >= _LARGEST_GRADIENT:
            self._gradient_bound = math.inf
            return math.inf
        self._gradient_bound = max(self._gradient_bound, gradient)
        if isinstance(optimizer, Adam):
            self._moment_ratio = max(self._moment_ratio, self._next_moment_ratio(*optimizer.betas))
            by_moments = self._moment_ratio * (1 + _LEAST_ROOT / optimizer.eps)
            ratio = min(by_moments, self._gradient_bound / optimizer.eps) / (1 - optimizer.betas[0])
        else:  # Adagrad divides by at least the gradient's root mean square
            ratio = math.sqrt(table.dim) * (1 + _SMALLEST_GRADIENT / optimizer.eps)
        return lr * ratio if ratio < _LARGEST_SUM else math.inf

    def _next_moment_ratio(self, beta1: float, beta2: float) -> float:
        """After a step with any gradient, by Cauchy-Schwarz. It levels off if beta1² < beta2."""
        if beta2 < 0.5:  # rounding could cancel the whole second moment
            return math.inf
        kept = (beta1 + 1e-5) * self._moment_ratio / math.sqrt(beta2)  # with room for rounding
        return math.hypot(kept, _ROUNDED * (1 - beta1) / math.sqrt(1 - beta2))

    def _note_state(self, table: TableDefinition, state: Array) -> None:
        """All but Adam's first moments are sums of squares or counts, whose roots are taken."""
        signed = table.dim if isinstance(table.optimizer, Adam) else 0
        is_sound = largest(state) < _LARGEST_GRADIENT**2 and state[:, signed:].min() >= 0
        moments = largest(state[:, :signed]) if is_sound else math.inf
        self._gradient_bound = max(self._gradient_bound, moments)
        if signed and is_sound:
            roots = np.sqrt(state[:, signed : 2 * signed], dtype=float) + _LEAST_ROOT
            self._moment_ratio = max(self._moment_ratio, largest(state[:, :signed] / roots))


def largest(values: Array) -> float:
    """The largest magnitude among floats, or infinity if one is NaN.

    It compares their bits, since NumPy is slow with half precision. Among signed integers the
    largest positive float is first, and among unsigned ones the largest negative.
    """
    size = values.itemsize
    positive, negative = (int(values.view(f"{sign}{size}").max(initial=0)) for sign in "iu")
    bits = max(positive, negative % 2 ** (8 * size - 1))
    magnitude = float(np.array(bits, f"u{size}").view(values.dtype))
    return math.inf if math.isnan(magnitude) else magnitude
