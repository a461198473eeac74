"""Rows on an Ascend NPU. A shard sees one NPU, and queues all its work on that NPU's one stream."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate, pairwise
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from embedserve.core.bags import Bags
from embedserve.core.dtypes import Array, DType, Positions
from embedserve.core.histogram import Histogram
from embedserve.core.limits import MIB
from embedserve.engine.device.host import as_array, as_tensor
from embedserve.engine.device.interface import TORCH_DTYPES, Column, DeviceMemory, RowType, Step
from embedserve.engine.device.npu_joining import Held, Joinable, Parts, joined
from embedserve_kernels.ascend.self_check import self_check
from embedserve_kernels.ascend.tiles import is_narrow
from embedserve_kernels.backend import ExtendedBackend
from embedserve_kernels.dispatch import backend_for

# A push is logged before it is staged, widened and sorted, so that must not run out of memory.
# Tables leave this much free: over a dozen times the largest message.
WORKING_BYTES = 4096 * MIB
_FIRST_COLUMN_BYTES = MIB
# Each staged array starts where the device's allocator would have put it.
_ALIGNMENT_BYTES = 512


class Event(Protocol):
    def elapsed_time(self, later: "Event", /) -> float:
        """In milliseconds. The stream must have passed both."""


class Runtime(Protocol):
    """All that is asked of the hardware besides running kernels."""

    device: torch.device
    kernels: ExtendedBackend

    def allocate(self, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        """An unfilled array on the device, or `torch.OutOfMemoryError`."""

    def pinned(self, size_bytes: int) -> Tensor:
        """Bytes on the host, which are not handed out again while a copy from them is under way."""

    def upload(self, pinned: Tensor) -> Tensor:
        """Queue a copy to the device."""

    def download(self, tensor: Tensor) -> Tensor:
        """Queue a copy to pinned memory on the host."""

    def record(self) -> Event:
        """Queue a timestamp."""

    def free_bytes(self) -> int:
        """What could be allocated. This may wait for the device."""

    def free_and_total_bytes(self) -> tuple[int, int]:
        """As the driver counts them, without a wait."""

    def synchronize(self) -> None: ...


class TorchNpu:
    """The real thing. Both of torch_npu's allocators cache, so a batch costs no driver call."""

    def __init__(self) -> None:
        import torch_npu

        self._npu = torch_npu.npu
        if not self._npu.is_available():
            raise RuntimeError("torch_npu sees no NPU; check ASCEND_RT_VISIBLE_DEVICES and npu-smi")
        self.device = torch.device("npu", self._npu.current_device())
        self.kernels = backend_for(self.device)

    def allocate(self, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        return torch.empty((rows, width), dtype=dtype, device=self.device)

    def pinned(self, size_bytes: int) -> Tensor:
        return torch.empty(size_bytes, dtype=torch.uint8, pin_memory=True)

    def upload(self, pinned: Tensor) -> Tensor:
        return pinned.to(self.device, non_blocking=True)

    def download(self, tensor: Tensor) -> Tensor:
        pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
        return pinned.copy_(tensor, non_blocking=True)

    def record(self) -> Event:
        event: Event = self._npu.current_stream().record_event(self._npu.Event(enable_timing=True))
        return event

    def free_and_total_bytes(self) -> tuple[int, int]:
        free_bytes, total_bytes = self._npu.mem_get_info(self.device)
        return free_bytes, total_bytes

    def free_bytes(self) -> int:
        self._npu.empty_cache()  # or the driver would count outgrown columns as in use
        return self.free_and_total_bytes()[0]

    def synchronize(self) -> None:
        self._npu.current_stream(self.device).synchronize()


class NpuDevice:
    """Steps are held until `wait`, so that however many there are, they share one copy in, one copy
    out and one wait, and those that are alike one launch. Events on the stream time them.
    """

    name = "npu"
    is_remote = True

    def __init__(self, runtime: Runtime) -> None:
        self.kernels = runtime.kernels
        self._runtime = runtime
        self._table_limit_bytes = max(0, runtime.free_bytes() - WORKING_BYTES)
        self._batching = False
        self._staged = False  # something was uploaded, and its kernels have not been waited for
        self._held: list[Held] = []
        self._afterwards: list[Callable[[], None]] = []

    def check(self) -> None:
        """Compile every kernel, and raise unless each agrees with the reference on this device."""
        self_check(self.kernels, self._runtime.device)

    def column(self, width: int, dtype: DType) -> Column:
        return _NpuColumn(self, self._runtime, width, dtype)

    def run(self, steps: Sequence[Step]) -> bool:
        self._held += map(_held, steps)
        self._wait_unless_batching()
        return True

    def collect(self, step: Step, count: int, row: RowType) -> Array:
        out = np.empty((count, row.width), row.dtype)
        self._held.append(_held(step, out))
        self._wait_unless_batching()
        return out

    def offer_to_join(self, table: Joinable) -> None:
        """Describe the latest step, if that is still held."""
        if self._held:
            self._held[-1].joinable = table

    def then(self, function: Callable[[Array], None], collected: Array) -> None:
        if self._held:
            self._afterwards.append(partial(function, collected))
        else:
            function(collected)

    @contextmanager
    def batch(self) -> Iterator[None]:
        self._batching = True
        try:
            yield
        finally:  # after an error too, since the index already has the held steps' rows
            self._batching = False
            self._finish_held()

    def stage(self, *arrays: Array) -> list[Tensor]:
        self._finish_held()
        return self._upload([(array,) for array in arrays])

    def fetch(self, tensor: Tensor) -> Array:
        pinned = self._runtime.download(tensor)
        self._synchronize()
        return as_array(pinned).copy()  # pinned memory is scarce, and a caller may keep this

    def wait(self) -> None:
        self._finish_held()
        if self._staged:
            self._synchronize()

    def memory(self) -> DeviceMemory:
        free_bytes, total_bytes = self._runtime.free_and_total_bytes()
        return DeviceMemory(total_bytes - free_bytes, total_bytes, self._table_limit_bytes)

    def _wait_unless_batching(self) -> None:
        if not self._batching:
            self._finish_held()

    def _finish_held(self) -> None:
        held, afterwards, runtime = self._held, self._afterwards, self._runtime
        if not held:
            return
        self._held, self._afterwards = [], []
        steps = list(joined(held))
        inputs = {_identity(parts): parts for step in steps for parts in step.inputs}
        staged = dict(zip(inputs, self._upload(list(inputs.values())), strict=True))
        outputs = [step.output for step in steps if step.output]
        starts, size_bytes = _layout(outputs)
        results = torch.empty(size_bytes, dtype=torch.uint8, device=runtime.device)
        unfilled = iter(_views(results, outputs, starts))
        events = [runtime.record()]
        for step in steps:
            arguments = [staged[_identity(parts)] for parts in step.inputs]
            step.launch(*arguments, *([next(unfilled)] if step.output else []))
            events.append(runtime.record())
        fetched = runtime.download(results) if size_bytes else torch.empty(0, dtype=torch.uint8)
        self._synchronize()
        for own, packed in _paired_bytes(fetched, outputs, starts):
            own[:] = packed
        for step, (began, ended) in zip(steps, pairwise(events), strict=True):
            if step.seconds:
                step.seconds.observe(began.elapsed_time(ended) / 1000)
        for function in afterwards:
            function()

    def _upload(self, arrays: Sequence[Parts]) -> list[Tensor]:
        starts, size_bytes = _layout(arrays)
        pinned = self._runtime.pinned(size_bytes)
        for own, packed in _paired_bytes(pinned, arrays, starts):
            packed[:] = own
        self._staged = True
        return _views(self._runtime.upload(pinned), arrays, starts)

    def _synchronize(self) -> None:
        self._runtime.synchronize()
        self._staged = False


class _NpuColumn(Column):
    """Kernels need one contiguous array, and the device cannot extend one in place.

    So a column moves to grow: within the device while both copies fit, and otherwise by way of host
    memory, which is slow but lets one table fill the device.
    """

    def __init__(self, device: NpuDevice, runtime: Runtime, width: int, dtype: DType) -> None:
        super().__init__(device, RowType(width, dtype))
        self._npu, self._runtime = device, runtime
        self._row_bytes = width * dtype.itemsize
        self._rows: Tensor | Array = np.empty((0, width), dtype)  # an array while on the host

    @property
    def tensor(self) -> Tensor:
        return self._rows if isinstance(self._rows, Tensor) else self._move(len(self._rows))

    def grow(self, slots: int) -> None:
        held = len(self.tensor)
        if slots <= held:
            return
        self.device.wait()  # held steps point into the array that is about to move
        spare = max(0, self._runtime.free_bytes() - WORKING_BYTES) // self._row_bytes
        if slots - held > spare:
            raise MemoryError(f"{slots - held} more rows are needed and there is room for {spare}")
        # Grow ahead, but leave half of what is spare to the other columns.
        ahead = min(max(held // 2, _FIRST_COLUMN_BYTES // self._row_bytes), spare // 2)
        wanted = max(slots, held + ahead)
        if wanted > spare:
            self._park_on_host()
        self._move(wanted)

    def lookup(self, slots: Positions, seconds: Histogram | None = None) -> Array:
        rows = super().lookup(slots, seconds)
        self._offer_to_join("lookup")
        return rows

    def pool(self, slots: Positions, bags: Bags, seconds: Histogram) -> Array:
        sums = super().pool(slots, bags, seconds)
        # Cores share bags by number, so long ones among short ones would all fall to a few cores.
        length_class = (len(slots) // max(1, len(bags))).bit_length()
        self._offer_to_join("pool", length_class, has_bags=True)
        return sums

    def add(
        self,
        slots: Positions,
        values: Array,
        alpha: float,
        deterministic: bool,
        unique: bool,
        seconds: Histogram,
    ) -> bool:
        may_overflow = super().add(slots, values, alpha, deterministic, unique, seconds)
        self._offer_to_join("add", alpha, deterministic, unique)
        return may_overflow

    def _offer_to_join(self, *call: Hashable, has_bags: bool = False) -> None:
        if not is_narrow(self.row.width):  # those go by element, through other kernels
            address = self.tensor.data_ptr()
            self._npu.offer_to_join(Joinable((*call, self.row), address, self._row_bytes, has_bags))

    def _park_on_host(self) -> None:
        parked = np.empty(self.tensor.shape, self.row.dtype)
        as_tensor(parked).copy_(self.tensor)
        self._rows = parked

    def _move(self, slots: int) -> Tensor:
        """Move to a new array on the device. If there is none, the rows stay where they are."""
        try:
            new = self._runtime.allocate(slots, self.row.width, TORCH_DTYPES[self.row.dtype])
        except torch.OutOfMemoryError as error:
            raise MemoryError(str(error)) from None
        old = self._rows if isinstance(self._rows, Tensor) else as_tensor(self._rows)
        new[: len(old)].copy_(old)
        new[len(old) :].zero_()
        self._rows = new
        return new


def _held(step: Step, *output: Array) -> Held:
    return Held([(array,) for array in step.arrays], step.launch, step.seconds, output)


def _identity(parts: Parts) -> tuple[int, ...]:
    return tuple(map(id, parts))


def _layout(arrays: Sequence[Parts]) -> tuple[list[int], int]:
    """Where each array starts when they are packed into one buffer, and that buffer's size."""
    padded = (size + -size % _ALIGNMENT_BYTES for size in map(_size_bytes, arrays))
    *starts, size_bytes = accumulate(padded, initial=0)
    return starts, size_bytes


def _views(buffer: Tensor, arrays: Sequence[Parts], starts: Sequence[int]) -> list[Tensor]:
    return [
        buffer[start : start + _size_bytes(parts)]
        .view(_torch_type(parts[0].dtype))
        .view(sum(map(len, parts)), *parts[0].shape[1:])
        for parts, start in zip(arrays, starts, strict=True)
    ]


def _paired_bytes(
    buffer: Tensor, arrays: Sequence[Parts], starts: Sequence[int]
) -> Iterator[tuple[Array, Array]]:
    """Each part's own bytes, and their place in a buffer on the host."""
    packed = buffer.numpy()
    for parts, start in zip(arrays, starts, strict=True):
        for part in parts:
            yield part.reshape(-1).view(np.uint8), packed[start : start + part.nbytes]
            start += part.nbytes


def _size_bytes(parts: Parts) -> int:
    return sum(part.nbytes for part in parts)


def _torch_type(dtype: DType) -> torch.dtype:
    return as_tensor(np.empty(0, dtype)).dtype
