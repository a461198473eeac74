"""Publishing a model: its staged tables take the live names in one change of the catalog.

Invariants:
- A live table keeps its id through every publish and rollback, so that handles on it go on working.
- The rows that a publish replaces stay in a hidden table, whose `kept` says where they belong.
- All of a publish's kept tables are let go together, so a rollback brings back a whole version.

Each function returns the next catalog, and leaves the present one as it is.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from embedserve.core.catalog import SHAPE, Catalog, differences
from embedserve.core.definition import HIDDEN, Kept, TableDefinition, TableRef
from embedserve.core.errors import FailedPrecondition, InvalidArgument, NotFound, ResourceExhausted
from embedserve.core.limits import MAX_KEPT_VERSIONS, MAX_PROJECTIONS
from embedserve.core.scalars import as_integer, as_name


@dataclass(frozen=True)
class Model:
    """`earlier_versions` are those that rollbacks would bring back, the next one first.

    Version 0 stands for the rows that its tables had before they were first published.
    """

    name: str
    version: int
    tables: list[str]
    earlier_versions: list[int]


def as_keep(keep: object) -> int:
    return as_integer(keep, "keep", 0, MAX_KEPT_VERSIONS)


def checked_staging(staged_by_live: object) -> dict[str, str]:
    if not isinstance(staged_by_live, Mapping) or not staged_by_live:
        raise InvalidArgument(
            f"tables must map each live name to its staged table's name; got {staged_by_live!r}"
        )
    seen: set[str] = set()
    for name in (*staged_by_live, *staged_by_live.values()):
        if as_name(name, "a table's name") in seen:
            raise InvalidArgument(f"table {name!r} is named twice in one publish")
        seen.add(name)
    return dict(staged_by_live)


def publish(
    catalog: Catalog, model: str, staged_by_live: Mapping[str, str], keep: int, *, same_shape: bool
) -> Catalog:
    version, last_id = catalog.version + 1, catalog.last_id
    changed, dropped, replaced, created = [], [], [], []
    for name, staged_name in staged_by_live.items():
        staged = catalog.resolve(TableRef(staged_name))
        staged = replace(staged, model=model, published_version=version)
        live = catalog.by_name.get(name)
        dropped.append(staged.id)
        if live is None:
            last_id += 1
            live = replace(staged, name=name, id=last_id)
            created.append(last_id)
        else:
            # Rankers that pad their bags would silently get other sums and means.
            settings = SHAPE if live.padding_key is None else (*SHAPE, "padding_key")
            if same_shape and (different := differences(staged, live, settings)):
                raise FailedPrecondition(
                    f"{staged} cannot replace {live}: its {' and its '.join(different)}. "
                    "Pass same_shape=False if the readers are ready for that"
                )
            replaced.append(live)
        changed.append(_successor(catalog, live, staged))
    for live in replaced if keep else ():
        last_id += 1
        listed = tuple(created) if live is replaced[0] else ()
        kept = Kept(live.id, model, version, live.name, len(replaced), listed)
        changed.append(_hidden(live, last_id, kept))
    earlier_count = keep - any(table.kept for table in changed)
    return catalog.with_tables(changed, dropped + _beyond(catalog, model, earlier_count))


def rollback(catalog: Catalog, model: str) -> Catalog:
    """Undo the model's last publish. The rows that it brought are dropped."""
    live, kept = _live_tables(catalog, model), _kept_tables(catalog, model)
    version = max((table.published_version for table in live), default=0)
    if not kept or version > max(kept):
        raise FailedPrecondition(f"model {model!r} has no earlier version kept")
    version = max(kept)
    marks = [table.kept for table in kept[version] if table.kept]
    if len(marks) < marks[0].count:
        raise FailedPrecondition(f"a table of {model!r} has been dropped since it was published")
    returning = [catalog.by_id[mark.table_id] for mark in marks]
    created = [catalog.by_id[i] for mark in marks for i in mark.created if i in catalog.by_id]
    for table in (*returning, *created):
        if (table.model, table.published_version) != (model, version):
            raise FailedPrecondition(f"{table} has been replaced since {model!r} was published")
    changed = []
    for present, earlier, mark in zip(returning, kept[version], marks, strict=True):
        if present.name != mark.name:
            raise FailedPrecondition(f"{present} was published as {mark.name!r}; rename it back")
        changed.append(_successor(catalog, present, replace(earlier, kept=None), strict=False))
    return catalog.with_tables(changed, [table.id for table in (*kept[version], *created)])


def prune(catalog: Catalog, model: str, keep: int) -> Catalog:
    """Let go of all but the `keep` latest of the model's earlier versions."""
    _live_tables(catalog, model)
    dropped = _beyond(catalog, model, keep)
    return catalog.with_tables([], dropped) if dropped else catalog


def models(catalog: Catalog) -> list[Model]:
    live: dict[str, list[TableDefinition]] = {}
    for table in catalog.visible:
        if table.model:
            live.setdefault(table.model, []).append(table)
    return [_describe(catalog, name, live[name]) for name in sorted(live)]


def _describe(catalog: Catalog, model: str, live: list[TableDefinition]) -> Model:
    kept = _kept_tables(catalog, model)
    return Model(
        model,
        max(table.published_version for table in live),
        sorted(table.name for table in live),
        [max(t.published_version for t in kept[each]) for each in sorted(kept, reverse=True)],
    )


def _hidden(live: TableDefinition, id_: int, kept: Kept) -> TableDefinition:
    name = f"{HIDDEN}{id_}"
    return replace(live, name=name, id=id_, adopted_id=live.id, former_ids=(), kept=kept)


def _successor(
    catalog: Catalog, live: TableDefinition, table: TableDefinition, *, strict: bool = True
) -> TableDefinition:
    """It has its own projections, and those of `live`. Unless `strict`, only those that fit."""
    own = {projection.name for projection in table.projections}
    inherited = [projection for projection in live.projections if projection.name not in own]
    if inherited and (live.dim != table.dim or table.dtype == "int32"):
        if strict:
            raise FailedPrecondition(
                f"the projection {inherited[0].name!r} of {live} does not fit {table}; give that "
                "table its own projection of this name, or drop the live one"
            )
        inherited = []
    if len(own) + len(inherited) > MAX_PROJECTIONS:
        raise ResourceExhausted(
            f"{live} would have more than {MAX_PROJECTIONS} projections", limit="projections"
        )
    return catalog.successor(live, table, (*inherited, *table.projections))


def _live_tables(catalog: Catalog, model: str) -> list[TableDefinition]:
    live = [table for table in catalog.visible if table.model == model]
    if not live and not _kept_tables(catalog, model):
        raise NotFound(f"there is no model {model!r}")
    return live


def _kept_tables(catalog: Catalog, model: str) -> dict[int, list[TableDefinition]]:
    """By the version that replaced them."""
    kept: dict[int, list[TableDefinition]] = {}
    for table in catalog.tables:
        if table.kept and table.kept.model == model:
            kept.setdefault(table.kept.replaced_by, []).append(table)
    return kept


def _beyond(catalog: Catalog, model: str, count: int) -> list[int]:
    """The ids of the model's kept tables, but for those of its `count` latest versions."""
    kept = _kept_tables(catalog, model)
    return [table.id for version in sorted(kept, reverse=True)[count:] for table in kept[version]]
