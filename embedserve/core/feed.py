"""What the change feed gives, and the cursors that say how far a consumer has got."""

import base64
import struct
import zlib
from dataclasses import dataclass
from typing import NamedTuple

from embedserve.core.definition import TableRef
from embedserve.core.dtypes import Array, Keys
from embedserve.core.errors import InvalidArgument

# Joins the shards' cursors into a table's.
CURSOR_SEPARATOR = "."
_FIELDS = struct.Struct("<7Q2I")
_CHECKSUM = struct.Struct("<I")


@dataclass(frozen=True, eq=False)
class Change:
    """Apply it in this order: forget all rows if `reset`, remove `deleted`, then write `rows`.

    `keys` is (n,), without repeats, and `rows` is (n, dim). `deleted` may name keys that came and
    went unseen. `cursor` continues from here.
    """

    reset: bool
    keys: Keys
    rows: Array
    deleted: Keys
    cursor: str


class FeedRequest(NamedTuple):
    """One table's part of a request. `TableCursor` in changes.proto explains the fields."""

    table: TableRef
    cursor: str = ""
    projection: str = ""
    restored_version: int | None = None
    same_epoch: bool = False


class FeedPage(NamedTuple):
    """The answer to a `FeedRequest`. Without a `change`, its cursor stays as it is."""

    change: Change | None
    caught_up: bool


class FeedCursor(NamedTuple):
    """A consumer's place in one shard's feed, whose module explains these terms."""

    epoch: int = 0
    seen: int = 0  # the feed's count when the consumer was last served
    projection: int = 0  # stands for its name and its version
    position: int = 0  # of the first write that it may lack, apart from those of its walk
    deletion: int = 0  # the number of the first deletion that it lacks
    goal: int = 0  # the position at which it has caught up, or 0 once it has
    since: int = 0  # a walk is for the rows with this stamp or a later one
    slot: int = 0  # at which the walk goes on, or 0 if there is none
    layout: int = 0

    def __str__(self) -> str:
        fields = _FIELDS.pack(*self)
        return base64.urlsafe_b64encode(fields + _CHECKSUM.pack(zlib.crc32(fields))).decode()

    @classmethod
    def parse(cls, text: str) -> "FeedCursor":
        """The checksum keeps a damaged cursor from skipping changes in silence."""
        try:
            cursor = cls(*_FIELDS.unpack_from(base64.urlsafe_b64decode(text)))
            if str(cursor) == text:
                return cursor
        except (ValueError, struct.error):
            pass
        raise InvalidArgument(f"the cursor is damaged, or is not one from `changes`: {text[:40]!r}")
