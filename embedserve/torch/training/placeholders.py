"""Carries over to the tables what a script does to the gradients of `model.parameters()`.

A module has an empty parameter there, its placeholder. If that loses its gradient, the script has
called `model.zero_grad()`, unless an optimizer that holds it has just stepped and cleared its own.
If its gradient is changed in place and the table's is not, the script has clipped without the rows.
"""

import warnings
from collections.abc import Mapping

from torch import Tensor

from embedserve.torch.training.trained import TrainedTable, was_changed


class PlaceholderWatch:
    def __init__(self) -> None:
        self._seen: dict[TrainedTable, tuple[Tensor, int]] = {}  # with its gradient's version
        self._is_applied = self._other_has_stepped = self._has_warned = False
        self._left_out: TrainedTable | None = None

    def note_backward(self, placeholders: Mapping[TrainedTable, Tensor]) -> None:
        for trained, placeholder in placeholders.items():
            if (grad := placeholder.grad) is not None:
                self._seen[trained] = placeholder, grad._version
        self._is_applied = self._other_has_stepped = False

    def note_step(self) -> None:
        self._is_applied = True

    def note_other_step(self) -> None:
        """An optimizer of torch's is about to step. What happens from now on is its own affair."""
        self._look()
        self._other_has_stepped = True

    def forget(self) -> None:
        self._seen, self._left_out = {}, None

    def check(self, *, may_warn: bool = True) -> None:
        """Call it before the gradients are used or added to."""
        self._look()
        left_out, self._left_out = self._left_out, None
        if left_out and may_warn and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                "the gradients of model.parameters() were clipped, scaled or zeroed in place, but "
                f"those of {left_out.table.definition} were not: they are in job.parameters()",
                RuntimeWarning,
                stacklevel=1,
            )

    def _look(self) -> None:
        if self._other_has_stepped and not self._is_applied:
            return
        for trained, (placeholder, version) in list(self._seen.items()):
            grad = placeholder.grad
            if grad is not None and grad._version == version:
                continue
            if grad is None or self._is_applied:
                trained.clear()
                del self._seen[trained]
            elif not was_changed(trained.parameter.grad):
                self._left_out = trained
