"""Hears of each step of torch's own optimizers, which cannot step a table."""

import warnings
from functools import cache
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from embedserve import InvalidArgument
from embedserve.torch.training.backward import never_compiled
from embedserve.torch.training.optimizer import TablesOptimizer
from embedserve.torch.training.placeholders import PlaceholderWatch
from embedserve.torch.training.trained import TableParameter

_watches: WeakSet[PlaceholderWatch] = WeakSet()
_placeholders = WeakIdKeyDictionary()
_checked: WeakSet[torch.optim.Optimizer] = WeakSet()


def report_steps_to(watch: PlaceholderWatch) -> None:
    _install_hook()
    _watches.add(watch)


def mark_placeholder(placeholder: Tensor) -> None:
    """A subclass of `Parameter` would cost the script's optimizer its fast path."""
    _placeholders[placeholder] = True


@cache
def _install_hook() -> None:
    register_optimizer_step_pre_hook(_before_step)


@never_compiled
def _before_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """It must run in a compiled step too."""
    if isinstance(optimizer, TablesOptimizer):
        return
    if optimizer not in _checked:
        for group in optimizer.param_groups:
            _check_group(type(optimizer).__name__, group["params"])
        _checked.add(optimizer)
    for watch in _watches:
        watch.note_other_step(optimizer)


def _check_group(kind: str, parameters: list[Tensor]) -> None:
    if any(isinstance(each, TableParameter) for each in parameters):
        raise InvalidArgument(
            f"{kind} cannot step job.parameters(), which hold no rows; "
            "job.optimizer() steps them, by the rule that each table was created with"
        )
    learning = [each for each in parameters if each.requires_grad]
    if learning and all(each in _placeholders for each in learning):
        warnings.warn(
            f"{kind} has a group for embeddings alone, whose settings do not reach their tables: "
            "use job.optimizer() in its place",
            RuntimeWarning,
            stacklevel=1,
        )
