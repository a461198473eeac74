"""A table that a job trains, and the gradients that it has gathered for the next step."""

import math
import warnings
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from embedserve import FailedPrecondition, InvalidArgument, Table
from embedserve.client.steps import Step
from embedserve.core.dtypes import FLOAT32, Array
from embedserve.torch.training.gradients import Gradients, merged

_SAMPLED_ROWS = 64


class TableParameter(torch.nn.Parameter):
    """Holds no rows. Its `grad` has a row for each distinct key that the next step will push."""


class TrainedTable:
    """`parameter.grad` is the truth about the gradients, since users scale and clear it."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self.parameter = TableParameter(_zeros(0, table.dim))
        self._keys = self._counts = np.empty(0, np.int64)
        self._counts_keys = table.definition.min_count is not None  # which no table can gain
        self._may_be_stuck = table.definition.initializer is None

    @property
    def gradients(self) -> Gradients | None:
        grad = self.parameter.grad
        if grad is None or not len(self._keys):
            return None
        values = grad.numpy(force=grad.requires_grad)  # `force` alone takes twice as long
        return Gradients(self._keys, np.ascontiguousarray(values), self._counts)

    @property
    def was_changed(self) -> bool:
        """Whether the gradients have been changed in place since backward."""
        grad = self.parameter.grad
        return grad is not None and grad._version > 0

    def add(self, parts: Sequence[Gradients]) -> None:
        parameter, earlier = self.parameter, self.gradients
        if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
            raise FailedPrecondition(
                f"{self.table.definition}: hooks on job.parameters() are never called; "
                "put the hook on the module's output, or change the grad after backward"
            )
        if not parameter.requires_grad:
            return
        self._keys, values, self._counts = merged([earlier, *parts] if earlier else parts)
        if not len(values):  # torch cannot take the maximum norm of an empty gradient
            return
        parameter.data = _zeros(*values.shape)
        parameter.grad = torch.from_numpy(values)
        if self._may_be_stuck:
            self._warn_if_stuck(values)

    def clear(self) -> None:
        self.parameter.grad = None

    def step(self, scale: float, lr: float | None) -> Step | None:
        """What to push, unless there is nothing."""
        if (gradients := self.gradients) is None:
            return None
        keys, values, counts = gradients
        if scale != 1:
            with np.errstate(over="ignore", invalid="ignore"):
                values = values * FLOAT32.type(scale)
        # A sum of squares is finite only if every value is, and takes one pass.
        if not math.isfinite(np.vdot(values, values)) and not (finite := np.isfinite(values)).all():
            raise InvalidArgument(
                f"{self.table.definition}: the gradient of key {keys[finite.all(1).argmin()]} is "
                "not finite, so the step was not taken on any table"
            )
        if self._counts_keys and (min_count := self.table.definition.min_count):
            # Each use counts towards admission, so the key goes again, with a gradient of zero.
            again = keys.repeat(np.minimum(counts, min_count) - 1)
            keys, values = np.concatenate([keys, again]), np.pad(values, ((0, len(again)), (0, 0)))
        return Step(keys, values, lr)

    def _warn_if_stuck(self, first_gradients: Array) -> None:
        """Zeros are a good start for a bias, so it is their gradient of zero that tells."""
        self._may_be_stuck = False
        if not (first_gradients.any() or self.table.get(self._keys[:_SAMPLED_ROWS]).any()):
            warnings.warn(
                f"{self.table.definition} has no initializer: its rows are zeros, and so are "
                "their gradients. A product of such rows never learns. Create the table with "
                "one, such as initializer=Normal(std=0.1)",
                RuntimeWarning,
                stacklevel=1,
            )


@lru_cache(4_096)
def _zeros(count: int, dim: int) -> Tensor:
    """A gradient must have its parameter's shape. This one takes no memory."""
    return torch.zeros((), dtype=torch.float32, device="cpu").expand(count, dim)
