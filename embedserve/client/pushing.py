"""The ways to change rows, which a table and its writers have in common."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Literal, TypeAlias

from embedserve.client.session import Session
from embedserve.core.definition import TableDefinition
from embedserve.core.errors import InvalidArgument
from embedserve.core.gradients import checked_gradients
from embedserve.core.updates import REDUCTIONS, Operation, Update, checked_update

Build: TypeAlias = Callable[[TableDefinition], Update]


class AsyncPushing(ABC):
    """Keys are integers in an array, tensor or list of any shape; values have a row for each key.

    A call is checked whole before any of it is sent. The arrays are the caller's again on return.
    """

    _session: Session

    async def add(
        self, keys: Any, values: Any, alpha: float = 1.0, *, timeout_s: float | None = None
    ) -> None:
        """`row += alpha * value`, for every key, however often it repeats."""
        await self._push(_builder(Operation.ADD, keys, values, alpha=alpha), timeout_s)

    async def set(self, keys: Any, values: Any, *, timeout_s: float | None = None) -> None:
        """Overwrite rows. Of equal keys, the last wins."""
        await self._push(_builder(Operation.SET, keys, values), timeout_s)

    async def delete(self, keys: Any, *, timeout_s: float | None = None) -> None:
        """Remove rows, which then read as their initial values again."""
        await self._push(_builder(Operation.DELETE, keys, None), timeout_s)

    async def reduce(
        self,
        keys: Any,
        values: Any,
        reduction: Literal["max", "min", "mul", "mean"],
        *,
        timeout_s: float | None = None,
    ) -> None:
        """Fold values into rows. An existing row is one operand; a new row is none."""
        operation = operation_named(reduction, REDUCTIONS, "reduction")
        await self._push(_builder(operation, keys, values), timeout_s)

    async def add_elements(
        self,
        keys: Any,
        columns: Any,
        values: Any,
        alpha: float = 1.0,
        *,
        timeout_s: float | None = None,
    ) -> None:
        """`row[column] += alpha * value`. Keys, columns and values have one shape."""
        build = _builder(Operation.ADD_ELEMENTS, keys, values, columns=columns, alpha=alpha)
        await self._push(build, timeout_s)

    async def set_elements(
        self, keys: Any, columns: Any, values: Any, *, timeout_s: float | None = None
    ) -> None:
        """`row[column] = value`. Of equal (key, column) pairs, the last wins."""
        await self._push(_builder(Operation.SET_ELEMENTS, keys, values, columns=columns), timeout_s)

    async def transform_in_place(
        self, keys: Any, matrix: Any, *, timeout_s: float | None = None
    ) -> None:
        """Replace each distinct key's row by its product with a (dim, dim) matrix."""
        await self._push(_builder(Operation.TRANSFORM, keys, matrix), timeout_s)

    async def apply_gradients(
        self,
        keys: Any,
        gradients: Any,
        offsets: Any = None,
        *,
        mode: Literal["sum", "mean"] | None = None,
        weights: Any = None,
        include_last_offset: bool = False,
        lr: float | None = None,
        timeout_s: float | None = None,
    ) -> None:
        """Sum each key's gradients, then take one step of the table's optimizer for it.

        With `offsets` or a `mode` it is the backward of `pool`, and takes one gradient a bag.
        `lr` is the rate of this step alone, in place of the table's.
        """
        if lr is not None:
            await self._session.require("lr", self._session.deadline(timeout_s))
        build = partial(
            checked_gradients,
            keys=keys,
            gradients=gradients,
            offsets=offsets,
            weights=weights,
            mode=mode,
            include_last_offset=include_last_offset,
            lr=lr,
        )
        await self._push(build, timeout_s)

    async def set_state(self, keys: Any, state: Any, *, timeout_s: float | None = None) -> None:
        """Overwrite the optimizer's state, laid out as `scan(state=True)` gives it."""
        await self._push(_builder(Operation.SET_STATE, keys, state), timeout_s)

    @abstractmethod
    def _push(self, build: Build, timeout_s: float | None) -> Awaitable[None]: ...


def operation_named(name: str, choices: tuple[Operation, ...], what: str) -> Operation:
    if not isinstance(name, str) or name not in choices:
        raise InvalidArgument(f"{what} must be one of {', '.join(choices)}; got {name!r}")
    return Operation(name)


def _builder(
    operation: Operation, keys: Any, values: Any, columns: Any = None, alpha: Any = 1
) -> Build:
    return lambda table: checked_update(
        table, operation, keys, values, columns=columns, alpha=alpha
    )
