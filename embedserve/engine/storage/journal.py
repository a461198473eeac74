"""A shard's checkpoint and log segments. They change in an order that survives any crash."""

import logging
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from typing import NamedTuple

from embedserve.core.errors import Error, ResourceExhausted
from embedserve.engine.storage.capture import Capture
from embedserve.engine.storage.disk import writing
from embedserve.engine.storage.entries import RestorePrepared
from embedserve.engine.storage.image import write_image
from embedserve.engine.storage.jobs import Exclusively
from embedserve.engine.storage.log import Log
from embedserve.engine.storage.log_reader import LogReader
from embedserve.engine.storage.records import FILE_HEADER_BYTES, FileRef, RecordWriter
from embedserve.engine.storage.recovery import Recovery
from embedserve.engine.storage.schedule import Usage
from embedserve.engine.storage.shard_folder import ShardFolder

logger = logging.getLogger(__name__)


class _Segment(NamedTuple):
    number: int
    writer: RecordWriter

    @property
    def ref(self) -> FileRef:
        return FileRef(self.number, self.writer.mark, self.writer.size_bytes)


class Journal:
    """Appends come under the shard's lock. Everything else comes from one thread at a time."""

    def __init__(self, folder: ShardFolder, recovery: Recovery, sync_always: bool) -> None:
        self.log = Log(recovery.log.last, sync_always, folder.lock.check)
        self.checkpoint_time_ms = recovery.checkpoint_time_ms
        self.restore_files = recovery.restore_files
        self._folder = folder
        self._recovered: LogReader | None = recovery.log
        self._earlier = recovery.log.segments  # each with its length, synced or not
        self._current: _Segment | None = None
        self._next: _Segment | None = None
        self._updates, self._updates_at_checkpoint = recovery.replayed_updates, 0
        try:
            with writing(folder.path):
                self._resume(recovery.log)
        except ResourceExhausted as error:
            logger.error("serving reads only: %s", error)
            self.log.broken = str(error)
        except BaseException:
            self.log.close()
            raise

    @property
    def log_bytes(self) -> int:
        return sum(ref.size_bytes or 0 for ref in self._segments())

    def usage(self, row_bytes: int) -> Usage:
        checkpoint, segments = self._folder.manifest.checkpoint, len(self._segments())
        file_bytes = self.log_bytes + (checkpoint.size_bytes or 0 if checkpoint else 0)
        free_bytes = self._folder.disk.free_bytes(self._folder.path)
        updates = self._updates - self._updates_at_checkpoint
        return Usage(row_bytes, file_bytes, free_bytes, updates, segments)

    def append(self, entry: object, replay_cost: int, *, must_sync: bool) -> None:
        self.log.append(entry, must_sync=must_sync)
        self._updates += replay_cost
        if isinstance(entry, RestorePrepared):
            self.restore_files.append(entry.file)

    def checkpoint(
        self, capture: Callable[[], Capture], exclusively: Exclusively, row_bytes: int
    ) -> None:
        folder = self._folder
        self._make_room(row_bytes)
        self._add_segment(folder.manifest.segments)

        def begin() -> tuple[Capture, int, int]:
            captured = capture()
            self._switch()
            return captured, self.log.written, self._updates

        captured, last_record, updates = exclusively(begin)
        current = folder.manifest.segments[-1]
        with closing(captured):
            # If the log cannot be synced, this checkpoint saves its records.
            with suppress(ResourceExhausted):
                self.log.flush()
                folder.publish(segments=(*_filled(self._earlier), current))
            number = folder.new_number()
            path = folder.file("checkpoint", number)
            image = write_image(folder.disk, path, number, captured.summary, captured.rows())
        folder.publish(checkpoint=image, checkpoint_record=last_record, segments=(current,))
        head = captured.summary.head
        self._earlier, self._updates_at_checkpoint = [], updates
        self.checkpoint_time_ms = head.time_ms
        self.restore_files = [head.restore.file] if head.restore else []
        self.log.mend(last_record)
        folder.sweep(self.restore_files)

    def close(self) -> None:
        """Sync the log and record its length, so that later damage is not taken for a torn tail."""
        self.log.close()
        if self._next:
            self._next.writer.close()
        if not self.log.broken:
            try:
                with writing(self._folder.path):
                    self._folder.publish(segments=_filled(self._segments()))
                    self._folder.sweep(self.restore_files)
            except Error as error:
                logger.warning("the log is synced, but its length is not noted: %s", error)

    def resume(self) -> None:
        """Take writes again, if the disk was too full for that at the start."""
        if self._recovered:
            self._resume(self._recovered)

    def _resume(self, recovered: LogReader) -> None:
        """Continue in a new segment, which an earlier owner that is still alive cannot write to."""
        recovered.sync_tail()
        self._add_segment(_filled(self._earlier))
        self._switch()
        self._recovered = None
        self.log.mend(recovered.last)
        self._folder.sweep(self.restore_files)

    def _make_room(self, row_bytes: int) -> None:
        folder = self._folder
        self.resume()
        kept = [*self.restore_files, *([self._next.ref] if self._next else [])]
        if folder.strays(kept):  # from a job that failed
            folder.publish()
            folder.sweep(kept)
        # Trying anyway would fill the disk, and refuse writes that fit.
        if (free_bytes := folder.disk.free_bytes(folder.path)) < row_bytes:
            raise ResourceExhausted(
                f"a checkpoint needs {row_bytes} bytes, and {folder.path} has {free_bytes} free",
                limit="disk",
            )

    def _add_segment(self, earlier: tuple[FileRef, ...]) -> None:
        """Add an empty segment to the manifest, after `earlier`. One from a failed try is used."""
        folder = self._folder
        if self._next is None:
            number = folder.new_number()
            writer = RecordWriter(folder.disk, folder.file("log", number), b"WLOG")
            try:
                writer.file.sync()
            except OSError:
                writer.discard()
                raise
            self._next = _Segment(number, writer)
        added = replace(self._next.ref, size_bytes=None)
        folder.publish(segments=(*(ref for ref in earlier if ref != added), added))

    def _switch(self) -> None:
        assert self._next
        self.log.switch(self._next.writer)
        self._earlier, self._current, self._next = self._segments(), self._next, None

    def _segments(self) -> list[FileRef]:
        return [*self._earlier, self._current.ref] if self._current else self._earlier


def _filled(segments: list[FileRef]) -> tuple[FileRef, ...]:
    return tuple(ref for ref in segments if ref.size_bytes != FILE_HEADER_BYTES)
