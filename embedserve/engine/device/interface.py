"""What a table needs of the place where its rows live. Each device implements these two."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from embedserve.core.bags import Bags
from embedserve.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT32, Array, DType, Positions
from embedserve.core.histogram import Histogram
from embedserve_kernels.backend import ExtendedBackend

TORCH_DTYPES = {
    FLOAT32: torch.float32,
    FLOAT16: torch.float16,
    BFLOAT16: torch.bfloat16,
    INT32: torch.int32,
}


class RowType(NamedTuple):
    width: int
    dtype: DType


class Step(NamedTuple):
    """`launch` takes `arrays` once they are on the device. Its time goes into `seconds`."""

    arrays: tuple[Array, ...]
    launch: Callable[..., bool | None]
    seconds: Histogram | None = None


class DeviceMemory(NamedTuple):
    used_bytes: int
    total_bytes: int
    table_limit_bytes: int


class Device(Protocol):
    """A call has finished when it returns, except inside `batch`.

    `is_remote` says that each copy and wait is costly, so that a batch saves time, and that kernels
    do not tell whether a result overflowed.
    """

    name: str
    kernels: ExtendedBackend
    is_remote: bool

    def column(self, width: int, dtype: DType) -> "Column":
        """A new column, without rows."""

    def run(self, steps: Sequence[Step]) -> bool:
        """Take the steps in order. False if every result is known to be finite."""

    def collect(self, step: Step, count: int, row: RowType) -> Array:
        """The `count` rows that the step writes to a further, last argument, on the host."""

    def then(self, function: Callable[[Array], None], collected: Array) -> None:
        """Call `function(collected)` once that array is filled."""

    def batch(self) -> AbstractContextManager[None]:
        """Inside it, `run`, `collect` and `then` may be put off, to share their copies and wait.

        Until it ends, or `wait` returns, their arrays are neither to be changed nor read.
        """

    def stage(self, *arrays: Array) -> list[Tensor]:
        """Contiguous host arrays on the device, for kernels that come after all earlier steps."""

    def fetch(self, tensor: Tensor) -> Array:
        """A tensor of the caller's own, on the host, once all work on it is done."""

    def wait(self) -> None:
        """Return when every step and kernel so far has finished."""

    def memory(self) -> DeviceMemory | None:
        """None if its memory is the host's."""


class Column(ABC):
    """A (slots, width) array on a device, with the commonest calls on it.

    These take and give host arrays; `slots` is (n,). Those that are timed, into `seconds`, are
    steps, which a batch may put off.
    """

    def __init__(self, device: Device, row: RowType) -> None:
        self.device, self.row = device, row
        self.host_bytes: Array | None = None  # (slots, bytes of a row), if the host has them

    @property
    @abstractmethod
    def tensor(self) -> Tensor:
        """The whole array. Do not keep it: `grow` may move it."""

    @abstractmethod
    def grow(self, slots: int) -> None:
        """Hold at least `slots` rows, the new ones zero, or raise MemoryError and stay intact."""

    def gather(self, slots: Positions) -> Array:
        """A copy of the rows at `slots`, (n, width), at once."""
        rows = self.lookup(slots, None)
        self.device.wait()
        return rows

    def lookup(self, slots: Positions, seconds: Histogram | None = None) -> Array:
        """`gather`, as a step."""
        step = Step((slots,), partial(self.device.kernels.gather_rows, self.tensor), seconds)
        return self.device.collect(step, len(slots), self.row)

    def pool(self, slots: Positions, bags: Bags, seconds: Histogram) -> Array:
        """Each bag's weighted sum of the rows at `slots`, (bags, width) float32."""
        return pool(self.device, self.tensor, slots, bags, seconds)

    def add(
        self,
        slots: Positions,
        values: Array,
        alpha: float,
        deterministic: bool,
        unique: bool,
        seconds: Histogram,
    ) -> bool:
        """`rows[slots] += alpha * values`, in place. Returns what `Device.run` does."""
        rows, add = self.tensor, self.device.kernels.index_add_

        def launch(indices: Tensor, staged: Tensor) -> bool:
            operand = as_operand(staged, rows)
            return add(
                rows, indices, operand, alpha=alpha, deterministic=deterministic, unique=unique
            )

        return self.device.run([Step((slots, values), launch, seconds)])


def pool(
    device: Device, source: Tensor, indices: Positions, bags: Bags, seconds: Histogram | None = None
) -> Array:
    """As `Column.pool`, from any rows on the device."""

    def launch(staged: Tensor, offsets: Tensor, *rest: Tensor) -> None:
        weights = None if bags.weights is None else rest[0]
        device.kernels.pool_rows(source, staged, offsets, rest[-1], weights=weights)

    step = Step((indices, *bags.arrays), launch, seconds)
    return device.collect(step, len(bags.offsets) - 1, RowType(source.shape[1], FLOAT32))


def as_operand(values: Tensor, rows: Tensor) -> Tensor:
    """Kernels take values in the rows' type or in float32, which holds either half type exactly."""
    return values if values.dtype == rows.dtype else values.to(torch.float32)
