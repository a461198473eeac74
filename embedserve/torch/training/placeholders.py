"""A placeholder is a parameter of one zero, which stands for a table's rows in a model.

torch freezes a model, and clears its gradients, through `model.parameters()`. What a script does to
a placeholder there is carried over to the table, or else the script is warned.
"""

import traceback
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from embedserve import FailedPrecondition
from embedserve.torch.training.trained import TrainedTable

_MOST_STEPS_WITHOUT_TABLES = 32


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


class _Seen(NamedTuple):
    """A placeholder's gradient as backward left it."""

    placeholder: Tensor
    grad: Tensor
    version: int

    @property
    def is_unchanged(self) -> bool:
        return self.placeholder.grad is self.grad and self.grad._version == self.version


class PlaceholderWatch:
    """Follows the gradients of a job's placeholders from one backward pass to the next.

    If a placeholder loses its gradient, the script has called `model.zero_grad()`, unless an
    optimizer that holds it has just stepped and cleared its own. If its gradient is changed and
    the table's is not, the script has clipped or unscaled without the rows.
    """

    def __init__(self) -> None:
        self._seen: dict[TrainedTable, _Seen] = {}
        self._changed: list[TrainedTable] = []  # whose placeholders' gradients were changed
        self._stepped: set[TrainedTable] = set()  # whose placeholders another optimizer has stepped
        self._inspectors: defaultdict[TrainedTable, _Inspector] = defaultdict(_Inspector)
        self._is_applied = self._is_pushed = self._has_warned = False
        self._steps_without_tables, self._has_ever_stepped = 0, False

    def note_backward_begins(self) -> None:
        for inspector in self._inspectors.values():
            inspector.prepare()

    def note_backward(self, placeholders: Mapping[TrainedTable, Tensor], *, pushed: bool) -> None:
        """`pushed` says that the job has no optimizer, so that its gradients cannot be changed."""
        for trained, placeholder in placeholders.items():
            if (grad := placeholder.grad) is not None:
                self._seen[trained] = _Seen(placeholder, grad, grad._version)
                self._inspectors[trained].note(trained, placeholder, grad)
        # A table that this pass left out keeps its gradients if another optimizer has cleared its
        # placeholder's. If not, a later clearing is the script's.
        left_out = () if self._is_applied else self._stepped - placeholders.keys()
        self._stepped = {each for each in left_out if not self._seen[each].is_unchanged}
        self._is_applied, self._is_pushed = False, pushed

    def note_step(self) -> None:
        self._is_applied = self._has_ever_stepped = True

    def note_other_step(self, optimizer: torch.optim.Optimizer) -> None:
        """An optimizer of torch's is about to step, and may then clear its own gradients."""
        self._look()
        if self._is_pushed and self._seen:
            self._warn_if_left_out("call job.optimizer(), so that backward does not push them")
            self.forget()
            if hasattr(optimizer, "found_inf") or is_inside("GradScaler._maybe_opt_step"):
                raise FailedPrecondition(
                    "backward has pushed gradients that a GradScaler had scaled: call "
                    "job.optimizer() before training, and give it to scaler.step() too"
                )
        elif self._seen and not self._is_applied:
            held = {id(each) for group in optimizer.param_groups for each in group["params"]}
            stepped = {each for each, seen in self._seen.items() if id(seen.placeholder) in held}
            self._stepped |= stepped
            if stepped and not self._has_ever_stepped:
                self._count_step_without_tables()

    def forget(self) -> None:
        self._seen, self._changed, self._stepped, self._steps_without_tables = {}, [], set(), 0

    def check(self) -> None:
        """Call it before the gradients are used or added to."""
        self._look()
        for trained, seen in self._seen.items() if self._is_applied else ():
            if not seen.grad.signbit():  # `grad.data.zero_()` leaves no other trace
                trained.clear()
        self._warn_if_left_out("they are in job.parameters()")
        self._changed = []

    def _look(self) -> None:
        for trained, seen in list(self._seen.items()):
            if seen.is_unchanged or (trained in self._stepped and not self._is_applied):
                continue
            if seen.placeholder.grad is None or self._is_applied:
                if not self._is_pushed:
                    trained.clear()
                del self._seen[trained]
            else:
                self._changed.append(trained)

    def _count_step_without_tables(self) -> None:
        self._steps_without_tables += 1
        if self._steps_without_tables == _MOST_STEPS_WITHOUT_TABLES:
            _warn(
                f"the model has taken {_MOST_STEPS_WITHOUT_TABLES} steps, and its tables none: "
                "call step() on job.optimizer() too"
            )

    def _warn_if_left_out(self, advice: str) -> None:
        for trained in self._changed:
            if not (trained.was_changed or self._has_warned) and (
                self._is_pushed or trained.gradients
            ):
                self._has_warned = True
                _warn(
                    "the gradients of model.parameters() were clipped, scaled or zeroed, but "
                    f"those of {trained.table.definition} were not: {advice}"
                )


class _Inspector:
    """Looks at one placeholder after passes 1, 2, 4, 8 and so on, until it has warned.

    Not after every pass, since to read a value waits for its device.
    """

    def __init__(self) -> None:
        self._passes, self._next_look = 0, 1
        self._placeholder: Tensor | None = None
        self._had_grad = False

    def prepare(self) -> None:
        """Call it before a pass adds to the gradient."""
        self._had_grad = self._placeholder is not None and self._placeholder.grad is not None

    def note(self, trained: TrainedTable, placeholder: Tensor, grad: Tensor) -> None:
        self._passes, self._placeholder = self._passes + 1, placeholder
        if self._passes != self._next_look:
            return
        table = trained.table.definition
        if placeholder.nan_to_num(0).any():  # an optimizer may have divided its zero by zero
            _warn(
                f"model.parameters() were written to, which does not reach the rows of {table}: "
                "initialize them before convert(), or write them with table.set(keys, rows)"
            )
        elif placeholder._backward_hooks:
            _warn(
                f"hooks on model.parameters() do not see the gradients of {table}: put the hook on "
                "the module's output, or change job.parameters() after backward"
            )
        elif not (self._had_grad or grad.signbit() | grad.isnan()):  # a zeroed one has no sign
            _warn(
                f"the loss uses model.parameters(), which do not hold the rows of {table}: give "
                "the table's optimizer a weight_decay, or put the penalty on the module's output"
            )
        else:
            self._next_look *= 2


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=1)
