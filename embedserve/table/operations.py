"""What each operation does to the rows, in kernels. Each returns whether it may have overflowed."""

from collections.abc import Callable
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from embedserve.core.dtypes import Array
from embedserve.core.updates import REDUCTIONS, Operation, Update
from embedserve.table.device import Device
from embedserve.table.key_index import Placement
from embedserve.table.projection import multiplied
from embedserve_kernels.backend import Reduction


class Plan(NamedTuple):
    """`launch` takes the rows, then `arrays` on the device. A batch's arrays get there together."""

    operator: str
    arrays: tuple[Array, ...]
    launch: Callable[..., bool | None]


def plan(device: Device, update: Update, placement: Placement, deterministic: bool) -> Plan:
    return _PLANNERS[update.operation](_Batch(device, update, placement, deterministic))


class _Batch(NamedTuple):
    device: Device
    update: Update
    placement: Placement
    deterministic: bool

    @property
    def unique(self) -> bool:
        return len(self.placement.distinct) == len(self.placement.slots)

    @property
    def values(self) -> Array:
        return cast(Array, self.update.values)

    @property
    def element_offsets(self) -> Array:
        return self.placement.slots * self.update.table.dim + cast(Array, self.update.columns)


def _add(batch: _Batch) -> Plan:
    def launch(rows: Tensor, slots: Tensor, values: Tensor) -> bool:
        return batch.device.kernels.index_add_(
            rows,
            slots,
            _operand(values, rows),
            alpha=batch.update.alpha,
            deterministic=batch.deterministic,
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
                _operand(values[part], rows),
                cast(Reduction, batch.update.operation.value),
                include_self=include_self,
                deterministic=batch.deterministic,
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
            _operand(values, rows),
            alpha=batch.update.alpha,
            deterministic=batch.deterministic,
        )

    return Plan("add_elements", (batch.element_offsets, batch.values), launch)


def _set_elements(batch: _Batch) -> Plan:
    def launch(rows: Tensor, offsets: Tensor, values: Tensor) -> None:
        batch.device.kernels.scatter_elements_(rows.view(-1), offsets, values.to(rows.dtype))

    return Plan("scatter_elements", (batch.element_offsets, batch.values), launch)


def _transform(batch: _Batch) -> Plan:
    # The fused kernel may not write over its input, so the old rows are set aside first.
    def launch(rows: Tensor, slots: Tensor, positions: Tensor, matrix: Tensor) -> bool:
        old = rows.new_empty((len(slots), rows.shape[1]))
        batch.device.kernels.gather_rows(rows, slots, old)
        new = multiplied(batch.device, old, matrix, positions)
        batch.device.kernels.scatter_rows_(rows, slots, new, unique=True)
        return True

    distinct, matrix = batch.placement.distinct, cast(Array, batch.update.matrix)
    return Plan("transform", (distinct, np.arange(len(distinct)), matrix), launch)


def _operand(values: Tensor, rows: Tensor) -> Tensor:
    """Kernels take values in the rows' type or in float32, which holds either half type exactly."""
    return values if values.dtype == rows.dtype else values.to(torch.float32)


_PLANNERS: dict[Operation, Callable[[_Batch], Plan]] = {
    Operation.ADD: _add,
    Operation.SET: _set,
    Operation.ADD_ELEMENTS: _add_elements,
    Operation.SET_ELEMENTS: _set_elements,
    Operation.TRANSFORM: _transform,
    **dict.fromkeys(REDUCTIONS, _reduce),
}
