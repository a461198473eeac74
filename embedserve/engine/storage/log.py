"""Appends to the log, and syncs it on a thread, so that many commits share one sync."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import NamedTuple

from embedserve.core.errors import Error, ResourceExhausted, Unavailable
from embedserve.core.limits import MIB
from embedserve.engine.storage.records import RecordWriter

SYNC_INTERVAL_S = 0.2
# Acknowledgements wait once the disk is this far behind: the most that a power cut can cost.
MAX_LAG_S = 1.0
# Syncing early keeps the disk busy under a flood, and each sync short.
_SYNC_AT_BYTES = 16 * MIB


class _Round(NamedTuple):
    """One sync: of the records up to `last`, the first of which was written at `since_s`."""

    last: int
    since_s: float
    done: "Future[None]"


class Log:
    """Records are numbered from 1, through all segments. `written` is the last one's number.

    A failed sync cannot be tried again, since the system may have dropped the bytes and would then
    report success. So the log is `broken` until its records are safe somewhere else.
    """

    def __init__(self, written: int, sync_always: bool, check_lock: Callable[[], None]) -> None:
        self.written = self._synced = self._must_sync = written
        self.broken: str | None = "the log is not open yet"
        self.refused: str | None = None
        self._sync_always = sync_always
        self._check_lock = check_lock
        self._segment: RecordWriter | None = None
        self._retired: list[RecordWriter] = []
        self._round: _Round | None = None
        self._next_done: Future[None] | None = None
        self._pending_bytes = 0
        self._pending_since_s = 0.0
        self._closed = False
        self._appending = threading.Lock()
        self._changed = threading.Condition(threading.Lock())
        self._thread = threading.Thread(target=self._sync_rounds, name="log-sync", daemon=True)
        self._thread.start()

    @property
    def unsynced(self) -> bool:
        return self._synced < self.written

    def append(self, entry: object, *, must_sync: bool) -> int:
        """Hand a record to the system and return its size, or raise and leave the log as it was."""
        with self._appending:
            segment = self._segment
            if self._closed:
                raise Unavailable("the shard is closing")
            if self.broken or segment is None:
                raise self._refusal()
            try:
                size_bytes = segment.append(entry, self.written + 1, self._synced)
            except OSError as error:
                self._take_back(segment, error)
                raise ResourceExhausted(str(self.refused), limit="disk") from error
            self.refused = None
            self._count(size_bytes, must_sync)
            return size_bytes

    def durable(self) -> "Future[None] | None":
        """What to wait for before acknowledging all that has been appended."""
        with self._changed:
            since_s = self._round.since_s if self._round else self._pending_since_s
            if self._sync_always or time.monotonic() - since_s > MAX_LAG_S:
                return self._synced_through(self.written)
            return self._synced_through(self._must_sync)

    def flush(self) -> None:
        with self._changed:
            done = self._synced_through(self.written)
        if done:
            done.result()

    def switch(self, segment: RecordWriter) -> None:
        """Append to `segment` from now on."""
        with self._appending, self._changed:
            if self._segment:
                self._retired.append(self._segment)
                self._changed.notify()
            self._segment = segment

    def mend(self, safe_through: int) -> None:
        """Note that a checkpoint holds the records up to this one, so they need no sync."""
        with self._appending, self._changed:
            if self.broken and safe_through == self.written:
                self.broken, self._synced, self._pending_bytes = None, safe_through, 0

    def close(self) -> None:
        """Sync what is left. If that fails, `broken` says why."""
        with self._appending, self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()
        if self._segment:
            self._segment.close()

    def _count(self, size_bytes: int, must_sync: bool) -> None:
        with self._changed:
            self.written += 1
            if must_sync:
                self._must_sync = self.written
            if not self._pending_bytes:
                self._pending_since_s = time.monotonic()
            self._pending_bytes += size_bytes
            if must_sync or self._pending_bytes >= _SYNC_AT_BYTES:
                self._changed.notify()

    def _take_back(self, segment: RecordWriter, error: OSError) -> None:
        self.refused = f"cannot write {segment.file.path}: {error.strerror}"
        try:
            segment.file.truncate(segment.size_bytes)
        except OSError:
            self.broken = self.refused

    def _refusal(self) -> ResourceExhausted:
        return ResourceExhausted(
            f"writes are refused until the disk works again: {self.broken}", limit="disk"
        )

    def _synced_through(self, number: int) -> "Future[None] | None":
        if self.broken:
            failed = _running_future()
            failed.set_exception(self._refusal())
            return failed
        if number <= self._synced:
            return None
        if self._round and number <= self._round.last:
            return self._round.done
        if self._next_done is None:
            self._next_done = _running_future()
            self._changed.notify()
        return self._next_done

    def _is_wanted_now(self) -> bool:
        pressing = self._must_sync > self._synced or self._pending_bytes >= _SYNC_AT_BYTES
        return bool(
            self._closed or self._retired or self._next_done or (pressing and not self.broken)
        )

    def _sync_rounds(self) -> None:
        closed = False
        while not closed:
            with self._changed:
                self._changed.wait_for(self._is_wanted_now, SYNC_INTERVAL_S)
                closed, retired, self._retired = self._closed, self._retired, []
                if self._pending_bytes and not self.broken:
                    done = self._next_done or _running_future()
                    self._round = _Round(self.written, self._pending_since_s, done)
                    self._next_done, self._pending_bytes = None, 0
                segments = [*retired, self._segment] if self._segment else []
            if self._round:
                self._finish(self._round, self._sync(segments))
            elif self.broken:
                self._fail_waiters(self._refusal())
            for segment in retired:
                with suppress(OSError):
                    segment.close()

    def _sync(self, segments: list[RecordWriter]) -> Error | None:
        for segment in segments:
            try:
                segment.file.sync()
            except OSError as error:
                return ResourceExhausted(
                    f"cannot sync {segment.file.path}: {error.strerror}", limit="disk"
                )
        try:
            self._check_lock()
        except Unavailable as lost:
            return lost
        return None

    def _finish(self, round_: _Round, failure: Error | None) -> None:
        with self._changed:
            self._round = None
            if failure:
                self.broken = str(failure)
            else:
                self._synced = round_.last
        if failure:
            self._fail_waiters(failure)
            round_.done.set_exception(failure)
        else:
            round_.done.set_result(None)

    def _fail_waiters(self, failure: Error) -> None:
        with self._changed:
            waiting, self._next_done = self._next_done, None
        if waiting:
            waiting.set_exception(failure)


def _running_future() -> "Future[None]":
    future: Future[None] = Future()
    future.set_running_or_notify_cancel()  # many callers share it, so none may cancel it
    return future
