"""What each operation does to the rows, in kernels. Each returns whether it may have overflowed."""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numpy as np
from torch import Tensor

from embedserve.core.definition import TableDefinition
from embedserve.core.dtypes import Array
from embedserve.core.updates import REDUCTIONS, Operation, Update
from embedserve.engine.device.interface import Device, as_operand
from embedserve.engine.index.key_index import Placement
from embedserve_kernels.backend import Reduction, Rule


class Plan(NamedTuple):
    """`launch` takes the rows, then `arrays` on the device. A batch's arrays get there together."""

    operator: str
    arrays: tuple[Array, ...]
    launch: Callable[..., bool | None]


def plan(
    device: Device,
    table: TableDefinition,
    update: Update,
    placement: Placement,
    state: Tensor | None,
) -> Plan:
    """`table` is the definition now, which may be later than that of an update that has waited."""
    return _PLANNERS[update.operation](_Batch(device, table, update, placement, state))


class _Batch(NamedTuple):
    device: Device
    table: TableDefinition
    update: Update
    placement: Placement
    state: Tensor | None

    @property
    def unique(self) -> bool:
        return len(self.placement.distinct) == len(self.placement.slots)

    @property
    def values(self) -> Array:
        return cast(Array, self.update.values)

    @property
    def element_offsets(self) -> Array:
        return self.placement.slots * self.table.dim + cast(Array, self.update.columns)


def _add(batch: _Batch) -> Plan:
    def launch(rows: Tensor, slots: Tensor, values: Tensor) -> bool:
        return batch.device.kernels.index_add_(
            rows,
            slots,
            as_operand(values, rows),
            alpha=batch.update.alpha,
            deterministic=batch.table.deterministic,
            unique=batch.unique,
        )

    return Plan("index_add", (batch.placement.slots, batch.values), launch)


def _set(batch: _Batch) -> Plan:
    def launch(rows: Tensor, slots: Tensor, values: Tensor) -> None:
        batch.device.kernels.scatter_rows_(rows, slots, values.to(rows.dtype), unique=batch.unique)

    return Plan("scatter_rows", (batch.placement.slots, batch.values), launch)


def _reduce(batch: _Batch) -> Plan:
    # An existing row is an operand and a new one is not, so the two kinds go one after the other.
    slots, values, created = batch.placement.slots, batch.values, batch.placement.created
    existing = len(slots)
    if len(created):
        is_new = np.isin(slots, slots[created])
        order = is_new.argsort(kind="stable")
        slots, values, existing = slots[order], values[order], len(slots) - int(is_new.sum())

    def launch(rows: Tensor, slots: Tensor, values: Tensor) -> bool:
        overflows = [
            batch.device.kernels.index_reduce_(
                rows,
                slots[part],
                as_operand(values[part], rows),
                cast(Reduction, batch.update.operation.value),
                include_self=include_self,
                deterministic=batch.table.deterministic,
                unique=batch.unique,
            )
            for part, include_self in ((slice(existing), True), (slice(existing, None), False))
        ]
        return any(overflows)

    return Plan("index_reduce", (slots, values), launch)


def _add_elements(batch: _Batch) -> Plan:
    def launch(rows: Tensor, offsets: Tensor, values: Tensor) -> bool:
        return batch.device.kernels.add_elements_(
            rows.view(-1),
            offsets,
            as_operand(values, rows),
            alpha=batch.update.alpha,
            deterministic=batch.table.deterministic,
        )

    return Plan("add_elements", (batch.element_offsets, batch.values), launch)


def _set_elements(batch: _Batch) -> Plan:
    def launch(rows: Tensor, offsets: Tensor, values: Tensor) -> None:
        batch.device.kernels.scatter_elements_(rows.view(-1), offsets, values.to(rows.dtype))

    return Plan("scatter_elements", (batch.element_offsets, batch.values), launch)


def _transform(batch: _Batch) -> Plan:
    arrays = (batch.placement.distinct, cast(Array, batch.update.matrix))

    def launch(rows: Tensor, slots: Tensor, matrix: Tensor) -> bool:
        batch.device.kernels.transform_rows_(rows, slots, matrix)
        return True

    return Plan("transform", arrays, launch)


def _gradients(batch: _Batch) -> Plan:
    update, bags = batch.update, batch.update.bags
    extras: dict[str, Array] = {}
    if bags is not None:
        extras["sources"] = bags.of_keys()
        if bags.weights is not None:
            extras["scales"] = bags.weights
    if batch.table.is_stochastic:  # its draws go by key, since slots differ with the shard count
        extras["keys"] = update.keys

    def launch(rows: Tensor, slots: Tensor, gradients: Tensor, *staged: Tensor) -> bool:
        return batch.device.kernels.apply_gradients_(
            rows,
            batch.state,
            slots,
            as_operand(gradients, rows),
            rule_for(batch.table, update.lr),
            **dict(zip(extras, staged, strict=True)),
            unique=batch.unique,
            deterministic=batch.table.deterministic,
        )

    return Plan("apply_gradients", (batch.placement.slots, batch.values, *extras.values()), launch)


def _set_state(batch: _Batch) -> Plan:
    def launch(_rows: Tensor, slots: Tensor, values: Tensor) -> None:
        state = cast(Tensor, batch.state)
        batch.device.kernels.scatter_rows_(state, slots, values, unique=batch.unique)

    return Plan("scatter_rows", (batch.placement.slots, batch.values), launch)


def rule_for(table: TableDefinition, lr: float | None) -> Rule:
    optimizer = table.check_has_optimizer()
    settings = dict(vars(optimizer))
    if table.is_stochastic:
        seed = table.initializer.seed if table.initializer else 0
        settings |= {"rounding": "stochastic", "seed": seed}
    if lr is not None:
        settings["lr"] = lr
    if "betas" in settings:
        settings["beta1"], settings["beta2"] = settings.pop("betas")
    return Rule(cast(Any, optimizer.kind), **settings)


_PLANNERS: dict[Operation, Callable[[_Batch], Plan]] = {
    Operation.ADD: _add,
    Operation.SET: _set,
    Operation.ADD_ELEMENTS: _add_elements,
    Operation.SET_ELEMENTS: _set_elements,
    Operation.TRANSFORM: _transform,
    Operation.GRADIENTS: _gradients,
    Operation.SET_STATE: _set_state,
    **dict.fromkeys(REDUCTIONS, _reduce),
}
