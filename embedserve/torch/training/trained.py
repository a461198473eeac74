"""A table that a job trains, and the gradients that it has gathered for the next step."""

import warnings
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from embedserve import FailedPrecondition, InvalidArgument, Table
from embedserve.client.steps import Step
from embedserve.core.dtypes import FLOAT32, Array
from embedserve.torch.training.gradients import Gradients, is_surely_finite, merged

_SAMPLED_ROWS = 64


class TableParameter(torch.nn.Parameter):
    """Holds no rows. Its `grad` has a row for each distinct key that the next step will push."""

    trained: "TrainedTable"

    @property
    def grad(self) -> Tensor | None:
        return self.trained.show_gradients()

    @grad.setter
    def grad(self, grad: Tensor | None) -> None:
        self.trained.replace_gradients(grad)


class TrainedTable:
    """Its gradients become a tensor only if the script asks, and from then on that is the truth."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self.parameter = TableParameter(
            torch.zeros(0, table.dim, dtype=torch.float32, device="cpu")
        )
        self.parameter.trained = self
        self._gradients: Gradients | None = None  # whose arrays never change
        self._shown: Tensor | None = None
        self._is_replaced = False  # whether `_shown` is the script's own
        self._counts_keys = table.definition.min_count is not None  # which no table can gain
        self._may_be_stuck = table.definition.initializer is None

    @property
    def gradients(self) -> Gradients | None:
        """In arrays that will not change."""
        if self._shown is None or self._gradients is None:
            return self._gradients
        values = np.array(self._shown.numpy(force=True), FLOAT32, order="C")
        return Gradients(self._gradients.keys, values, self._gradients.counts)

    @property
    def was_changed(self) -> bool:
        """Whether the gradients have been changed or replaced since backward."""
        return self._shown is not None and (self._is_replaced or self._shown._version > 0)

    def show_gradients(self) -> Tensor | None:
        if self._shown is None and self._gradients:
            self._shown, self._is_replaced = torch.from_numpy(self._gradients.values.copy()), False
        return self._shown

    def replace_gradients(self, grad: Tensor | None) -> None:
        shape = self._gradients and self._gradients.values.shape
        if grad is None:
            self.clear()
        elif grad.shape == shape:
            self._shown, self._is_replaced = grad, True
        else:
            raise InvalidArgument(
                f"{self.table.definition}: a grad has a row for each key that backward reached, so "
                f"it can only be replaced by one of its own shape, {shape}; got {(*grad.shape,)}"
            )

    def add(self, parts: Sequence[Gradients]) -> None:
        parameter = self.parameter
        if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
            raise FailedPrecondition(
                f"{self.table.definition}: hooks on job.parameters() are never called; "
                "put the hook on the module's output, or change the grad after backward"
            )
        earlier = self._gradients and self.gradients
        whole = merged([earlier, *parts] if earlier else parts)
        # torch cannot take the maximum norm of an empty gradient.
        if len(whole.keys) and parameter.requires_grad:
            self._gradients, self._shown = whole, None
            if self._may_be_stuck:
                self._warn_if_stuck(whole)

    def clear(self) -> None:
        self._gradients = self._shown = None

    def step(self, scale: float, lr: float | None) -> Step | None:
        """What to push, unless there is nothing."""
        if (gradients := self.gradients) is None:
            return None
        keys, values, counts, is_finite = gradients
        if scale != 1:
            with np.errstate(over="ignore", invalid="ignore"):
                values = values * FLOAT32.type(scale)
        if not (is_finite and abs(scale) <= 1):
            self._check_finite(keys, values)
        if self._counts_keys and (min_count := self.table.definition.min_count):
            # Each use counts towards admission, so the key goes again, with a gradient of zero.
            again = keys.repeat(np.minimum(counts, min_count) - 1)
            keys, values = np.concatenate([keys, again]), np.pad(values, ((0, len(again)), (0, 0)))
        return Step(keys, values, lr)

    def _check_finite(self, keys: Array, values: Array) -> None:
        if not (is_surely_finite(values) or (finite := np.isfinite(values)).all()):
            raise InvalidArgument(
                f"{self.table.definition}: the gradient of key {keys[finite.all(1).argmin()]} is "
                "not finite, so the step was not taken on any table"
            )

    def _warn_if_stuck(self, first: Gradients) -> None:
        """Zeros are a good start for a bias, so it is their gradient of zero that tells."""
        self._may_be_stuck = False
        if not (first.values.any() or self.table.get(first.keys[:_SAMPLED_ROWS]).any()):
            warnings.warn(
                f"{self.table.definition} has no initializer: its rows are zeros, and so are "
                "their gradients. A product of such rows never learns. Create the table with "
                "one, such as initializer=Normal(std=0.1)",
                RuntimeWarning,
                stacklevel=1,
            )
