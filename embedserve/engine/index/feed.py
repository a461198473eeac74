"""Which rows of a table have changed since a cursor. Only a table that has had a consumer keeps it.

Every key of every batch takes the next *position*, and its slot is stamped with that. Deleted keys
are numbered in the same way. Both counts follow from the log alone, so a replay repeats them.

- The *journal* holds the slots of the latest positions, so that a poll costs what has changed.
  A cursor from before it *walks* over all stamps instead. Once every cursor would have to, the
  journal is freed, until the next consumer comes.
- The record of deletions is bounded. A cursor from before it needs a reset.
- An *epoch* begins after each start of the shard, before anything changes. Lost power may take the
  end of an epoch, and the next one then uses its numbers again. So a cursor holds only if its epoch
  has lasted, here, at least as far as the cursor has seen.
"""

import secrets
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from embedserve.core.dtypes import INT64, Array, Keys, Positions
from embedserve.core.feed import FeedCursor
from embedserve.core.limits import LEAST_KEPT_DELETIONS
from embedserve.engine.device.host import HostArray
from embedserve.engine.index.key_index import ABSENT, KeyIndex
from embedserve_kernels.cpu.intrinsics import prefetch
from embedserve_kernels.cpu.jit import kernel

_KEPT_EPOCHS = 1_024
_LEAST_JOURNAL = 16_384
# The journal and the deletions grow with the table, so a walk or a reset never costs much more than
# the changes that called for it.
_SLOTS_PER_ENTRY = 8
_EXAMINED_PER_PAGE = 2**18
_DELETIONS_PER_PAGE = 2**15  # each is a probe of the index
_AHEAD = 32  # keys, whose stamps are prefetched
_NONE = np.empty(0, INT64)
_NO_JOURNAL = np.empty(1, np.uint32)  # takes the writes, and is never read


@dataclass
class History:
    """All that is stored of a feed, apart from the stamps. Position 0 is before it began."""

    epochs: list[tuple[int, int]] = field(default_factory=list)  # each with `count` at its start
    position: int = 1
    deletion_count: int = 0
    kept_count: int = 0  # the latest deletions, which are the first so many of `deleted`
    deleted: Keys = field(default_factory=lambda: _NONE)

    @property
    def count(self) -> int:
        return self.position + self.deletion_count

    def begin_epoch(self, epoch: int) -> None:
        self.epochs = [*self.epochs[1 - _KEPT_EPOCHS :], (epoch, self.count)]

    def has(self, cursor: FeedCursor, *, same_epoch: bool) -> bool:
        """Whether all that the cursor has seen is still here, and all deletions since."""
        end = self.count
        for epoch, start in reversed(self.epochs[-1:] if same_epoch else self.epochs):
            if epoch == cursor.epoch:
                return (
                    cursor.seen <= end
                    and cursor.position <= self.position
                    and 0 <= self.deletion_count - cursor.deletion <= self.kept_count
                )
            end = start
        return False

    def deleted_from(self, deletion: int, at_most: int) -> Keys:
        start = self.kept_count - (self.deletion_count - deletion)
        return self.deleted[start : min(start + at_most, self.kept_count)]

    def note_deleted(self, keys: Keys, at_least: int) -> None:
        """Keeps at least so many. It never writes over an entry, so a checkpoint need copy none."""
        self.deletion_count += len(keys)
        if self.kept_count + len(keys) > len(self.deleted):
            keys = np.concatenate([self.deleted[: self.kept_count], keys])[-at_least:]
            self.deleted, self.kept_count = np.empty(2 * len(keys), INT64), 0
        self.deleted[self.kept_count : self.kept_count + len(keys)] = keys
        self.kept_count += len(keys)


class Found(NamedTuple):
    """The distinct `slots` of rows to send, keys that have no row now, and where to go on."""

    slots: Positions
    deleted: Keys
    cursor: FeedCursor


class Feed:
    def __init__(self, index: KeyIndex, history: History) -> None:
        self._index, self._stamps = index, HostArray(INT64)
        # A restart or a compaction gives rows other slots, and a walk must then begin again.
        self._layout = secrets.randbits(32)
        self.adopt(history)
        self.grow(index.slot_capacity)

    @property
    def size_bytes(self) -> int:
        return 8 * self._index.slot_count + self._journal.nbytes + self.history.deleted.nbytes

    def adopt(self, history: History) -> None:
        self.history = history
        self._journal: Array = _NO_JOURNAL  # a ring, by position
        self._journal_start = self._served_at = 0

    def grow(self, slot_count: int) -> None:
        self._stamps.grow(slot_count)

    def note_written(self, slots: Positions) -> None:
        """`slots` has one for each key of a batch, in its order."""
        _stamp(slots, self.history.position, self._stamps.array, self._journal)
        self.history.position += len(slots)
        if self.history.position - self._served_at > len(self._journal):
            self._journal = _NO_JOURNAL

    def note_deleted(self, slots: Positions) -> None:
        """They have just been freed."""
        self._stamps.array[slots] = 0
        at_least = max(LEAST_KEPT_DELETIONS, self._index.slot_count // _SLOTS_PER_ENTRY)
        self.history.note_deleted(self._index.keys_at(slots), at_least)

    def stamps(self, slots: Positions) -> Array:
        return self._stamps.array.take(slots)

    def load(self, slots: Positions, stamps: Array) -> None:
        self._stamps.array[slots] = stamps

    def written_before(self, position: int, start: int, end: int) -> Keys:
        """Of the rows in that range of slots."""
        slots = self._index.live_between(start, end)
        return self._index.keys_at(slots[self.stamps(slots) < position])

    def first_cursor(self) -> FeedCursor:
        """For a consumer that has nothing: it walks over every row."""
        history = self.history
        return FeedCursor(position=history.position, deletion=history.deletion_count, slot=1)

    def has_news(self, cursor: FeedCursor) -> bool:
        """A new epoch is news too, or an idle consumer's would come to be forgotten."""
        now = self.history.epochs[-1][0], self.history.position, self.history.deletion_count
        return bool(cursor.slot) or (cursor.epoch, cursor.position, cursor.deletion) != now

    def find(self, cursor: FeedCursor, size_bytes: int, row_bytes: int) -> Found:
        """A page of changes after a cursor that the history `has`. `row_bytes` includes the key.

        A row comes at its last write only. But one that has been written again beyond the cursor's
        `goal` comes at once, since the consumer must have nothing older when it reaches that.
        """
        history, goal = self.history, cursor.goal or self.history.position
        created, deleted, cursor = self._deletions(cursor, goal, size_bytes // 2, row_bytes)
        self._keep_journal()
        oldest = max(self._journal_start, history.position - len(self._journal))
        if not cursor.slot and cursor.position < oldest:
            cursor = cursor._replace(position=history.position, since=cursor.position, slot=1)
        room = max(1, (size_bytes - deleted.nbytes) // row_bytes - len(created))
        slots, cursor = self._walk(cursor, room) if cursor.slot else self._poll(cursor, goal, room)
        has_all_deletions = cursor.deletion == history.deletion_count
        if has_all_deletions and not cursor.slot and cursor.position >= goal:
            cursor = cursor._replace(goal=0)
        cursor = cursor._replace(epoch=history.epochs[-1][0], seen=history.count)
        return Found(_distinct(np.concatenate([slots, created])), deleted, cursor)

    def _keep_journal(self) -> None:
        self._served_at = self.history.position
        wanted = max(_LEAST_JOURNAL, self._index.slot_count // _SLOTS_PER_ENTRY)
        if wanted > len(self._journal):
            self._journal = np.empty(1 << (wanted - 1).bit_length(), np.uint32)
            self._journal_start = self.history.position

    def _deletions(self, cursor: FeedCursor, goal: int, size_bytes: int, row_bytes: int) -> Found:
        """Its slots are of the keys that were deleted, and then written again beyond the goal."""
        keys = self.history.deleted_from(cursor.deletion, _DELETIONS_PER_PAGE)
        slots = self._index.find(keys)
        is_created = self.stamps(slots) >= goal
        sizes = np.where(is_created, row_bytes, keys.itemsize).cumsum()
        count = min(len(keys), max(1, int(sizes.searchsorted(size_bytes, "right"))))
        keys, slots, is_created = keys[:count], slots[:count], is_created[:count]
        cursor = cursor._replace(deletion=cursor.deletion + count)
        return Found(slots[is_created], np.unique(keys[slots == ABSENT]), cursor)

    def _poll(self, cursor: FeedCursor, goal: int, at_most: int) -> tuple[Positions, FeedCursor]:
        end = min(self.history.position, cursor.position + _EXAMINED_PER_PAGE)
        positions = np.arange(cursor.position, end)
        slots = self._journal[positions & (len(self._journal) - 1)].astype(INT64)
        stamps = self.stamps(slots)
        (due,) = ((stamps == positions) | (stamps >= goal)).nonzero()
        if len(due) > at_most:
            end = int(positions[due[at_most]])
        return slots[due[:at_most]], cursor._replace(position=end)

    def _walk(self, cursor: FeedCursor, at_most: int) -> tuple[Positions, FeedCursor]:
        start = cursor.slot if cursor.layout == self._layout else 1
        end = start + (_EXAMINED_PER_PAGE if cursor.since else at_most)
        slots = self._index.live_between(start, end)
        slots = slots[self.stamps(slots) >= cursor.since]
        if len(slots) > at_most:
            end = int(slots[at_most])
        if end >= self._index.slot_count:
            return slots, cursor._replace(since=0, slot=0, layout=0)
        return slots[:at_most], cursor._replace(slot=end, layout=self._layout)


def _distinct(slots: Positions) -> Positions:
    """Sorted, which is also the quickest order to gather them in."""
    slots.sort()
    return slots.compress(np.diff(slots, prepend=ABSENT) != 0)


@kernel
def _stamp(slots: Positions, position: int, stamps: Array, journal: Array) -> None:
    for i in range(len(slots)):
        if i + _AHEAD < len(slots):
            prefetch(stamps.ctypes.data + slots[i + _AHEAD] * stamps.itemsize)
        stamps[slots[i]] = position + i
        journal[(position + i) & (len(journal) - 1)] = slots[i]
