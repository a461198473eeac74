"""`job.optimizer()`: the tables' optimizers, behind the interface that torch's tools expect."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch

from embedserve import InvalidArgument
from embedserve.client.steps import Step, require
from embedserve.core.definition import TableDefinition
from embedserve.core.gradients import as_rate
from embedserve.torch.training.placeholders import PlaceholderWatch
from embedserve.torch.training.pusher import Pusher
from embedserve.torch.training.trained import TrainedTable

_TABLES_SETTINGS = frozenset({"weight_decay", "momentum", "betas", "eps", "maximize"})


class TablesOptimizer(torch.optim.Optimizer):
    """It has a group for each table, with that table's `name` and the `lr` of its next step.

    `scale` gives the job's factor for the gradients.
    """

    # So a GradScaler calls `step` after an overflow too, and other ranks hear of the skipped step.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        tables: Mapping[str, TrainedTable],
        pusher: Pusher,
        watch: PlaceholderWatch,
        scale: Callable[[], float],
    ) -> None:
        self._tables, self._pusher, self._watch, self._scale = tables, pusher, watch, scale
        self._definitions: dict[str, TableDefinition] = {}  # as each was last seen
        self.awaits_step = False  # since the last backward pass
        super().__init__([self.group_for(*each) for each in tables.items()], {"lr": 0.0})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Push the gradients. It does not wait for the answer; the next forward does."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        found_inf, loss_scale = getattr(self, "found_inf", None), getattr(self, "grad_scale", None)
        rates = self._rates()
        self._watch.check()
        self._watch.note_step()
        self.awaits_step = False
        if found_inf:
            self._pusher.skip()
            return loss
        try:
            steps = self._steps(rates, self._scale() / float(loss_scale or 1))
        except InvalidArgument:
            self._pusher.skip()
            raise
        self._pusher.push(steps)
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Discard the gradients. If no step has taken them, the other ranks go on without them."""
        for trained in self._tables.values():
            trained.clear()
        self._watch.forget()
        if self.awaits_step:
            self.awaits_step = False
            self._pusher.skip()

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

    def group_for(self, name: str, trained: TrainedTable) -> dict[str, Any]:
        require(trained.table, "lr")
        table = self._definitions[name] = trained.table.definition
        return {"params": [trained.parameter], "name": name, "lr": table.check_has_optimizer().lr}

    def _rates(self) -> list[float]:
        rates = []
        for (name, trained), group in zip(self._tables.items(), self.param_groups, strict=True):
            if not _TABLES_SETTINGS.isdisjoint(group):
                raise InvalidArgument(
                    f"table {name!r}: of a group's settings only lr reaches the table; "
                    f"change {min(_TABLES_SETTINGS.intersection(group))} with table.alter()"
                )
            table = trained.table.definition
            rates.append(as_rate(table, float(group["lr"])))
            if table is not self._definitions[name]:
                _warn_if_overridden(self._definitions[name], table, rates[-1])
                self._definitions[name] = table
        return rates

    def _steps(self, rates: list[float], scale: float) -> dict[str, Step]:
        """All are checked before any is sent."""
        return {
            name: step
            for (name, trained), lr in zip(self._tables.items(), rates, strict=True)
            if (step := trained.step(scale, lr))
        }


def _warn_if_overridden(earlier: TableDefinition, table: TableDefinition, lr: float) -> None:
    """To follow the table would not do, since ranks learn of a change at different steps."""
    if table.check_has_optimizer().lr not in (earlier.check_has_optimizer().lr, lr):
        warnings.warn(
            f"{table} now has {table.optimizer}, but job.optimizer() goes on with lr {lr}: "
            "set the lr of the table's group too",
            RuntimeWarning,
            stacklevel=1,
        )
