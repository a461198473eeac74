"""How a follower's catalog comes to equal its primary's. No function here changes its arguments.

A followed table has the primary's definition, with its id and its versions, so that a client's
handles work on any server. Only `adopted_id`, and the catalog's own version, are the follower's.

Each of the primary's tables is copied into a *target*:
- the follower's table of that id, if it stands for the same rows;
- else the follower's copy of the staged table whose rows the primary has published;
- else a hidden *stage*, since the table is new or its rows have been replaced.

Once all targets have caught up, one change of the catalog puts them in place. So the tables that a
reader sees are always some of those that the primary had at one moment, and none is half filled.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeAlias

from embedserve.core.catalog import Catalog, CatalogChange, Matrices, differences
from embedserve.core.definition import HIDDEN, TableDefinition

# By the id of the primary's table.
Targets: TypeAlias = dict[int, TableDefinition]

# No primary's ids come near. The catalog's version goes into a stage's id, so that none repeats.
_FIRST_STAGE_ID = 2**62
_STAGES_PER_VERSION = 2**20


def stage(local: Catalog, wanted: Sequence[TableDefinition]) -> tuple[Catalog, Targets]:
    """A catalog with a target for each wanted table, and no other stage. It may be `local`."""
    targets: Targets = {}
    new: list[TableDefinition] = []
    for table in wanted:
        if (target := _target_in(local, table)) is None:
            id_ = _FIRST_STAGE_ID + local.version * _STAGES_PER_VERSION + len(new)
            new.append(target := _new_stage(table, id_))
        targets[table.id] = target
    in_use = {target.id for target in targets.values()}
    return _after(local, new, [id_ for id_ in stage_ids(local) if id_ not in in_use]), targets


def switch(local: Catalog, wanted: Sequence[TableDefinition], targets: Targets) -> Catalog:
    """The catalog of the wanted tables alone, with their targets' rows. It may be `local`."""
    changed = []
    for table in wanted:
        target = targets[table.id]
        adopted_id = target.adopted_id if target.id == table.id else target.id
        if (mirrored := replace(table, adopted_id=adopted_id)) != local.by_id.get(table.id):
            changed.append(mirrored)
    return _after(local, changed, [table.id for table in local.tables if table.id not in targets])


def without_forked_projections(
    local: Catalog, own: Matrices, wanted: Sequence[TableDefinition], theirs: Matrices
) -> Catalog:
    """Without those that have the primary's version, but another matrix. It may be `local`."""
    changed = []
    for table in wanted:
        if present := local.by_id.get(table.id):
            forked = [
                each
                for each in {*table.projections} & {*present.projections}
                if own[table.id, each.name].tobytes() != theirs[table.id, each.name].tobytes()
            ]
            if forked:
                kept = tuple(each for each in present.projections if each not in forked)
                changed.append(replace(present, projections=kept))
    return _after(local, changed, [])


def stage_ids(catalog: Catalog) -> list[int]:
    return [table.id for table in catalog.tables if table.id >= _FIRST_STAGE_ID]


def _target_in(local: Catalog, table: TableDefinition) -> TableDefinition | None:
    live, staged = local.by_id.get(table.id), local.by_id.get(table.adopted_id)
    candidates = (
        live if live and live.restored_version == table.restored_version else None,
        # A primary that is itself a follower has adopted its own stages, whose ids are like ours.
        staged if staged and not staged.is_hidden else None,
        local.by_name.get(f"{HIDDEN}{table.id}"),
    )
    return next((each for each in candidates if each and _can_hold(each, table)), None)


def _can_hold(target: TableDefinition, table: TableDefinition) -> bool:
    layouts = {(each.evicts, bool(each.min_count)) for each in (target, table)}
    return len(layouts) == 1 and not differences(target, table)


def _new_stage(table: TableDefinition, id_: int) -> TableDefinition:
    name = f"{HIDDEN}{table.id}"
    return replace(table, name=name, id=id_, projections=(), restored_version=0, adopted_id=0)


def _after(local: Catalog, changed: Sequence[TableDefinition], dropped: Sequence[int]) -> Catalog:
    """Its version and its last id are high enough for it to go on as a primary's."""
    if not (changed or dropped):
        return local
    version = max([local.version + 1, *(table.version for table in changed)])
    last_id = max([local.last_id, *(table.id for table in changed if not table.is_hidden)])
    change = CatalogChange(local.version, version, last_id, tuple(changed), tuple(dropped))
    return local.after(change)
