"""An optimizer step on arrays, for a trainer's small batches, whose time goes to making tensors.

It runs the kernel that the operator runs, and so gives the same bytes.
"""

from functools import lru_cache

import numpy as np

from embedserve.core.definition import TableDefinition
from embedserve.core.dtypes import FLOAT32, Array, Keys, Positions
from embedserve.core.limits import KIB
from embedserve.core.optimizers import Optimizer
from embedserve.core.updates import Update
from embedserve.engine.index import probing
from embedserve.engine.table.operations import rule_for
from embedserve_kernels.cpu import formats
from embedserve_kernels.cpu.jit import inline, kernel
from embedserve_kernels.cpu.optimizers import Settings, settings_of, step_rows
from embedserve_kernels.cpu.pool_rows import ABSENT

_NO_STATE = np.empty((0, 0), np.uint8)
_MOST_BYTES = 256 * KIB


def is_small_step(table: TableDefinition, update: Update, distinct_count: int) -> bool:
    """Whether these gradients are few, one for each key, and float32 as the rows are."""
    values = update.values
    return (
        values is not None
        and values.dtype == FLOAT32 == table.numpy_dtype
        and values.nbytes <= _MOST_BYTES
        and update.bags is None
        and distinct_count == len(values)
    )


def take_small_step(
    table: TableDefinition, update: Update, slots: Positions, rows: Array, state: Array | None
) -> bool:
    """Changes `rows` and `state`, which are uint8, (slots, bytes). True if a result overflowed."""
    assert update.values is not None
    state = _NO_STATE if state is None else state
    return _step(rows, state, slots, update.values, _settings(table, update.lr))


def find_and_step(
    table: TableDefinition,
    update: Update,
    index: tuple[Array, int, int],
    rows: Array,
    state: Array | None,
) -> bool | None:
    """The same, with the key `index`. None, and no step, unless the keys ascend and have rows."""
    assert update.values is not None
    settings, state = _settings(table, update.lr), _NO_STATE if state is None else state
    outcome = _find_and_step(*index, update.keys, rows, state, update.values, settings)
    return None if outcome < 0 else bool(outcome)


@kernel
def _find_and_step(
    entries: Array,
    shift: int,
    salt: int,
    keys: Keys,
    rows: Array,
    state: Array,
    values: Array,
    settings: Settings,
) -> int:
    for i in range(1, len(keys)):
        if keys[i - 1] >= keys[i]:  # keys that ascend are distinct
            return -1
    slots = np.empty(len(keys), np.int64)
    if probing.find(entries, shift, 0, probing.LAST_HASH, keys, salt, slots):
        return -1
    return int(_step(rows, state, slots, values, settings))


def _settings(table: TableDefinition, lr: float | None) -> Settings:
    own = _own_settings(table.check_has_optimizer())
    return own if lr is None else (own[0], float(lr), *own[2:])


@lru_cache
def _own_settings(optimizer: Optimizer) -> Settings:
    return settings_of(rule_for(TableDefinition("", 1, optimizer=optimizer), None))


@kernel
def _step(rows: Array, state: Array, slots: Positions, values: Array, settings: Settings) -> bool:
    tables = (_address(rows), _address(state), values.shape[1], state.shape[1])
    indices, whole = (_address(slots), slots.itemsize, len(slots)), (0, 1, False)
    gradients, nearest = (_address(values), values.itemsize, ABSENT, ABSENT), (False, ABSENT, 0)
    return step_rows(formats.FLOAT32, tables, indices, whole, gradients, settings, nearest)


@inline
def _address(array: Array) -> int:
    return int(np.int64(array.ctypes.data))
