"""A shard's answers to the consumers of its tables' changes. It keeps nothing for any consumer."""

import secrets
import zlib
from collections.abc import Callable, Sequence

from embedserve.core.definition import TableDefinition
from embedserve.core.feed import Change, FeedCursor, FeedPage, FeedRequest
from embedserve.engine.changes import BeginEpoch
from embedserve.engine.index.feed import Feed
from embedserve.engine.store import Store
from embedserve.engine.table.table import Table

_TABLE_BYTES = 256  # of a table's cursor and other fields in a reply


class Feeds:
    """Call it under the shard's lock."""

    def __init__(self, store: Store, commit: Callable[[BeginEpoch], None]) -> None:
        self._store, self._commit = store, commit
        # Until a change or a consumer calls for it, so that a start writes nothing.
        self.owes_epoch = bool(store.feeds())

    def begin_epoch(self) -> None:
        if self.owes_epoch:
            self._commit(BeginEpoch(secrets.randbits(63)))
            self.owes_epoch = False

    def feed_of(self, table: Table) -> Feed:
        """It begins with the first consumer."""
        self.begin_epoch()
        if table.slots.feed is None:
            self._commit(BeginEpoch(secrets.randbits(63), table.definition.id))
        return table.slots.keep_feed()

    def have_news(self, requests: Sequence[FeedRequest]) -> bool:
        return any(self._has_news(*self._locate(request)) for request in requests)

    def pages(
        self, requests: Sequence[FeedRequest], size_bytes: int, *, resume: bool
    ) -> list[FeedPage]:
        """One for each request, in new arrays. Those that have news share `size_bytes`."""
        located = list(map(self._locate, requests))
        has_news = [self._has_news(*each) for each in located]
        share_bytes = size_bytes // max(1, sum(has_news)) - _TABLE_BYTES
        return [
            self._page(table, request.projection, cursor, share_bytes, resume)
            if is_due
            else FeedPage(None, caught_up=True)
            for request, (table, cursor), is_due in zip(requests, located, has_news, strict=True)
        ]

    def _locate(self, request: FeedRequest) -> tuple[Table, FeedCursor | None]:
        """The cursor is None if the consumer needs a reset."""
        definition = self._store.catalog.resolve(request.table)
        projection = _projection_id(definition, request.projection)
        table = self._store.table(definition)
        history = self.feed_of(table).history
        cursor = FeedCursor.parse(request.cursor) if request.cursor else None
        if cursor and cursor.projection == projection:
            return table, cursor if history.has(cursor, same_epoch=request.same_epoch) else None
        return table, None

    def _has_news(self, table: Table, cursor: FeedCursor | None) -> bool:
        return cursor is None or table.slots.keep_feed().has_news(cursor)

    def _page(
        self, table: Table, projection: str, given: FeedCursor | None, size_bytes: int, resume: bool
    ) -> FeedPage:
        definition, feed = table.definition, table.slots.keep_feed()
        cursor = given or feed.first_cursor()
        if not (resume and given):
            cursor = cursor._replace(goal=feed.history.position)
        dim = definition.projection(projection).dim if projection else definition.dim
        row_bytes = 8 + dim * definition.numpy_dtype.itemsize
        slots, deleted, cursor = feed.find(cursor, size_bytes, row_bytes)
        text = str(cursor._replace(projection=_projection_id(definition, projection)))
        keys, rows = table.slots.index.keys_at(slots), table.rows_at(slots, projection)
        return FeedPage(Change(given is None, keys, rows, deleted, text), not cursor.goal)


def _projection_id(table: TableDefinition, name: str) -> int:
    """The version alone will not do, since a publish gives all projections the same."""
    return table.projection(name).version ^ (zlib.crc32(name.encode()) << 32) if name else 0
