"""A shard's part in a change of the catalog: `prepare`, and then `install` or `abort`."""

from contextlib import nullcontext
from typing import TYPE_CHECKING

from embedserve.core.catalog import Catalog, CatalogChange, Matrices
from embedserve.core.errors import FailedPrecondition, Unavailable
from embedserve.engine.changes import Install

if TYPE_CHECKING:
    from embedserve.engine.shard import ShardEngine


class Installer:
    """A `later` catalog comes whole, or as its change to the one that the shard has."""

    def __init__(self, engine: "ShardEngine") -> None:
        self._engine, self._store = engine, engine.store
        self._latest = Catalog()  # that `_whole` made, since `install` needs it again

    def prepare(
        self, later: Catalog | CatalogChange, matrices: Matrices, snapshot: str | None
    ) -> None:
        """Do the slow or fallible part of an install, while serving the present catalog.

        `install` or `abort` must follow, also if this raises.
        """
        engine = self._engine
        with engine.lock:
            if later.version <= self._store.catalog.version:
                raise Unavailable("the catalog has changed meanwhile")
            catalog = self._whole(later)
            self.abort()
            engine.sequencer.switching = self._check_modes(catalog)
        if snapshot:
            engine.stored.prepare_restore(snapshot, catalog, engine.step, engine.memory.check_rows)
        with engine.lock:
            engine.memory.check_projections(matrices)
            engine.memory.check_states(catalog)
            tables = self._store.prepare_tables(Install(catalog, matrices))
            sizes = {t: t.next_state.size_bytes for t in tables.values() if t.next_state}
            if sizes and not engine.memory.has_room_briefly(sum(sizes.values())):
                sizes = {}  # then pushes map the new states, once the present ones have gone
        for table in sizes:
            while not engine.step(table.touch_next_state):
                pass
        for table_id in {table_id for table_id, _ in matrices}:
            while not engine.step(tables[table_id].build):
                pass

    def install(self, later: Catalog | CatalogChange, matrices: Matrices, lost: bool) -> None:
        """Switch to a later catalog, durably. If `lost`, its tables had rows here that are gone."""
        engine, storage = self._engine, self._engine.storage
        change = later.since(self._store.catalog) if isinstance(later, Catalog) else later
        with storage.room_to_drop(engine.step) if storage and change.dropped else nullcontext():
            with engine.lock:
                if later.version > self._store.catalog.version:
                    self._switch_to(self._whole(later), matrices, lost)
            engine.sync()

    def abort(self) -> None:
        """Undo `prepare`, once it is sure that shard 0 has not installed that catalog."""
        engine = self._engine
        with engine.lock:
            self._store.discard_prepared()
            engine.sequencer.switching = frozenset()
            if engine.storage:
                engine.storage.discard_restore()

    def _switch_to(self, catalog: Catalog, matrices: Matrices, lost: bool) -> None:
        engine, store = self._engine, self._store
        if engine.settings.shard == 0:  # it decides, and may have restarted since `prepare`
            self._check_modes(catalog)
        changed = catalog.since(store.catalog).changed
        engine.commit(Install(catalog, matrices, lost))
        engine.sequencer.switching = frozenset()
        engine.sequencer.release_orphans()
        engine.upkeep.adopt(store.tables[table.id] for table in changed)

    def _whole(self, later: Catalog | CatalogChange) -> Catalog:
        if isinstance(later, Catalog):
            return later
        if later.base_version != self._store.catalog.version:
            raise Unavailable(f"catalog {later.base_version} has not reached this shard yet")
        if self._latest.made_from(later.base_version) != later:
            self._latest = self._store.catalog.after(later)
        return self._latest

    def _check_modes(self, later: Catalog) -> frozenset[int]:
        """The ids of the tables that switch mode and keep their rows. None may have a group."""
        present = self._store.catalog
        switching = {
            table.id: table
            for table in later.since(present).changed
            if not present.replaces_rows(table)
            and table.deterministic != present.by_id.get(table.id, table).deterministic
        }
        for table_id, name in self._store.groups:
            if table := switching.get(table_id):
                raise FailedPrecondition(
                    f"{table} cannot switch mode while group {name!r} is open on it"
                )
        return frozenset(switching)
