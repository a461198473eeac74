"""Everything that can change a store. These are what the log holds."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from embedserve.core.catalog import Catalog, Matrices
from embedserve.core.tickets import Membership, Ticket
from embedserve.core.updates import Update
from embedserve.engine.ordering.groups import GroupKey, Holder


@dataclass(slots=True)
class Commit:
    """Updates to apply in order, with the writers' and group members' progress that they mean.

    `time_ms` is when the shard accepted them, so that applying them never needs a clock.
    """

    time_ms: int
    updates: Sequence[Update] = ()
    tickets: Sequence[Ticket] = ()
    members: Sequence[Membership] = ()


@dataclass(slots=True)
class Install:
    """A later catalog, with at least the matrices of the projections that are new in it.

    If `lost`, its tables had rows in an earlier run of this in-memory shard.
    """

    catalog: Catalog
    matrices: Matrices
    lost: bool = False


@dataclass(slots=True)
class DropGroup:
    key: GroupKey


@dataclass(slots=True)
class TakeRank:
    key: GroupKey
    rank: int
    holder: Holder


@dataclass(slots=True)
class SetClock:
    """The wall clock has jumped, and the store's clock is now `offset_ms` ahead of it."""

    offset_ms: int


@dataclass(slots=True)
class BeginEpoch:
    """Begins the feed of that table or, with an id of 0, a new epoch of every feed."""

    epoch: int
    table_id: int = 0


Change: TypeAlias = Commit | Install | DropGroup | TakeRank | SetClock | BeginEpoch
