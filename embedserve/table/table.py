"""One shard's rows of one table."""

from collections.abc import Callable
from time import perf_counter
from typing import ParamSpec, TypeVar

import numpy as np
import torch
from torch import Tensor

from embedserve.core.definition import Projection, TableDefinition
from embedserve.core.dtypes import Array, Keys, Positions
from embedserve.core.errors import ResourceExhausted
from embedserve.core.limits import MIB
from embedserve.core.reads import Read, Result
from embedserve.core.updates import ON_ELEMENTS, Operation, Update
from embedserve.table import operations
from embedserve.table.cut import Chunk, Cut
from embedserve.table.device import Column, Device
from embedserve.table.initial import initial_rows
from embedserve.table.key_index import ABSENT, KeyIndex, Placement
from embedserve.table.meter import Meter
from embedserve.table.projection import ProjectedRows

P = ParamSpec("P")
T = TypeVar("T")

_CHUNK_BYTES = 2 * MIB
_STARTS_FROM_INITIAL = (Operation.ADD, Operation.TRANSFORM, *ON_ELEMENTS)


class Table:
    """The key index gives each row a slot; rows and projections are columns over those slots.

    Free slots hold zeros. Input has been checked, by `checked_update` or by a file's checksum.
    """

    def __init__(
        self, definition: TableDefinition, device: Device, meter: Meter | None = None
    ) -> None:
        self.definition = definition
        self.meter = meter or Meter()
        self._device = device
        self._index = KeyIndex()
        self._rows = device.column(definition.dim, definition.numpy_dtype)
        self._rows.grow(self._index.slot_count)
        self._projections: dict[Projection, ProjectedRows] = {}
        self._cuts: list[Cut] = []

    def __len__(self) -> int:
        return len(self._index)

    @property
    def size_bytes(self) -> int:
        width = self.definition.dim + sum(projection.dim for projection in self._projections)
        slot_bytes = width * self.definition.numpy_dtype.itemsize
        return self._index.slot_count * slot_bytes + self._index.size_bytes

    def reserve(self, key_count: int) -> None:
        """Make room for so many new keys, so that `apply` cannot fail halfway."""
        try:
            slots = self._index.reserve(key_count)
            self._rows.grow(slots)
            for projected in self._projections.values():
                projected.column.grow(slots)
        except MemoryError as error:
            raise self._full(error) from None

    def apply(self, update: Update) -> None:
        """The one way to change rows. Afterwards every projection of them is current."""
        if not len(update.keys):
            return
        if update.operation is Operation.DELETE:
            self._delete(update.keys)
            self.meter.pushed(update, len(update.keys), 0)
            return
        self.reserve(len(update.keys))
        placement = self._timed("key_index", self._index.place, update.keys)
        self._preserve(placement.distinct)
        overflowed = self._write(update, placement)
        self.meter.pushed(update, len(placement.distinct), overflowed)

    def read(self, read: Read) -> Result:
        slots = self._timed("key_index", self._index.find, read.keys)
        found = slots != ABSENT
        read.check_found(found)
        self.meter.read(read)
        if read.omit_rows:
            return Result(np.empty((len(slots), 0), self.definition.numpy_dtype), found)
        projected = None
        if read.projection:
            projected = self._projections[self.definition.projection(read.projection)]
        rows = self._gather(projected.column if projected else self._rows, slots)
        if read.missing == "initial" and self.definition.initializer and not found.all():
            initial = self._initial(read.keys[~found])
            rows[~found] = self._device.fetch(projected.of(initial) if projected else initial)
        return Result(rows, found if read.needs_found else None, read.projection_version)

    def cut(self) -> Cut:
        """The rows as they are now. Read the cut to its end, or abandon it."""
        row_bytes = self.definition.dim * self.definition.numpy_dtype.itemsize
        cut = Cut(self._index.live_slots(), self._copy, _CHUNK_BYTES // (row_bytes + 8))
        self._cuts = [*self._open_cuts(), cut]
        return cut

    def load(self, chunk: Chunk) -> None:
        """Take in what a cut gave out."""
        self.apply(Update(self.definition, Operation.SET, chunk.keys, chunk.arrays["rows"]))

    def matrix(self, projection: Projection) -> Array:
        return self._projections[projection].matrix

    def prepare(self, projection: Projection, matrix: Array) -> None:
        """Begin a projection. No reader sees it until `redefine` names it."""
        begun = self._projections.get(projection)
        if begun and begun.matrix.tobytes() == matrix.tobytes():
            return
        try:
            projected = ProjectedRows(self._device, matrix, self._index.slot_count)
        except MemoryError as error:
            raise self._full(error) from None
        self._projections[projection] = projected

    def build(self) -> bool:
        """Take a short step in building the prepared projections. Returns whether all are built."""
        for projected in self._projections.values():
            if not projected.built:
                projected.build(self._rows.tensor)
                return False
        return True

    def redefine(self, definition: TableDefinition) -> None:
        """Switch to a later version, whose new projections have been prepared."""
        self._projections = {p: self._projections[p] for p in definition.projections}
        while not self.build():
            pass
        self.definition = definition

    def check_integrity(self) -> None:
        self._index.check_integrity()
        free = (~self._index.live_slots()).nonzero()[0]
        if self._gather(self._rows, free).view(np.uint8).any():
            raise AssertionError("a free slot is not zero")

    def _write(self, update: Update, placement: Placement) -> int:
        """Run the update's kernels. Returns how many of its rows are then not finite."""
        kernels, rows = self._device.kernels, self._rows.tensor
        plan = operations.plan(self._device, update, placement, self.definition.deterministic)
        seeds = self._seeds(update, placement)
        distinct, *staged = self._device.stage(placement.distinct, *seeds, *plan.arrays)
        if seeds:
            created, initial, *staged = staged
            kernels.scatter_rows_(rows, created, initial.to(rows.dtype), unique=True)
            self._device.wait()
        may_overflow = self._timed(plan.operator, plan.launch, rows, *staged)
        for projected in self._projections.values():
            self._timed("gather_matmul_scatter", projected.refresh, rows, distinct)
        if may_overflow and rows.is_floating_point():
            return kernels.count_nonfinite_rows(rows, distinct)
        return 0

    def _seeds(self, update: Update, placement: Placement) -> tuple[Array, ...]:
        """The slots and initial values of the new rows, where zeros will not do."""
        initializer, created = self.definition.initializer, placement.created
        if initializer is None or not len(created) or update.operation not in _STARTS_FROM_INITIAL:
            return ()
        initial = initial_rows(initializer, update.keys[created], self.definition.dim)
        return placement.slots[created], initial

    def _initial(self, keys: Keys) -> Tensor:
        assert self.definition.initializer
        initial = initial_rows(self.definition.initializer, keys, self.definition.dim)
        return self._device.stage(initial)[0].to(self._rows.tensor.dtype)

    def _delete(self, keys: Keys) -> None:
        freed = self._timed("key_index", self._index.remove, keys)
        self._preserve(freed)
        rows, step = self._rows.tensor, max(1, _CHUNK_BYTES // (4 * self.definition.dim))
        zeros = rows.new_zeros((min(step, len(freed)), self.definition.dim))
        for slots in torch.split(self._device.stage(freed)[0], step):
            self._device.kernels.scatter_rows_(rows, slots, zeros[: len(slots)], unique=True)
        self._device.wait()

    def _preserve(self, slots: Positions) -> None:
        if self._cuts:
            self._cuts = self._open_cuts()
            for cut in self._cuts:
                cut.preserve(slots)

    def _open_cuts(self) -> list[Cut]:
        return [cut for cut in self._cuts if not cut.finished]

    def _copy(self, slots: Positions) -> Chunk:
        return Chunk(self._index.keys_at(slots), {"rows": self._gather(self._rows, slots)})

    def _gather(self, column: Column, slots: Positions) -> Array:
        source = column.tensor
        out = source.new_empty((len(slots), source.shape[1]))
        (staged,) = self._device.stage(slots)
        self._timed("gather_rows", self._device.kernels.gather_rows, source, staged, out)
        return self._device.fetch(out)

    def _timed(self, operator: str, run: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        start = perf_counter()
        result = run(*args, **kwargs)
        self._device.wait()
        self.meter.kernel(operator, self.definition, perf_counter() - start)
        return result

    def _full(self, error: MemoryError) -> ResourceExhausted:
        return ResourceExhausted(f"{self.definition}: {self._device.name} memory is full: {error}")
