"""One shard's rows of one table."""

from contextlib import suppress
from functools import partial
from time import perf_counter

import numpy as np
import torch
from torch import Tensor

from embedserve.core.definition import Projection, TableDefinition
from embedserve.core.dtypes import FLOAT32, Array, Keys, Positions
from embedserve.core.errors import InvalidArgument, ResourceExhausted, StaleTable
from embedserve.core.limits import MIB
from embedserve.core.updates import REDUCTIONS, REMOVALS, Operation, Update
from embedserve.engine.device.interface import Device, Step
from embedserve.engine.index.key_index import ABSENT, Placement
from embedserve.engine.index.recency import Recency
from embedserve.engine.index.slots import CHUNK_BYTES, Slots
from embedserve.engine.index.snapshot_cursor import Chunk, SnapshotCursor
from embedserve.engine.meter import Meter
from embedserve.engine.table import operations
from embedserve.engine.table.admission import AdmissionCounter
from embedserve.engine.table.initial import initial_rows
from embedserve.engine.table.next_state import NextState
from embedserve.engine.table.overflow import OverflowCounter
from embedserve.engine.table.projection import ProjectedRows
from embedserve.engine.table.reading import ReadableTable
from embedserve.engine.table.small_steps import find_and_step, is_small_step, take_small_step
from embedserve.engine.table.validation import check_array, check_chunk

# A batch up to this size is given room as if all its keys were new.
_PRESUMED_BYTES = 32 * MIB
_SEEDED_ELEMENTS = 2**22
_ADD, _GRADIENTS = Operation.ADD, Operation.GRADIENTS  # an enum's members are slow to look up
_IGNORING_INITIAL = (Operation.SET, *REDUCTIONS)
_ADMITTED_AT_ONCE = (Operation.SET, Operation.SET_STATE)
_WRITTEN_BY = {"rows": Operation.SET, "state": Operation.SET_STATE}


class Table(ReadableTable):
    """Each row has a slot. Rows, optimizer state and projections are columns over those slots.

    Free slots hold zeros. Input has been checked, by `checked_update`.
    """

    def __init__(
        self, definition: TableDefinition, device: Device, meter: Meter | None = None
    ) -> None:
        self.slots = Slots(with_recency=definition.evicts)
        super().__init__(definition, device, meter or Meter(), self.slots.index)
        self.admission = (
            AdmissionCounter(with_recency=definition.evicts) if definition.min_count else None
        )
        self._state = device.column(definition.state_dim, FLOAT32) if definition.state_dim else None
        self.next_state: NextState | None = None
        needs_bound = device.is_remote and definition.dtype != "int32"
        self._overflows = OverflowCounter(self._rows) if needs_bound else None
        self._note_columns()
        self.reserve(0)

    def __len__(self) -> int:
        return len(self._index)

    @property
    def size_bytes(self) -> int:
        counted = self.admission.size_bytes if self.admission else 0
        matrices = sum(2 * each.matrix.nbytes for each in self._projections.values())
        columns = self._index.slot_count * self.slot_bytes
        return columns + self.slots.size_bytes + counted + matrices

    @property
    def saved_bytes(self) -> int:
        """The size of all that its `cursors` give."""
        table, counted = self.definition, len(self.admission.slots.index) if self.admission else 0
        key_bytes = 16 if table.evicts else 8
        row_bytes = table.dim * table.numpy_dtype.itemsize + 4 * table.state_dim
        row_bytes += 8 if self.slots.feed else 0
        return len(self) * (key_bytes + row_bytes) + counted * (key_bytes + 8)

    @property
    def recencies(self) -> list[Recency]:
        """Of its rows and its counted keys, if it evicts."""
        slots = [self.slots, self.admission.slots] if self.admission else [self.slots]
        return [each.recency for each in slots if each.recency]

    def empty_like(self) -> "Table":
        table = Table(self.definition, self._device)
        for projection in self.definition.projections:
            table.prepare(projection, self.matrix(projection))
        return table

    def reserve(self, key_count: int) -> None:
        """Make room for so many new keys, so that `apply` cannot fail halfway."""
        self._reserved_rows = 0
        try:
            slots = self.slots.reserve(key_count)
            for column in self._columns.values():
                column.grow(slots)
            for projected in self._projections.values():
                projected.column.grow(slots)
            if self.next_state:
                self.next_state.column.grow(slots)
            if self.admission:
                self.admission.reserve(key_count)
            else:
                self._reserved_rows = len(self) + key_count
        except MemoryError as error:
            raise self._full(error) from None

    def reserve_for(self, keys: Keys, pending: int = 0) -> int:
        """Make room for a batch after `pending` new keys. Returns how many there may then be.

        Taking every key for new is quick, and will do unless that is costly, or too much.
        """
        if self._index.key_count + pending + len(keys) <= self._reserved_rows:
            return pending + len(keys)
        if len(keys) * self.slot_bytes <= _PRESUMED_BYTES:
            with suppress(ResourceExhausted):
                self.reserve(pending + len(keys))
                return pending + len(keys)
        pending += self.count_new(keys)
        self.reserve(pending)
        return pending

    def count_new(self, keys: Keys) -> int:
        new = np.unique(keys[self._index.find(keys) == ABSENT])
        padding_key = self.definition.padding_key
        return len(new) - (padding_key is not None and padding_key in new)

    def apply(self, update: Update, time_ms: int = 0) -> None:
        """The one way to change rows. Afterwards every projection of them is current.

        `update` is only read. `time_ms` becomes the rows' time of last write.
        """
        if update.operation is _GRADIENTS and self._step_known_rows(update):
            return
        if self.definition.padding_key is not None:
            update = update.without_padding()
        if not len(update.keys):
            return
        if update.operation in REMOVALS:
            self.meter.removed(update, self._remove(update.keys))
            return
        if self._index.key_count + len(update.keys) > self._reserved_rows:
            self.reserve_for(update.keys)
        if self.admission:
            update = self._admitted(update, self.admission, time_ms)
            if not len(update.keys):
                return
        began_s = perf_counter()
        placement = self.slots.place(update.keys, time_ms)
        self.meter.kernel_seconds[self.definition.mode]["key_index"].observe(
            perf_counter() - began_s
        )
        self.meter.pushed(update, len(placement.distinct), self._write(update, placement))

    def cursor(self, projection: str = "", *, with_state: bool = True) -> SnapshotCursor:
        """The rows, or a projection, as of now. Read the cursor to its end, or abandon it."""
        columns = dict(self._columns) if with_state else {"rows": self._rows}
        if projected := self._projected(projection):
            columns["rows"] = projected.column
        return self.slots.cursor(
            lambda slots: {name: column.gather(slots) for name, column in columns.items()},
            self.slot_bytes,
        )

    def cursors(self) -> list[SnapshotCursor]:
        """All that `load` needs to make this table again."""
        cursors = [self.cursor()] if len(self) else []
        return [*cursors, self.admission.cursor()] if self.admission else cursors

    def chunk_at(self, slots: Positions) -> Chunk:
        """A copy of the rows in these slots, as `load` takes them."""
        arrays = {name: column.gather(slots) for name, column in self._columns.items()}
        return self.slots.chunk_at(slots, arrays)

    def load(self, chunk: Chunk) -> None:
        """Take in saved rows or counts, over those of the same keys. `chunk` is only read."""
        check_chunk(self.definition, chunk)
        if self.admission and "sightings" in chunk.arrays:
            self.admission.load(chunk)
            return
        self.reserve(len(chunk.keys))
        placement = self.slots.place_saved(chunk)
        for name in self._columns:
            saved = Update(self.definition, _WRITTEN_BY[name], chunk.keys, chunk.arrays[name])
            self._write(saved, placement)
            placement.created = placement.created[:0]

    def matrix(self, projection: Projection) -> Array:
        return self._projections[projection].matrix

    def prepare(self, projection: Projection, matrix: Array) -> None:
        """Begin a projection. No reader sees it until `redefine` names it."""
        table = self.definition
        check_array(table, "a matrix", matrix, (table.dim, projection.dim), table.numpy_dtype)
        begun = self._projections.get(projection)
        if begun and begun.matrix.tobytes() == matrix.tobytes():
            return
        try:
            projected = ProjectedRows(self._device, matrix, self._index.slot_count)
        except MemoryError as error:
            raise self._full(error) from None
        self._projections[projection] = projected
        self._note_columns()

    def state_growth_bytes(self, later: TableDefinition) -> int:
        """What the optimizer of a later version takes beyond the present one."""
        return 4 * max(0, later.state_dim - self.definition.state_dim) * self._index.slot_count

    def prepare_state(self, later: TableDefinition) -> None:
        """Take the memory for a later version's optimizer, if its state starts anew."""
        if not (later.state_dim and _starts_anew(self.definition, later)):
            self.next_state = None
        elif self.next_state is None or self.next_state.width != later.state_dim:
            try:
                self.next_state = NextState(self._device, later.state_dim, self._index.slot_count)
            except MemoryError as error:
                raise self._full(error) from None
        self._note_columns()

    def touch_next_state(self) -> bool:
        """As `NextState.touch`, which must not go on once that state is in use."""
        return self.next_state is None or self.next_state.touch()

    def check_state(self, update: Update) -> None:
        """Refuse the state of an earlier optimizer, which may have waited for its group's step."""
        table = self.definition
        if update.table.state_dim != table.state_dim:
            raise StaleTable(f"{table} has been given another optimizer")
        if update.values is None or update.values.shape[1] != table.state_dim:
            raise InvalidArgument(f"{table}: this state is not that of its present optimizer")

    def discard_prepared(self) -> None:
        self.next_state = None
        kept = self.definition.projections
        self._projections = {p: rows for p, rows in self._projections.items() if p in kept}
        self._note_columns()

    def build(self) -> bool:
        """Take a short step in building the prepared projections. Returns whether all are built."""
        for projected in self._projections.values():
            if not projected.built:
                projected.build(self._rows.tensor)
                return False
        return True

    def redefine(self, definition: TableDefinition) -> None:
        """Switch to a later version, whose new projections have been prepared."""
        if _layout(definition) != _layout(self.definition):
            raise ValueError(f"{definition} does not fit the rows that it has")
        if _starts_anew(self.definition, definition):
            self.prepare_state(definition)
            # Open cursors keep the earlier column.
            self._state = self.next_state.column if self.next_state else None
        self.next_state = None
        self._projections = {p: self._projections[p] for p in definition.projections}
        self._note_columns()
        while not self.build():
            pass
        self.definition = definition

    def check_integrity(self) -> None:
        self._index.check_integrity()
        free = (~self._index.live_slots()).nonzero()[0]
        if any(each.gather(free).view(np.uint8).any() for each in self._columns.values()):
            raise AssertionError("a free slot is not zero")

    def _note_columns(self) -> None:
        self._columns = {"rows": self._rows} | ({"state": self._state} if self._state else {})
        columns = [*self._columns.values(), *(each.column for each in self._projections.values())]
        self.slot_bytes = sum(width * dtype.itemsize for width, dtype in (c.row for c in columns))
        if self.next_state:  # the two states are side by side only for a moment
            self.slot_bytes += 4 * max(0, self.next_state.width - self.definition.state_dim)
        self._reserved_rows = 0  # so many are known to fit

    def _step_known_rows(self, update: Update) -> bool:
        """A trainer's usual step, in one kernel. False, with nothing done, for any other."""
        table, index, rows = self.definition, self._index.whole, self._rows.host_bytes
        if not index or rows is None or self._projections or self.slots.is_watched:
            return False
        if not (count := len(update.keys)) or not is_small_step(table, update, count):
            return False
        began_s, state = perf_counter(), self._state.host_bytes if self._state else None
        may_overflow = find_and_step(table, update, index, rows, state)
        if may_overflow is None:
            return False
        self._note_time("apply_gradients", began_s)
        overflowed = self._count_nonfinite(self._index.find(update.keys)) if may_overflow else 0
        self.meter.pushed(update, count, overflowed)
        return True

    def _count_nonfinite(self, slots: Positions) -> int:
        return self._device.kernels.count_nonfinite_rows(
            self._rows.tensor, *self._device.stage(slots)
        )

    def _admitted(self, update: Update, admission: AdmissionCounter, time_ms: int) -> Update:
        """The update without the keys that have no row, and have yet to earn one."""
        kept = self._index.find(update.keys) != ABSENT
        if kept.all():
            return update
        if update.operation in _ADMITTED_AT_ONCE:
            admission.forget(update.keys[~kept])
            return update
        kept[~kept] = admission.count(update.keys[~kept], self.definition.min_count or 0, time_ms)
        self.meter.rows[update.table.id].unadmitted += len(kept) - int(kept.sum())
        return update.take(kept.nonzero()[0])

    def _write(self, update: Update, placement: Placement) -> int:
        """Run the update's kernels. Returns how many of its rows are then not finite."""
        table, seeds = (
            self.definition,
            self._seeds(update, placement) if len(placement.created) else (),
        )
        if update.operation is _ADD and not seeds:
            assert update.values is not None
            mode = table.deterministic, len(placement.distinct) == len(update.keys)
            seconds = self.meter.kernel_seconds[table.mode]["index_add"]
            may_overflow = self._rows.add(
                placement.slots, update.values, update.alpha, *mode, seconds
            )
        elif (
            update.operation is _GRADIENTS
            and not seeds
            and (rows := self._rows.host_bytes) is not None
            and is_small_step(table, update, len(placement.distinct))
        ):
            began_s, state = perf_counter(), self._state.host_bytes if self._state else None
            may_overflow = take_small_step(table, update, placement.slots, rows, state)
            self._note_time("apply_gradients", began_s)
        else:
            may_overflow = self._device.run(self._steps(update, placement, seeds))
        for projected in self._projections.values():
            refresh = partial(projected.refresh, self._rows.tensor)
            seconds = self.meter.kernel_seconds[table.mode]["gather_matmul_scatter"]
            self._device.run([Step((placement.distinct,), refresh, seconds)])
        if self._overflows:
            return self._overflows.count(table, update, placement.distinct)
        if may_overflow and table.dtype != "int32":
            return self._count_nonfinite(placement.distinct)
        return 0

    def _steps(self, update: Update, placement: Placement, seeds: tuple[Array, ...]) -> list[Step]:
        """Seed new rows, then apply the update."""
        rows, state = self._rows.tensor, self._state.tensor if self._state else None
        seconds = self.meter.kernel_seconds[self.definition.mode]
        plan = operations.plan(self._device, self.definition, update, placement, state)
        steps = [Step(seeds, self._write_seeds)] if seeds else []
        steps.append(Step(plan.arrays, partial(plan.launch, rows), seconds[plan.operator]))
        return steps

    def _write_seeds(self, created: Tensor, initial: Tensor) -> None:
        rows = self._rows.tensor
        self._device.kernels.scatter_rows_(rows, created, initial.to(rows.dtype), unique=True)

    def _seeds(self, update: Update, placement: Placement) -> tuple[Array, ...]:
        """The slots and initial values of the new rows, where zeros will not do.

        If they are many, all but the last block are written here, which bounds their memory.
        """
        initializer, dim = self.definition.initializer, self.definition.dim
        if initializer is None or update.operation in _IGNORING_INITIAL:
            return ()
        seeds: tuple[Array, ...] = ()
        block_rows = _SEEDED_ELEMENTS // dim
        for start in range(0, len(placement.created), block_rows):
            if seeds:
                self._device.run([Step(seeds, self._write_seeds)])
            block = placement.created[start : start + block_rows]
            seeds = placement.slots[block], initial_rows(initializer, update.keys[block], dim)
            if self._overflows:
                self._overflows.seeded(seeds[1])
        return seeds

    def _remove(self, keys: Keys) -> int:
        began_s = perf_counter()
        freed = self.slots.remove(keys)
        self._note_time("key_index", began_s)
        if self.admission:
            self.admission.forget(keys)
        step = max(1, CHUNK_BYTES // self.slot_bytes)
        pieces = torch.split(self._device.stage(freed)[0], step)
        for tensor in (column.tensor for column in self._columns.values()):
            zeros = tensor.new_zeros((len(pieces[0]), tensor.shape[1]))
            for slots in pieces:
                self._device.kernels.scatter_rows_(tensor, slots, zeros[: len(slots)], unique=True)
        self._device.wait()
        return len(freed)

    def _full(self, error: MemoryError) -> ResourceExhausted:
        return ResourceExhausted(
            f"{self.definition}: {self._device.name} memory is full: {error}", limit="device_memory"
        )


def _layout(table: TableDefinition) -> tuple[object, ...]:
    return table.dim, table.dtype, table.evicts, bool(table.min_count)


def _starts_anew(present: TableDefinition, later: TableDefinition) -> bool:
    """Whether the optimizer's state does. A follower's definitions have no epochs."""
    return (later.state_epoch, later.state_dim) != (present.state_epoch, present.state_dim)
