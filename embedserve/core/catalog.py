"""All table definitions, as one versioned value. Each change returns the next catalog."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

from embedserve.core.definition import Projection, TableDefinition, TableRef
from embedserve.core.dtypes import Array
from embedserve.core.errors import (
    AlreadyExists,
    NotFound,
    ResourceExhausted,
    StaleTable,
    Unavailable,
)
from embedserve.core.limits import MAX_PROJECTIONS
from embedserve.core.lineage import descended

SHAPE = ("dim", "dtype")
FIXED_SETTINGS = ("dim", "dtype", "key_limit", "initializer", "padding_key")
CHANGEABLE_SETTINGS = ("optimizer", "rounding", "ttl_s", "max_rows", "min_count")

# Projections' matrices, by table id and projection name.
Matrices: TypeAlias = dict[tuple[int, str], Array]


class CatalogChange(NamedTuple):
    """What makes catalog `version` of catalog `base_version`. Its size is not the catalog's."""

    base_version: int
    version: int
    last_id: int
    changed: tuple[TableDefinition, ...] = ()
    dropped: tuple[int, ...] = ()


@dataclass(frozen=True)
class Catalog:
    """Tables and projections take their versions from `version`, and ids from `last_id`."""

    version: int = 0
    tables: tuple[TableDefinition, ...] = ()
    last_id: int = 0

    @cached_property
    def by_id(self) -> dict[int, TableDefinition]:
        return {table.id: table for table in self.tables}

    @cached_property
    def by_name(self) -> dict[str, TableDefinition]:
        return {table.name: table for table in self.tables}

    @property
    def visible(self) -> list[TableDefinition]:
        return [table for table in self.tables if not table.is_hidden]

    def after(self, change: CatalogChange) -> "Catalog":
        """The later catalog. Python's own work here is only for the tables that change."""
        by_id, by_name = self.by_id.copy(), self.by_name.copy()
        for id_ in change.dropped:
            del by_name[by_id.pop(id_).name]
        for table in change.changed:
            if table.id in by_id:
                del by_name[by_id[table.id].name]
        for table in change.changed:
            by_id[table.id] = by_name[table.name] = table
        later = Catalog(change.version, tuple(by_id.values()), change.last_id)
        # These fill the cached properties, and `made_from`. None is a field, so none is stored.
        vars(later).update(by_id=by_id, by_name=by_name, _change=change)
        return later

    def since(self, earlier: "Catalog") -> CatalogChange:
        """The inverse of `after`."""
        if change := self.made_from(earlier.version):
            return change
        known = earlier.by_id
        changed = tuple(t for t in self.tables if known.get(t.id) != t)
        dropped = tuple(sorted(known.keys() - self.by_id.keys()))
        return CatalogChange(earlier.version, self.version, self.last_id, changed, dropped)

    def made_from(self, version: int) -> CatalogChange | None:
        """The change that made this catalog of that one, if a single one did."""
        change: CatalogChange | None = vars(self).get("_change")
        return change if change and change.base_version == version else None

    def replaces_rows(self, later: TableDefinition) -> bool:
        """Whether a later catalog's table has other rows than its id has here."""
        present = self.by_id.get(later.id)
        origin = (present.restored_version, present.adopted_id) if present else (0, 0)
        return origin != (later.restored_version, later.adopted_id)

    def new_projections(self, later: TableDefinition) -> list[Projection]:
        """Those of a later catalog's table that its rows do not have here."""
        source = self.by_id.get(later.adopted_id if self.replaces_rows(later) else later.id)
        return [p for p in later.projections if not source or p not in source.projections]

    def resolve(self, ref: TableRef) -> TableDefinition:
        table = self.by_id.get(ref.id) if ref.id else self.by_name.get(ref.name)
        if table is None:
            if ref.id and ref.name in self.by_name:
                raise NotFound(f"table {ref.name!r} was dropped; a new table has its name")
            raise NotFound(f"there is no table {ref.name or ref.id!r}")
        if ref.version in (0, table.version):
            return table
        if ref.version < table.version:
            raise StaleTable(f"{table} is at version {table.version}, not {ref.version}")
        raise Unavailable(f"version {ref.version} of {table} has not arrived here yet")

    def create(self, table: TableDefinition) -> "Catalog":
        if table.name in self.by_name:
            raise AlreadyExists(f"{table} already exists")
        return self.with_tables([replace(table, id=self.last_id + 1)])

    def alter(self, table: TableDefinition, **changes: Any) -> "Catalog":
        return self.with_tables([replace(table, **changes)])

    def drop(self, table: TableDefinition) -> "Catalog":
        return self.with_tables([], dropped=[table.id])

    def rename(self, table: TableDefinition, name: str, *, replacing: bool) -> "Catalog":
        """A replaced table of the same shape keeps its id, for its readers' sake."""
        present = self.by_name.get(name)
        if present is None or present.id == table.id:
            return self.alter(table, name=name)
        if not replacing:
            raise AlreadyExists(f"{present} already exists")
        if differences(present, table, SHAPE):
            renamed = descended(replace(table, name=name), present, table)
            return self.with_tables([renamed], dropped=[present.id])
        successor = self.successor(present, table, (*table.projections, *present.projections))
        return self.with_tables([successor], dropped=[table.id])

    def successor(
        self, present: TableDefinition, table: TableDefinition, projections: Iterable[Projection]
    ) -> TableDefinition:
        """`table` under the name and id of `present`. Of namesake projections, the last wins."""
        version, by_name = self.version + 1, {p.name: p for p in projections}
        successor = replace(
            table,
            name=present.name,
            id=present.id,
            adopted_id=table.id,
            restored_version=version,
            projections=tuple(replace(p, version=version) for p in by_name.values()),
        )
        return descended(successor, present, table)

    def set_projection(self, table: TableDefinition, name: str, dim: int) -> "Catalog":
        others = [projection for projection in table.projections if projection.name != name]
        if len(others) >= MAX_PROJECTIONS:
            raise ResourceExhausted(
                f"{table} has {MAX_PROJECTIONS} projections, the limit", limit="projections"
            )
        return self.alter(table, projections=(*others, Projection(name, dim, self.version + 1)))

    def drop_projection(self, table: TableDefinition, name: str) -> "Catalog":
        dropped = table.projection(name)
        return self.alter(table, projections=tuple(p for p in table.projections if p != dropped))

    def restore(self, saved: Iterable[TableDefinition]) -> "Catalog":
        """Put `saved` definitions in the place of their namesakes.

        A table that is still the one saved keeps its id, so that readers' handles go on working.
        """
        version, last_id = self.version + 1, self.last_id
        restored, dropped = [], []
        for table in saved:
            present = self.by_name.get(table.name)
            forebears = (table, present) if present else (table,)
            if present is None or present.id != table.id or differences(present, table, SHAPE):
                dropped += [present.id] if present else []
                last_id += 1
                table = replace(table, id=last_id)
            projections = tuple(replace(p, version=version) for p in table.projections)
            table = replace(table, restored_version=version, adopted_id=0, projections=projections)
            restored.append(descended(table, *forebears))
        return self.with_tables(restored, dropped)

    def with_tables(
        self, changed: Iterable[TableDefinition], dropped: Iterable[int] = ()
    ) -> "Catalog":
        """The next catalog. A table that is dropped takes its kept versions with it."""
        version, gone = self.version + 1, set(dropped)
        if gone:
            gone |= {
                table.id for table in self.tables if table.kept and table.kept.table_id in gone
            }
        tables = tuple(replace(table, version=version) for table in changed)
        last_id = max([self.last_id, *(table.id for table in tables)])
        return self.after(
            CatalogChange(self.version, version, last_id, tables, tuple(sorted(gone)))
        )


def differences(
    present: TableDefinition, wanted: TableDefinition, settings: Iterable[str] = FIXED_SETTINGS
) -> list[str]:
    """In words, where `present` departs from `wanted`."""
    return [
        f"{setting} is {getattr(present, setting)}, not {getattr(wanted, setting)}"
        for setting in settings
        if getattr(present, setting) != getattr(wanted, setting)
    ]
