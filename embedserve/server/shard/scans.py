"""A shard's open scans. Each is a cut, handed out a page at a time."""

import secrets
import time
from collections import OrderedDict, deque

from embedserve.core.errors import FailedPrecondition, InvalidArgument, ResourceExhausted
from embedserve.core.limits import MAX_SCANS, SCAN_BACKLOG_BYTES, SCAN_IDLE_S, STREAMED_REPLY_BYTES
from embedserve.engine.index.snapshot_cursor import Chunk, SnapshotCursor, joined
from embedserve.engine.store import Store
from embedserve.server.shard.control import ShardSettings
from embedserve.v1 import rows_pb2
from embedserve.wire.messages.definitions import decode_ref
from embedserve.wire.messages.scans import encode_page


class _Scan:
    def __init__(self, cut: SnapshotCursor) -> None:
        self.cut = cut
        self.unsent: deque[Chunk] = deque()
        # The last page is kept, so that a request can be repeated.
        self.page, self.reply = -1, b""
        self.used_at = 0.0

    def next_chunk(self) -> Chunk | None:
        while not self.unsent and not self.cut.finished:
            if chunks := self.cut.advance():
                self.unsent.append(joined(chunks))
        if not self.unsent:
            return None
        keys, arrays = self.unsent.popleft()
        fit = STREAMED_REPLY_BYTES // (8 + sum(array[0].nbytes for array in arrays.values()))
        if len(keys) > fit:
            self.unsent.appendleft(Chunk(keys[fit:], {n: a[fit:] for n, a in arrays.items()}))
        return Chunk(keys[:fit], {name: array[:fit] for name, array in arrays.items()})


class Scans:
    def __init__(self, settings: ShardSettings, store: Store) -> None:
        self._settings, self._store = settings, store
        self._open: dict[int, _Scan] = {}
        self._last_pages: OrderedDict[int, bytes] = OrderedDict()  # of ended scans, for a repeat

    def end_idle(self) -> None:
        """An abandoned cut would go on collecting the rows that change."""
        for scan_id, scan in list(self._open.items()):
            if time.monotonic() - scan.used_at > SCAN_IDLE_S:
                self._end(scan_id)
        while sum(scan.cut.saved_bytes for scan in self._open.values()) > SCAN_BACKLOG_BYTES:
            self._end(max(self._open, key=lambda scan_id: self._open[scan_id].cut.saved_bytes))

    def page(self, request: rows_pb2.ScanRequest) -> bytes:
        if request.cursor.shard != self._settings.id:
            raise InvalidArgument(f"this is shard {self._settings.id}, not {request.cursor.shard}")
        cursor = rows_pb2.ScanCursor()
        cursor.CopyFrom(request.cursor)
        if request.abandon:
            self._end(cursor.scan)
            return b""
        if cursor.scan in self._last_pages:
            return self._last_pages[cursor.scan]
        scan = self._open.get(cursor.scan) if cursor.scan else self._begin(request, cursor)
        if scan is None or cursor.page not in (scan.page, scan.page + 1):
            raise FailedPrecondition(
                f"table {request.table.name!r}: the scan was idle for {SCAN_IDLE_S} s, fell too "
                "far behind the writes, or its shard restarted; begin it again"
            )
        scan.used_at = time.monotonic()
        if cursor.page > scan.page:
            scan.page, chunk = cursor.page, scan.next_chunk()
            scan_id, cursor.page = cursor.scan, cursor.page + 1
            if chunk is None:
                self._end(cursor.scan)
                cursor.shard, cursor.scan, cursor.page = cursor.shard + 1, 0, 0
            scan.reply = encode_page(chunk, cursor if cursor.shard < self._settings.count else None)
            if chunk is None:
                self._last_pages[scan_id] = scan.reply
                if len(self._last_pages) > 8 * MAX_SCANS:
                    self._last_pages.popitem(last=False)
        return scan.reply

    def _begin(self, request: rows_pb2.ScanRequest, cursor: rows_pb2.ScanCursor) -> _Scan:
        table = self._store.catalog.resolve(decode_ref(request.table))
        projection = table.projection(request.projection).version if request.projection else 0
        # Each shard is taken at its own moment, but all of them with one matrix and one restore.
        basis = max(projection, table.restored_version) + 1
        if cursor.basis not in (0, basis):
            raise FailedPrecondition(f"{table} or its projection was replaced during the scan")
        if len(self._open) >= MAX_SCANS:
            raise ResourceExhausted(
                f"{MAX_SCANS} scans are open on a shard, the limit", retry_after_s=1
            )
        cursor.scan, cursor.basis = secrets.randbits(52) + 1, basis
        cut = self._store.table(table).cursor(request.projection, with_state=request.with_state)
        self._open[cursor.scan] = _Scan(cut)
        return self._open[cursor.scan]

    def _end(self, scan_id: int) -> None:
        if scan := self._open.pop(scan_id, None):
            scan.cut.abandon()
