"""All that one shard knows. Live requests and log replay change it through the same `apply`."""

from embedserve.core.catalog import Catalog, Matrices
from embedserve.core.definition import TableDefinition
from embedserve.core.errors import DataLoss, FailedPrecondition
from embedserve.core.updates import REMOVALS
from embedserve.engine.changes import Change, Commit, DropGroup, Install
from embedserve.engine.device.interface import Device
from embedserve.engine.meter import Meter
from embedserve.engine.ordering.dedup import DedupTable
from embedserve.engine.ordering.groups import Groups
from embedserve.engine.table.table import Table


class Store:
    def __init__(self, device: Device) -> None:
        self.device = device
        self.meter = Meter()
        self.catalog = Catalog()
        self.tables: dict[int, Table] = {}
        self.dedup = DedupTable()
        self.groups = Groups()
        # Ids of the tables whose rows went with an earlier run of an in-memory shard.
        self.lost: set[int] = set()
        # By id, the tables that an install will put in place for the definitions it restores.
        self.restored: dict[int, Table] = {}

    def table(self, definition: TableDefinition) -> Table:
        if definition.id in self.lost:
            raise DataLoss(
                f"{definition} lost rows when an in-memory shard restarted; drop it and start anew"
            )
        return self.tables[definition.id]

    def measure_with(self, meter: Meter) -> None:
        self.meter = meter
        meter.keep_only(self.tables)
        for table in self.tables.values():
            table.meter = meter

    def matrices(self) -> Matrices:
        return {
            (table.id, projection.name): self.tables[table.id].matrix(projection)
            for table in self.catalog.tables
            for projection in table.projections
        }

    def restores(self, catalog: Catalog) -> list[TableDefinition]:
        """The tables of a later catalog whose rows must be in `restored` before it is installed."""
        return [t for t in self._replaced(catalog) if t.adopted_id not in self.tables]

    def reserve(self, change: Change) -> None:
        """Take the memory that `change` needs, so that once it is logged it can be applied."""
        if isinstance(change, Commit):
            new_keys: dict[int, int] = {}
            for update in change.updates:
                table = self.table(update.table)
                if update.operation not in REMOVALS:
                    pending = new_keys.get(update.table.id, 0)
                    new_keys[update.table.id] = table.reserve_for(update.keys, pending)
        elif isinstance(change, Install):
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
                for ticket in change.tickets:
                    self.dedup.record(ticket)
                for member in change.members:
                    self.groups.record(member)
            case Install():
                self._install(change)
            case DropGroup():
                self.groups.pop(change.key, None)

    def check_integrity(self) -> None:
        if {id_: table.definition for id_, table in self.tables.items()} != self.catalog.by_id:
            raise AssertionError("the tables are not those of the catalog")
        for table in self.tables.values():
            table.check_integrity()

    def prepare_tables(self, install: Install) -> dict[int, Table]:
        """The tables of the later catalog, by id, with their new projections begun."""
        tables = dict(self.tables)
        for definition in self._replaced(install.catalog):
            if definition.adopted_id in self.tables:
                tables[definition.id] = self.tables[definition.adopted_id]
            elif self.catalog.version or definition.id in self.restored:
                tables[definition.id] = self.restored[definition.id]
        for definition in install.catalog.tables:
            if definition.id not in tables:
                tables[definition.id] = Table(definition, self.device)
            for projection in definition.projections:
                if projection.version > self.catalog.version:
                    matrix = install.matrices[definition.id, projection.name]
                    tables[definition.id].prepare(projection, matrix)
        return {id_: tables[id_] for id_ in install.catalog.by_id}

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
        return [t for t in catalog.tables if t.restored_version > self.catalog.version]

    def _install(self, install: Install) -> None:
        tables = self.prepare_tables(install)
        for definition in install.catalog.tables:
            tables[definition.id].redefine(definition)
        kept = {id_ for id_, table in tables.items() if self.tables.get(id_) is table}
        self.groups = Groups({k: group for k, group in self.groups.items() if k.table_id in kept})
        lost = [self.tables[id_] for id_ in self.lost]
        self.lost = {id_ for id_, table in tables.items() if table in lost}
        self.catalog, self.tables, self.restored = install.catalog, tables, {}
        self.measure_with(self.meter)
