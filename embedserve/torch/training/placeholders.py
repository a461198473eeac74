"""A placeholder is a parameter of one zero, which stands for a table's rows in a model.

torch freezes a model, and clears its gradients, through `model.parameters()`. What a script does to
a placeholder there is carried over to the table, or else the script is warned.
"""

import traceback
import warnings
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from embedserve import FailedPrecondition
from embedserve.torch.training.trained import TrainedTable


def new_placeholder(requires_grad: bool, like: Tensor | None = None) -> torch.nn.Parameter:
    """Not empty, since a maximum norm and some optimizers fail on an empty parameter."""
    if like is None:
        return torch.nn.Parameter(torch.zeros(1, dtype=torch.float32, device="cpu"), requires_grad)
    device = "cpu" if like.is_meta else like.device
    return torch.nn.Parameter(like.new_zeros(1, device=device), requires_grad)


def gradients_for(placeholders: Sequence[Tensor]) -> Sequence[Tensor]:
    """Minus zero, which loses its sign if any other use of a placeholder adds its own zero."""
    with torch.no_grad():
        return torch._foreach_mul(list(placeholders), -0.0)


def is_inside(function: str) -> bool:
    """Whether a function of this qualified name is running, for what torch tells no hook of."""
    if torch.compiler.is_compiling():
        return False
    return any(frame.f_code.co_qualname == function for frame, _ in traceback.walk_stack(None))


class PlaceholderWatch:
    """Follows the gradients of a job's placeholders from one backward pass to the next.

    If a placeholder loses its gradient, the script has called `model.zero_grad()`, unless an
    optimizer that holds it has just stepped and cleared its own. If its gradient is changed in
    place and the table's is not, the script has clipped or unscaled without the rows.
    """

    def __init__(self) -> None:
        self._seen: dict[TrainedTable, tuple[Tensor, int]] = {}  # with its gradient's version
        self._inspected: set[TrainedTable] = set()
        self._is_applied = self._other_has_stepped = self._is_pushed = self._has_warned = False
        self._left_out: TrainedTable | None = None

    def note_backward(self, placeholders: Mapping[TrainedTable, Tensor], *, pushed: bool) -> None:
        """`pushed` says that the job has no optimizer, so that its gradients cannot be changed."""
        for trained, placeholder in placeholders.items():
            if (grad := placeholder.grad) is not None:
                self._seen[trained] = placeholder, grad._version
                if trained not in self._inspected:
                    self._inspected.add(trained)
                    _inspect(trained, placeholder, grad)
        self._is_applied, self._other_has_stepped, self._is_pushed = False, False, pushed

    def note_step(self) -> None:
        self._is_applied = True

    def note_other_step(self, optimizer: torch.optim.Optimizer) -> None:
        """An optimizer of torch's is about to step. What happens from now on is its own affair."""
        self._look()
        self._other_has_stepped = True
        if self._is_pushed and self._seen:
            self._warn_if_left_out("call job.optimizer(), so that backward does not push them")
            self.forget()
            if hasattr(optimizer, "found_inf") or is_inside("GradScaler._maybe_opt_step"):
                raise FailedPrecondition(
                    "backward has pushed gradients that a GradScaler had scaled: call "
                    "job.optimizer() before training, and give it to scaler.step() too"
                )

    def forget(self) -> None:
        self._seen, self._left_out = {}, None

    def check(self, *, may_warn: bool = True) -> None:
        """Call it before the gradients are used or added to."""
        self._look()
        if may_warn:
            self._warn_if_left_out("they are in job.parameters()")
        self._left_out = None

    def _look(self) -> None:
        if self._other_has_stepped and not self._is_applied:
            return
        for trained, (placeholder, version) in list(self._seen.items()):
            grad = placeholder.grad
            if grad is not None and grad._version == version:
                continue
            if grad is None or self._is_applied:
                if not self._is_pushed:
                    trained.clear()
                del self._seen[trained]
            elif not trained.was_changed:
                self._left_out = trained

    def _warn_if_left_out(self, advice: str) -> None:
        if self._left_out and not self._has_warned:
            self._has_warned = True
            _warn(
                "the gradients of model.parameters() were clipped, scaled or zeroed in place, but "
                f"those of {self._left_out.table.definition} were not: {advice}"
            )


def _inspect(trained: TrainedTable, placeholder: Tensor, grad: Tensor) -> None:
    """After the first pass only, since to read a value waits for its device."""
    table = trained.table.definition
    if placeholder.any():
        _warn(
            f"model.parameters() were written to, which does not reach the rows of {table}: "
            "initialize them before convert(), or write them with table.set(keys, rows)"
        )
    elif placeholder._backward_hooks:
        _warn(
            f"hooks on model.parameters() do not see the gradients of {table}: put the hook on "
            "the module's output, or change job.parameters() after backward"
        )
    elif not grad.signbit().all():
        _warn(
            f"the loss uses model.parameters(), which do not hold the rows of {table}: give the "
            "table's optimizer a weight_decay, or put the penalty on the module's output"
        )


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=1)
