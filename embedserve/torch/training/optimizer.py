"""`job.optimizer()`: the tables' optimizers, behind the interface that torch's tools expect."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any
from weakref import WeakSet

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from embedserve import InvalidArgument
from embedserve.client.steps import require
from embedserve.core.gradients import as_rate
from embedserve.torch.training.placeholders import PlaceholderWatch
from embedserve.torch.training.trained import TableParameter, TrainedTable

_TABLES_SETTINGS = frozenset({"weight_decay", "momentum", "betas", "eps", "maximize"})


class TablesOptimizer(torch.optim.Optimizer):
    """It has a group for each table, with that table's `name` and the `lr` of its next step.

    `push` takes a step with rates by table name and a factor for the gradients, and `skip` stands
    for a step that this rank does not take.
    """

    # So a GradScaler calls `step` after an overflow too, and other ranks hear of the skipped step.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        tables: Mapping[str, TrainedTable],
        push: Callable[[Mapping[str, float], float], None],
        skip: Callable[[], None],
    ) -> None:
        self._tables, self._push, self._skip = tables, push, skip
        self.watch = PlaceholderWatch()
        self.awaits_step = False  # since the last backward pass
        super().__init__([group_for(*each) for each in tables.items()], {"lr": 0.0})
        _watch_other_optimizers()
        _live.add(self)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Push the gradients. It does not wait for the answer; the next forward does."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        found_inf, loss_scale = getattr(self, "found_inf", None), getattr(self, "grad_scale", None)
        rates = self._rates()
        self.watch.check(may_warn=found_inf is None)
        self.watch.note_step()
        self.awaits_step = False
        if found_inf:
            self._skip()
        else:
            self._push(rates, 1 if loss_scale is None else 1 / float(loss_scale))
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Discard the gradients. If no step has taken them, the other ranks go on without them."""
        for trained in self._tables.values():
            trained.clear()
        self.watch.forget()
        if self.awaits_step:
            self.awaits_step = False
            self._skip()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if param_group.get("name") not in self._tables:
            raise InvalidArgument(
                "job.optimizer() steps tables only; give other parameters to another optimizer"
            )
        super().add_param_group(param_group)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        saved = [group.get("name") for group in state_dict["param_groups"]]
        if saved != list(self._tables):
            raise InvalidArgument(f"this state is of the tables {saved}, not {list(self._tables)}")
        super().load_state_dict(state_dict)

    def _rates(self) -> dict[str, float]:
        rates = {}
        for (name, trained), group in zip(self._tables.items(), self.param_groups, strict=True):
            if not _TABLES_SETTINGS.isdisjoint(group):
                raise InvalidArgument(
                    f"table {name!r}: of a group's settings only lr reaches the table; "
                    f"change {min(_TABLES_SETTINGS.intersection(group))} with table.alter()"
                )
            rates[name] = as_rate(trained.table.definition, float(group["lr"]))
        return rates


def group_for(name: str, trained: TrainedTable) -> dict[str, Any]:
    require(trained.table, "lr")
    lr = trained.table.definition.check_has_optimizer().lr
    return {"params": [trained.parameter], "name": name, "lr": lr}


_live: WeakSet[TablesOptimizer] = WeakSet()
_checked: WeakSet[torch.optim.Optimizer] = WeakSet()


@cache
def _watch_other_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if isinstance(optimizer, TablesOptimizer):
        return
    if optimizer not in _checked:
        groups = optimizer.param_groups
        if any(isinstance(each, TableParameter) for group in groups for each in group["params"]):
            raise InvalidArgument(
                f"{type(optimizer).__name__} cannot step job.parameters(), which hold no rows; "
                "job.optimizer() steps them, by the rule that each table was created with"
            )
        _checked.add(optimizer)
    for each in _live:
        each.watch.note_other_step()
