"""The reads of one shard's table."""

from time import perf_counter

import numpy as np

from embedserve.core.definition import Projection, TableDefinition
from embedserve.core.dtypes import Array, Mask, Positions
from embedserve.core.reads import Read, Result
from embedserve.engine.device.cpu import UNWEIGHTED
from embedserve.engine.device.interface import Column, Device, pool
from embedserve.engine.index.key_index import ABSENT, KeyIndex
from embedserve.engine.meter import Meter
from embedserve.engine.table.initial import initial_rows
from embedserve.engine.table.projection import ProjectedRows
from embedserve.engine.table.repeats import FEWEST_SLOTS, without_repeats
from embedserve.engine.table.short_cut import find_and_gather, find_and_pool

_INITIAL_ELEMENTS = 2**22


class ReadableTable:
    """The half of `Table` that changes nothing."""

    def __init__(
        self, definition: TableDefinition, device: Device, meter: Meter, index: KeyIndex
    ) -> None:
        self.definition, self.meter = definition, meter
        self._device, self._index = device, index
        self._rows = device.column(definition.dim, definition.numpy_dtype)
        self._projections: dict[Projection, ProjectedRows] = {}

    def read(self, read: Read) -> Result:
        """Rows for the read's keys or bags, (`read.row_count`, `read.dim`), in new arrays.

        With `read.allows_places`, repeated rows may come once. The table does not change.
        """
        began_s = perf_counter()
        slots, absent_count = self._index.find_and_count(read.keys)
        seconds = self.meter.kernel_seconds[self.definition.mode]
        seconds["key_index"].observe(perf_counter() - began_s)
        self.meter.read(read, absent_count)
        found = places = None
        if read.needs_found:
            found = slots != ABSENT
            read.check_found(found)
        if read.omit_rows:
            return Result(np.empty((len(slots), 0), read.dtype), found)
        projected = self._projected(read.projection) if read.projection else None
        column = projected.column if projected else self._rows
        has_initial_rows = self.definition.initializer and read.missing == "initial"
        if has_initial_rows and absent_count and (missed := read.missed(slots == ABSENT)).any():
            began_s = perf_counter()
            rows = self._with_initial_rows(read, column.gather(slots), missed, projected)
            self._note_time("gather_rows" if read.bags is None else "pool_rows", began_s)
        elif read.bags is not None:
            rows = column.pool(slots, read.bags, seconds["pool_rows"])
        else:
            if read.allows_places and len(slots) >= FEWEST_SLOTS:
                slots, places = without_repeats(slots, read.bytes_per_row)
            rows = column.lookup(slots, seconds["gather_rows"])
        if read.mean:
            self._device.then(read.divide_sums, rows)
        return Result(rows, found, read.projection_version, places)

    def read_into(self, read: Read, out: Array) -> None:
        """A `read` whose result is nothing but rows. Their bytes fill the flat uint8 `out`."""
        index, rows, table, bags = (
            self._index.whole,
            self._rows.host_bytes,
            self.definition,
            read.bags,
        )
        missed, needs_all = None, False
        if index and rows is not None and not read.projection:
            began_s = perf_counter()
            needs_all = table.initializer is not None and read.missing == "initial"
            if bags is None:
                missed = find_and_gather(*index, rows, read.keys, out)
            elif table.dtype == "float32" and not read.mean:
                weights = UNWEIGHTED if bags.weights is None else bags.weights
                missed = find_and_pool(
                    *index, rows, read.keys, needs_all, bags.offsets, weights, out
                )
        if missed is not None and not (missed and needs_all):
            operator = "gather_rows" if bags is None else "pool_rows"
            self.meter.kernel_seconds[table.mode][operator].observe(perf_counter() - began_s)
            self.meter.read(read, missed)
        else:
            out[:] = self.read(read).rows.reshape(-1).view(np.uint8)

    def rows_at(self, slots: Positions, projection: str = "") -> Array:
        """A copy of the rows in these slots, or of their projection."""
        return self.column(projection).gather(slots)

    def column(self, projection: str) -> Column:
        """The rows, or this projection of them, to be read in place."""
        projected = self._projected(projection)
        return projected.column if projected else self._rows

    def maintains(self, column: Column) -> bool:
        """Whether pushes still keep it current."""
        return column is self._rows or any(p.column is column for p in self._projections.values())

    def _with_initial_rows(
        self, read: Read, rows: Array, absent: Mask, projected: ProjectedRows | None
    ) -> Array:
        """Fill in the `absent` ones of a read's gathered `rows`, and pool them if it has bags."""
        device, initializer = self._device, self.definition.initializer
        assert initializer
        # In blocks, since a projection may be far narrower than the rows that it is made from.
        dim, positions = self.definition.dim, absent.nonzero()[0]
        step = max(1, _INITIAL_ELEMENTS // dim)
        for start in range(0, len(positions), step):
            block = positions[start : start + step]
            (initial,) = device.stage(initial_rows(initializer, read.keys[block], dim))
            initial = initial.to(self._rows.tensor.dtype)
            rows[block] = device.fetch(projected.of(initial) if projected else initial)
        if read.bags is None:
            return rows
        return pool(device, device.stage(rows)[0], np.arange(len(rows)), read.bags)

    def _projected(self, name: str) -> ProjectedRows | None:
        return self._projections[self.definition.projection(name)] if name else None

    def _note_time(self, operator: str, began_s: float) -> None:
        """Count the time since `began_s` as that of one kernel call."""
        self.meter.kernel_seconds[self.definition.mode][operator].observe(perf_counter() - began_s)
