"""What the ranks of one deterministic step must agree on: its tables, and each table's rate.

Every shard gets every rank's tables and rates, so all of them refuse a step, or none does.
"""

from collections.abc import Sequence
from dataclasses import replace

from embedserve.core.catalog import Catalog
from embedserve.core.errors import FailedPrecondition, InvalidArgument
from embedserve.core.updates import Operation, Update
from embedserve.engine.ordering.waiting import Held


def agreed_updates(step: Sequence[Held], catalog: Catalog) -> list[Update]:
    """The updates of all ranks, in order. A table's gradients then all have the same `lr`."""
    first = step[0].member
    if first.rank == step[-1].member.rank:
        return [update for held in step for update in held.push.updates]
    ids = [table.id for table in first.tables]
    earliest: dict[int, tuple[int, Update]] = {}  # by table id, with its rank
    updates = []
    for held in step:
        member = held.member
        if [table.id for table in member.tables] != ids:
            raise FailedPrecondition(
                f"{member} has other tables than rank {first.rank}; give every rank the same"
            )
        for update in held.push.updates:
            rank, other = member.rank, update
            if update.operation is Operation.GRADIENTS:
                rank, other = earliest.setdefault(update.table.id, (rank, update))
            if update.lr == other.lr:
                updates.append(update)
                continue
            own = catalog.by_id[update.table.id].check_has_optimizer().lr
            mine, theirs = (own if each.lr is None else each.lr for each in (update, other))
            if mine != theirs:
                raise InvalidArgument(
                    f"{update.table}: in step {member.step} of group {member.group!r}, rank {rank} "
                    f"has lr {theirs} and rank {member.rank} has lr {mine}; a step has one rate"
                )
            updates.append(replace(update, lr=other.lr))
    return updates
