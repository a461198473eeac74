"""How far a follower has copied each of its tables. It does no I/O.

A table has no cursor at first. A reset's first page makes it *resetting*: rows are written over
those that it has, and those that did not come are deleted once it has caught up. From then on its
cursor may be saved.

A cursor is *behind* if the table may hold rows from after it: it was saved earlier, or a page was
only partly written. The primary may have lost just those rows, with its power, and could not tell
from the cursor. So such a cursor is good only while the primary's shards have not restarted.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from embedserve.core.definition import TableDefinition
from embedserve.core.feed import Change, FeedPage, FeedRequest


class Copy(NamedTuple):
    """What the follower's shards must do to one table. Without a `change`, a reset just ends."""

    target: TableDefinition
    change: Change | None
    ends_reset: bool


@dataclass
class _Place:
    cursor: str = ""
    is_behind: bool = False
    is_resetting: bool = False


def name_of(target: TableDefinition) -> str:
    """Stands for the table's rows, and not just its id, which other rows may take over."""
    return f"{target.id}:{target.adopted_id}"


class Progress:
    def __init__(self, saved: Mapping[str, str]) -> None:
        self._places = {name: _Place(cursor, is_behind=True) for name, cursor in saved.items()}

    def request(self, table: TableDefinition, target: TableDefinition) -> FeedRequest:
        place, ref = self._place(target), table.ref._replace(version=0)
        return FeedRequest(ref, place.cursor, "", table.restored_version, place.is_behind)

    def begin(self, targets: Iterable[TableDefinition], pages: Sequence[FeedPage]) -> list[Copy]:
        """What to write for the answers to `request`. Call `finish` once all is written."""
        copies = []
        for target, (change, caught_up) in zip(targets, pages, strict=True):
            place = self._place(target)
            if change and change.reset:
                place.cursor, place.is_resetting = "", True
            ends_reset = place.is_resetting and caught_up
            if change or ends_reset:
                place.is_behind = True
                copies.append(Copy(target, change, ends_reset))
            elif caught_up:
                place.is_behind = False  # the primary has nothing after the cursor
        return copies

    def finish(self, copies: Iterable[Copy]) -> None:
        for target, change, ends_reset in copies:
            place = self._place(target)
            place.cursor = change.cursor if change else place.cursor
            place.is_behind = False
            place.is_resetting &= not ends_reset

    def keep_only(self, tables: Iterable[TableDefinition]) -> None:
        """Forget all others. One that has taken over a target's rows takes over its cursor."""
        by_id = {int(name.partition(":")[0]): place for name, place in self._places.items()}
        self._places = {
            name_of(table): place
            for table in tables
            if (place := self._places.get(name_of(table)) or by_id.get(table.adopted_id))
        }

    def to_save(self) -> dict[str, str]:
        places = self._places.items()
        return {name: each.cursor for name, each in places if each.cursor and not each.is_resetting}

    def _place(self, target: TableDefinition) -> _Place:
        return self._places.setdefault(name_of(target), _Place())
