"""All that one shard knows. Live requests and log replay change it through the same `apply`."""

from weakref import WeakSet

from embedserve.core.catalog import Catalog, Matrices
from embedserve.core.definition import TableDefinition
from embedserve.core.errors import DataLoss, FailedPrecondition
from embedserve.core.updates import REMOVALS, Operation
from embedserve.engine.changes import (
    BeginEpoch,
    Change,
    Commit,
    DropGroup,
    Install,
    SetClock,
    TakeRank,
)
from embedserve.engine.clock import SteadyClock
from embedserve.engine.device.interface import Device
from embedserve.engine.index.feed import Feed
from embedserve.engine.meter import Meter
from embedserve.engine.ordering.dedup import DedupTable
from embedserve.engine.ordering.fences import Fences
from embedserve.engine.ordering.groups import Groups
from embedserve.engine.table.table import Table

_SET_STATE = Operation.SET_STATE  # an enum's members are slow to look up


class Store:
    def __init__(self, device: Device) -> None:
        self.device = device
        self.meter = Meter()
        self.clock = SteadyClock()
        self.catalog = Catalog()
        self.tables: dict[int, Table] = {}
        self.dedup = DedupTable()
        self.fences = Fences()
        self.groups = Groups()
        # Ids of the tables whose rows went with an earlier run of an in-memory shard.
        self.lost: set[int] = set()
        self.commit_count = 0
        self.removal_count = 0  # of installs that dropped or replaced a table
        # By id, the tables that an install will put in place for the definitions it restores.
        self.restored: dict[int, Table] = {}
        # By id, the tables that the next install changes, with its new projections begun.
        self.prepared: dict[int, Table] = {}
        # Tables outside the catalog that still take memory, such as a dropped one in a scan.
        self.detached: WeakSet[Table] = WeakSet()

    @property
    def size_bytes(self) -> int:
        return sum(table.size_bytes for table in (*self.tables.values(), *self.detached))

    def table(self, definition: TableDefinition) -> Table:
        if definition.id in self.lost:
            raise DataLoss(
                f"{definition} lost rows when an in-memory shard restarted; drop it and start anew"
            )
        return self.tables[definition.id]

    def measure_with(self, meter: Meter) -> None:
        self.meter = meter
        for table in self.tables.values():
            table.meter = meter

    def matrices(self) -> Matrices:
        return {
            (table.id, projection.name): self.tables[table.id].matrix(projection)
            for table in self.catalog.tables
            for projection in table.projections
        }

    def feeds(self) -> dict[int, Feed]:
        """By table id."""
        return {id_: table.slots.feed for id_, table in self.tables.items() if table.slots.feed}

    def restores(self, catalog: Catalog) -> list[TableDefinition]:
        """The tables of a later catalog whose rows must be in `restored` before it is installed."""
        return [t for t in self._replaced(catalog) if t.adopted_id not in self.tables]

    def reserve(self, change: Change) -> None:
        """Take the memory that `change` needs, so that once it is logged it can be applied."""
        if isinstance(change, Commit):
            new_keys: dict[int, int] = {}
            for update in change.updates:
                table = self.table(update.table)
                if update.operation is _SET_STATE:
                    table.check_state(update)
                if update.operation not in REMOVALS:
                    pending = new_keys.get(update.table.id, 0)
                    new_keys[update.table.id] = table.reserve_for(update.keys, pending)
        elif isinstance(change, Install):
            if not change.lost:
                self._check_restores_are_prepared(change.catalog)
            self.prepare_tables(change)

    def apply(self, change: Change) -> None:
        """Make the change. It needs no clock, network or file, so replay gives the same store."""
        match change:
            case Commit():
                if self.device.is_remote:
                    self._apply_in_one_batch(change)
                else:
                    for update in change.updates:
                        self.tables[update.table.id].apply(update, change.time_ms)
                self.commit_count += 1
                for ticket in change.tickets:
                    self.dedup.record(ticket, change.time_ms)
                    if ticket.epoch:
                        self.fences.record(ticket)
                for member in change.members:
                    self.groups.record(member)
            case Install():
                self._install(change)
            case DropGroup():
                self.groups.pop(change.key, None)
            case TakeRank():
                self.groups[change.key].holders[change.rank] = change.holder
            case SetClock():
                self.clock.offset_ms = change.offset_ms
            case BeginEpoch():
                for table_id in [change.table_id] if change.table_id else self.feeds():
                    # Each feed gets its own, or one table's cursor would hold for another's rows.
                    epoch = change.epoch ^ table_id
                    self.tables[table_id].slots.keep_feed().history.begin_epoch(epoch)

    def clear(self) -> None:
        """Free the rows of a store that is done with, whatever still refers to it."""
        self.discard_prepared()
        self.catalog, self.tables = Catalog(), {}

    def check_integrity(self) -> None:
        if {id_: table.definition for id_, table in self.tables.items()} != self.catalog.by_id:
            raise AssertionError("the tables are not those of the catalog")
        for table in self.tables.values():
            table.check_integrity()

    def prepare_tables(self, install: Install) -> dict[int, Table]:
        """Make `prepared` what this install needs, and return it."""
        earlier, self.prepared = self.prepared, {}
        tables = self.prepared
        for definition in install.catalog.since(self.catalog).changed:
            table = earlier.get(definition.id)
            if table is None or table.definition is not definition:
                table = self._table_for(definition)
            tables[definition.id] = table
            table.prepare_state(definition)
            for projection in self.catalog.new_projections(definition):
                table.prepare(projection, install.matrices[definition.id, projection.name])
        return tables

    def discard_prepared(self) -> None:
        """Let go of all that was made for an install that will not come."""
        for table in self.prepared.values():
            table.discard_prepared()
        self.prepared, self.restored = {}, {}

    def _table_for(self, definition: TableDefinition) -> Table:
        """The rows that a definition of a later catalog stands for."""
        if self.catalog.replaces_rows(definition):
            if definition.adopted_id in self.tables:
                return self.tables[definition.adopted_id]
            if self.catalog.version or definition.id in self.restored:
                return self.restored[definition.id]
        if definition.id in self.tables:
            return self.tables[definition.id]
        return Table(definition, self.device)

    def _check_restores_are_prepared(self, catalog: Catalog) -> None:
        for table in self.restores(catalog):
            prepared = self.restored.get(table.id)
            if prepared is None or prepared.definition.restored_version != table.restored_version:
                raise FailedPrecondition(f"the restore of {table} was not prepared on this shard")

    def _apply_in_one_batch(self, commit: Commit) -> None:
        with self.device.batch():
            for update in commit.updates:
                self.tables[update.table.id].apply(update, commit.time_ms)

    def _replaced(self, catalog: Catalog) -> list[TableDefinition]:
        changed = catalog.since(self.catalog).changed
        return [table for table in changed if self.catalog.replaces_rows(table)]

    def _install(self, install: Install) -> None:
        change, tables = install.catalog.since(self.catalog), self.prepare_tables(install)
        replaced = [
            id_ for id_, table in tables.items() if self.tables.get(id_, table) is not table
        ]
        lost = {self.tables[id_] for id_ in self.lost}
        for id_ in change.dropped:
            self.detached.add(self.tables.pop(id_))
            self.meter.rows.pop(id_, None)
        self.detached.update(self.tables[id_] for id_ in replaced)
        born_with_rows = (id_ for id_ in tables if id_ not in self.tables and len(tables[id_]))
        self.meter.replaced([*replaced, *born_with_rows])
        gone = {*change.dropped, *replaced}
        self.removal_count += bool(gone)
        self.groups = Groups({k: g for k, g in self.groups.items() if k.table_id not in gone})
        self.lost = (self.lost - gone) | {id_ for id_, table in tables.items() if table in lost}
        if install.lost:
            self.lost.update(tables)
        for definition in change.changed:
            table = self.tables[definition.id] = tables[definition.id]
            table.redefine(definition)
            table.meter = self.meter
            self.detached.discard(table)
        self.catalog, self.prepared, self.restored = install.catalog, {}, {}
