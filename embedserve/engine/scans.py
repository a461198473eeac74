"""A shard's open scans. Each reads its table as of one moment, a page at a time."""

import secrets
import time
from collections import OrderedDict, deque

from embedserve.core.errors import FailedPrecondition, InvalidArgument, ResourceExhausted
from embedserve.core.limits import MAX_SCANS, SCAN_BACKLOG_BYTES, SCAN_IDLE_S, STREAMED_REPLY_BYTES
from embedserve.core.scans import Page, ScanCursor, ScanRequest
from embedserve.engine.index.snapshot_cursor import Chunk, SnapshotCursor, joined
from embedserve.engine.store import Store


class _Scan:
    def __init__(self, rows: SnapshotCursor) -> None:
        self.rows = rows
        self.unsent: deque[Chunk] = deque()
        # The latest page is kept, so that a request can be repeated.
        self.page_number, self.page = -1, Page()
        self.used_at = 0.0

    def next_chunk(self) -> Chunk | None:
        while not self.unsent and not self.rows.finished:
            if chunks := self.rows.advance():
                self.unsent.append(joined(chunks))
        if not self.unsent:
            return None
        keys, arrays = self.unsent.popleft()
        fit = STREAMED_REPLY_BYTES // (8 + sum(array[0].nbytes for array in arrays.values()))
        if len(keys) > fit:
            self.unsent.appendleft(Chunk(keys[fit:], {n: a[fit:] for n, a in arrays.items()}))
        return Chunk(keys[:fit], {name: array[:fit] for name, array in arrays.items()})


class Scans:
    def __init__(self, store: Store, shard: int, shard_count: int) -> None:
        self._store, self._shard, self._shard_count = store, shard, shard_count
        self._open: dict[int, _Scan] = {}
        self._last_pages: OrderedDict[int, Page] = OrderedDict()  # of ended scans, for a repeat

    def end_idle(self) -> None:
        """An abandoned scan would go on collecting the rows that change."""
        for scan_id, scan in list(self._open.items()):
            if time.monotonic() - scan.used_at > SCAN_IDLE_S:
                self._end(scan_id)
        while sum(scan.rows.saved_bytes for scan in self._open.values()) > SCAN_BACKLOG_BYTES:
            self._end(max(self._open, key=lambda scan_id: self._open[scan_id].rows.saved_bytes))

    def page(self, request: ScanRequest) -> Page:
        cursor = request.cursor
        if cursor.shard != self._shard:
            raise InvalidArgument(f"this is shard {self._shard}, not {cursor.shard}")
        if request.abandon:
            self._end(cursor.scan)
            return Page()
        if cursor.scan in self._last_pages:
            return self._last_pages[cursor.scan]
        if not cursor.scan:
            cursor = self._begin(request)
        scan = self._open.get(cursor.scan)
        if scan is None or cursor.page not in (scan.page_number, scan.page_number + 1):
            raise FailedPrecondition(
                f"table {request.table.name!r}: the scan was idle for {SCAN_IDLE_S} s, fell too "
                "far behind the writes, or its shard restarted; begin it again"
            )
        scan.used_at = time.monotonic()
        if cursor.page > scan.page_number:
            scan.page_number, scan.page = cursor.page, self._next_page(scan, cursor)
        return scan.page

    def _begin(self, request: ScanRequest) -> ScanCursor:
        table = self._store.catalog.resolve(request.table)
        projection = table.projection(request.projection).version if request.projection else 0
        # Each shard is taken at its own moment, but all of them with one matrix and one restore.
        basis = max(projection, table.restored_version) + 1
        if request.cursor.basis not in (0, basis):
            raise FailedPrecondition(f"{table} or its projection was replaced during the scan")
        if len(self._open) >= MAX_SCANS:
            raise ResourceExhausted(
                f"{MAX_SCANS} scans are open on a shard, the limit", retry_after_s=1
            )
        scan_id = secrets.randbits(52) + 1
        rows = self._store.table(table).cursor(request.projection, with_state=request.with_state)
        self._open[scan_id] = _Scan(rows)
        return request.cursor._replace(scan=scan_id, basis=basis)

    def _next_page(self, scan: _Scan, cursor: ScanCursor) -> Page:
        if chunk := scan.next_chunk():
            later = cursor._replace(page=cursor.page + 1)
            return Page(later, chunk.keys, chunk.arrays["rows"], chunk.arrays.get("state"))
        self._end(cursor.scan)
        next_shard = ScanCursor(cursor.shard + 1, basis=cursor.basis)
        last = Page(next_shard if next_shard.shard < self._shard_count else None)
        self._last_pages[cursor.scan] = last
        if len(self._last_pages) > 8 * MAX_SCANS:
            self._last_pages.popitem(last=False)
        return last

    def _end(self, scan_id: int) -> None:
        if scan := self._open.pop(scan_id, None):
            scan.rows.abandon()
