"""A shard's open scans. Each reads its table as of one moment, a page at a time."""

import secrets
import time
from collections import OrderedDict, deque

from embedserve.core.errors import FailedPrecondition, InvalidArgument, ResourceExhausted
from embedserve.core.limits import MAX_SCANS, SCAN_BACKLOG_BYTES, SCAN_IDLE_S, STREAMED_REPLY_BYTES
from embedserve.core.scans import Page, ScanCursor, ScanRequest
from embedserve.engine.index.snapshot_cursor import Chunk, SnapshotCursor, joined
from embedserve.engine.store import Store
from embedserve.engine.table.table import Table

# A scan that has been idle for this long is ended if a new one needs its place.
_GIVES_WAY_AFTER_S = 30


class _Scan:
    def __init__(self, table: Table, rows: SnapshotCursor, basis: int) -> None:
        self.table = table  # so that it counts as memory in use, even if it is dropped
        self.rows, self.basis = rows, basis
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
        # The last page of each ended scan, in case it is asked for again. None if it was abandoned.
        self._last_pages: OrderedDict[int, Page | None] = OrderedDict()

    def __len__(self) -> int:
        return len(self._open)

    def end_idle(self) -> None:
        """An abandoned scan would go on collecting the rows that change."""
        for scan_id, scan in list(self._open.items()):
            if time.monotonic() - scan.used_at > SCAN_IDLE_S:
                self._end(scan_id)
        while sum(scan.rows.saved_bytes for scan in self._open.values()) > SCAN_BACKLOG_BYTES:
            self._end(max(self._open, key=lambda scan_id: self._open[scan_id].rows.saved_bytes))
            self._store.meter.scans_cut_off += 1

    def page(self, request: ScanRequest) -> Page:
        cursor = request.cursor
        if cursor.shard != self._shard:
            raise InvalidArgument(f"this is shard {self._shard}, not {cursor.shard}")
        cursor = cursor._replace(scan=cursor.scan or request.scan_id or secrets.randbits(52) + 1)
        if request.abandon:  # its first request may yet come, and must then open nothing
            self._end(cursor.scan)
            self._remember(cursor.scan, None)
            return Page()
        if last_page := self._last_pages.get(cursor.scan):
            return last_page
        if not (
            request.cursor.scan or cursor.scan in self._open or cursor.scan in self._last_pages
        ):
            self._begin(request, cursor.scan)
        scan = self._open.get(cursor.scan)
        if scan is None or cursor.page not in (scan.page_number, scan.page_number + 1):
            raise FailedPrecondition(
                f"table {request.table.name!r}: the scan was idle for too long, fell too "
                "far behind the writes, or its shard restarted; begin it again"
            )
        scan.used_at = time.monotonic()
        if cursor.page > scan.page_number:
            scan.page_number, scan.page = cursor.page, self._next_page(scan, cursor)
        return scan.page

    def _begin(self, request: ScanRequest, scan_id: int) -> None:
        table = self._store.catalog.resolve(request.table)
        projection = table.projection(request.projection).version if request.projection else 0
        # Each shard is taken at its own moment, but these must be the same for all of them.
        state_epoch = table.state_epoch if request.with_state else 0
        shared = projection, table.restored_version, state_epoch, self._shard_count
        basis = hash(shared) % 2**52 + 1  # integers hash alike in every process
        if request.cursor.basis not in (0, basis):
            raise FailedPrecondition(
                f"{table}, its projection or its optimizer was replaced during the scan, or the "
                "number of shards changed; begin it again"
            )
        if len(self._open) >= MAX_SCANS:
            idlest = min(self._open, key=lambda each: self._open[each].used_at)
            if time.monotonic() - self._open[idlest].used_at < _GIVES_WAY_AFTER_S:
                raise ResourceExhausted(
                    f"{MAX_SCANS} scans are open on a shard, the limit",
                    limit="scans",
                    retry_after_s=1,
                )
            self._end(idlest)
        rows = self._store.table(table)
        cursor = rows.cursor(request.projection, with_state=request.with_state)
        self._open[scan_id] = _Scan(rows, cursor, basis)

    def _next_page(self, scan: _Scan, cursor: ScanCursor) -> Page:
        if chunk := scan.next_chunk():
            later = cursor._replace(page=cursor.page + 1, basis=scan.basis)
            return Page(later, chunk.keys, chunk.arrays["rows"], chunk.arrays.get("state"))
        self._end(cursor.scan)
        next_shard = ScanCursor(cursor.shard + 1, basis=scan.basis)
        last = Page(next_shard if next_shard.shard < self._shard_count else None)
        self._remember(cursor.scan, last)
        return last

    def _remember(self, scan_id: int, last_page: Page | None) -> None:
        self._last_pages[scan_id] = last_page
        if len(self._last_pages) > 8 * MAX_SCANS:
            self._last_pages.popitem(last=False)

    def _end(self, scan_id: int) -> None:
        if scan := self._open.pop(scan_id, None):
            scan.rows.abandon()
