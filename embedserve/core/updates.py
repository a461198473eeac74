"""A checked batch of changes to one table."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from embedserve.core.bags import Bags
from embedserve.core.definition import TableDefinition
from embedserve.core.dtypes import FLOAT32, Array, Keys, Positions
from embedserve.core.errors import InvalidArgument
from embedserve.core.inputs import as_columns, as_keys, as_values
from embedserve.core.limits import MAX_DIM, MAX_MATRIX_BYTES
from embedserve.core.optimizers import Adam
from embedserve.core.scalars import as_integer, as_number


class Operation(StrEnum):
    ADD = "add"
    SET = "set"
    DELETE = "delete"
    MUL = "mul"
    MIN = "min"
    MAX = "max"
    MEAN = "mean"
    ADD_ELEMENTS = "add_elements"
    SET_ELEMENTS = "set_elements"
    TRANSFORM = "transform"
    GRADIENTS = "gradients"
    SET_STATE = "set_state"
    EVICT = "evict"  # a shard's own delete


REDUCTIONS = (Operation.MUL, Operation.MIN, Operation.MAX, Operation.MEAN)
ON_ELEMENTS = (Operation.ADD_ELEMENTS, Operation.SET_ELEMENTS)
REMOVALS = (Operation.DELETE, Operation.EVICT)
BY_ROW = (Operation.ADD, Operation.SET, Operation.GRADIENTS)
_GRADIENTS = Operation.GRADIENTS  # an enum's members are slow to look up
_NUMBERS = (int, float)
_SCALED = (Operation.ADD, Operation.ADD_ELEMENTS)
_OVERWRITING = (Operation.SET, Operation.SET_ELEMENTS)


@dataclass(slots=True)
class Update:
    """`keys` is (n,). `values` is (n, dim), or (n,) beside `columns`, or a row for each of `bags`.

    A transform has `matrix` instead. Gradients with an `lr` take that rate, and not the table's.
    """

    table: TableDefinition
    operation: Operation
    keys: Keys
    values: Array | None = None
    columns: Array | None = None
    matrix: Array | None = None
    alpha: float = 1
    bags: Bags | None = None
    lr: float | None = None

    @property
    def size_bytes(self) -> int:
        size_bytes = (
            self.keys.nbytes if self.values is None else self.keys.nbytes + self.values.nbytes
        )
        if self.columns is None and self.matrix is None and self.bags is None:
            return size_bytes
        rest = (self.columns, self.matrix, self.bags)
        return size_bytes + sum(array.nbytes for array in rest if array is not None)

    def copy(self) -> "Update":
        """The same update, in arrays of its own."""
        values, columns, matrix, bags = self.values, self.columns, self.matrix, self.bags
        return Update(
            self.table,
            self.operation,
            self.keys.copy(),
            None if values is None else values.copy(),
            None if columns is None else columns.copy(),
            None if matrix is None else matrix.copy(),
            self.alpha,
            None if bags is None else bags.copy(),
            self.lr,
        )

    def take(self, positions: Positions) -> "Update":
        """The update of the keys at ascending `positions` alone."""
        bags, rows = (None, positions) if self.bags is None else self.bags.take(positions)
        return Update(
            self.table,
            self.operation,
            self.keys.take(positions),
            None if self.values is None else self.values.take(rows, axis=0),
            None if self.columns is None else self.columns.take(positions),
            self.matrix,
            self.alpha,
            bags,
            self.lr,
        )

    def without_padding(self) -> "Update":
        """The update without its table's padding key, which is never written."""
        key = self.table.padding_key
        if key is None or (kept := self.keys != key).all():
            return self
        return self.take(kept.nonzero()[0])


def checked_update(
    table: TableDefinition,
    operation: Operation,
    keys: Any,
    values: Any = None,
    *,
    columns: Any = None,
    alpha: Any = 1,
) -> Update:
    """Build an update from users' input, or say what is wrong with it. Arrays may be shared."""
    keys = as_keys(table, keys)
    alpha = 1 if type(alpha) in _NUMBERS and alpha == 1 else _as_alpha(table, operation, alpha)
    if operation is _GRADIENTS:
        table.check_has_optimizer()
    if operation in BY_ROW and keys.ndim == 1 and columns is None:  # most calls
        rows = as_values(table, values, (len(keys), table.dim), stored=operation in _OVERWRITING)
        return Update(table, operation, keys, rows, None, None, alpha)
    update = Update(table, operation, keys.reshape(-1), alpha=alpha)
    if operation is Operation.MEAN and table.dtype == "int32":
        raise InvalidArgument(f"{table}: an int32 table has no mean")
    if columns is not None and operation not in ON_ELEMENTS:
        raise InvalidArgument(f"{table}: {operation} takes no columns")
    stored = operation in _OVERWRITING
    if operation is Operation.DELETE:
        if values is not None:
            raise InvalidArgument(f"{table}: delete takes no values")
    elif operation is Operation.TRANSFORM:
        update.matrix = as_matrix(table, values, square=True)
    elif operation is Operation.SET_STATE:
        update.values = _as_state(table, values, keys.shape)
    elif operation in ON_ELEMENTS:
        update.columns = as_columns(table, columns, keys.shape).reshape(-1)
        update.values = as_values(table, values, keys.shape, stored=stored).reshape(-1)
    else:
        rows = as_values(table, values, (*keys.shape, table.dim), stored=stored)
        update.values = rows.reshape(-1, table.dim)
    return update


def as_matrix(table: TableDefinition, given: Any, *, square: bool = False) -> Array:
    """A (dim, n) matrix, rounded to the table's type."""
    if table.dtype == "int32":
        raise InvalidArgument(f"{table}: an int32 table cannot be multiplied by a matrix")
    matrix = as_values(table, given, None, stored=True, what="matrix")
    widths = range(table.dim, table.dim + 1) if square else range(1, MAX_DIM + 1)
    if matrix.ndim != 2 or matrix.shape[0] != table.dim or matrix.shape[1] not in widths:
        width = table.dim if square else f"1 to {MAX_DIM}"
        raise InvalidArgument(
            f"{table}: the matrix has shape {matrix.shape}; expected ({table.dim}, {width})"
        )
    if matrix.size * table.numpy_dtype.itemsize > MAX_MATRIX_BYTES:
        raise InvalidArgument(f"{table}: the matrix is over the limit of {MAX_MATRIX_BYTES} bytes")
    return matrix.astype(table.numpy_dtype, copy=False)


def _as_state(table: TableDefinition, given: Any, key_shape: tuple[int, ...]) -> Array:
    if not table.state_dim:
        raise InvalidArgument(f"{table} has no optimizer with state")
    state = as_values(
        table, given, (*key_shape, table.state_dim), stored=False, what="state values"
    )
    state = state.astype(FLOAT32, copy=False).reshape(-1, table.state_dim)
    first_moments = table.dim if isinstance(table.optimizer, Adam) else 0
    if (state[:, first_moments:] < 0).any():
        raise InvalidArgument(f"{table}: the state has a negative sum of squares or step count")
    return state


def _as_alpha(table: TableDefinition, operation: Operation, given: Any) -> float:
    alpha = as_number(given, f"{table}: alpha")
    if alpha != 1 and operation not in _SCALED:
        raise InvalidArgument(f"{table}: {operation} takes no alpha")
    if table.dtype == "int32":
        whole = int(alpha) if alpha.is_integer() else alpha
        return as_integer(whole, f"{table}: alpha", -(2**31), 2**31 - 1)
    return alpha
