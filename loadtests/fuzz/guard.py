"""Kernels work on raw addresses, where no bounds check can see. So their arguments are checked."""

from collections.abc import Callable
from typing import Any, cast

from torch import Tensor

from embedserve.core.dtypes import DType
from embedserve.engine.device.cpu import CpuColumn, CpuDevice
from embedserve.engine.device.interface import Column, Device, RowType
from embedserve_kernels.backend import ExtendedBackend


class OutOfBounds(BaseException):
    """Not an `Exception`, so that nothing on the way turns it into a polite error."""


class _Guarded:
    def __init__(self, kernels: ExtendedBackend) -> None:
        self._kernels, self.name = kernels, kernels.name

    def __getattr__(self, operator: str) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> Any:
            tensors = [each for each in (*arguments, *options.values()) if isinstance(each, Tensor)]
            if not all(t.is_contiguous() for t in tensors) or not _fits(
                operator, arguments, options
            ):
                raise OutOfBounds(operator, arguments, options)
            return getattr(self._kernels, operator)(*arguments, **options)

        return call


class _ColumnOfTensors(CpuColumn):
    """Takes no short cut past the device's kernels, where the checks are."""

    lookup, pool, add = Column.lookup, Column.pool, Column.add
    gather = Column.gather  # type: ignore[assignment]


class _GuardedDevice(CpuDevice):
    def column(self, width: int, dtype: DType) -> Column:
        return _ColumnOfTensors(self, RowType(width, dtype))


def guarded_device() -> Device:
    device = _GuardedDevice()
    device.kernels = cast(ExtendedBackend, _Guarded(device.kernels))
    return device


def _fits(operator: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> bool:
    if operator == "gather_matmul_scatter":
        a, b, indices, out = arguments
        shapes = b.shape == (a.shape[1], out.shape[1]) and a.dtype == b.dtype == out.dtype
        return bool(shapes and _within(indices, min(len(a), len(out))))
    if operator == "pool_rows":
        source, indices, offsets, out = arguments
        bags = len(offsets) == len(out) + 1 and _within(offsets, len(indices) + 1)
        width = out.shape[1] == source.shape[1]
        return bags and width and _within(indices, len(source)) and _one_each(options, indices)
    if operator == "apply_gradients_":
        target, state, indices, gradients, _ = arguments
        sources = options["sources"]
        found = (
            len(gradients) == len(indices) if sources is None else _within(sources, len(gradients))
        )
        rows = len(target) if state is None else min(len(target), len(state))
        width = gradients.shape[1] == target.shape[1]
        return found and width and _within(indices, rows) and _one_each(options, indices)
    table, indices, *rest = arguments
    if operator == "transform_rows_":
        return rest[0].shape == (table.shape[1],) * 2 and _within(indices, len(table))
    shapes = not rest or rest[0].shape == (len(indices), *table.shape[1:])
    copies = operator.startswith(("scatter", "gather"))
    return shapes and _within(indices, len(table)) and (not copies or rest[0].dtype == table.dtype)


def _within(indices: Tensor, count: int) -> bool:
    return bool(((indices >= 0) & (indices < count)).all())


def _one_each(options: dict[str, Any], indices: Tensor) -> bool:
    return all(len(each) == len(indices) for each in options.values() if isinstance(each, Tensor))
