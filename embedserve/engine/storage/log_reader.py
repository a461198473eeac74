"""Reads a shard's log, and tells a tail that a crash has torn from real damage."""

import logging
from collections import deque
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from embedserve.core.limits import MIB
from embedserve.engine.storage.records import FILE_HEADER_BYTES, FileRef, Record, RecordReader
from embedserve.engine.storage.shard_folder import ShardFolder

logger = logging.getLogger(__name__)

_SECTOR_BYTES = 512
_REWRITE_BYTES = 4 * MIB


class _Place(NamedTuple):
    number: int
    segment: int
    offset: int


class LogReader:
    """After `entries` ends, `segments` has each one's valid length, and `last` the last record."""

    def __init__(self, folder: ShardFolder) -> None:
        self.segments: list[FileRef] = []
        self.last = folder.manifest.checkpoint_record
        self._folder = folder
        self._unsynced: deque[_Place] = deque()

    def entries(self) -> Iterator[tuple[Path, Any]]:
        listed = self._folder.manifest.segments
        for position, ref in enumerate(listed):
            with closing(self._open(ref)) as reader:
                end = FILE_HEADER_BYTES
                while (record := reader.record_at(end)) and record.number == self.last + 1:
                    self._note(ref, record)
                    yield reader.path, reader.value(record)
                    end = record.end
                self.segments.append(replace(ref, size_bytes=end))
                if self._is_torn(reader, end, listed[position:]):
                    logger.warning("%s: dropped a torn tail, from byte %d on", reader.path, end)
                    return

    def sync_tail(self) -> None:
        """Put on disk the records that were read but may be in the system's cache alone.

        They are written again first: after a failed sync the cache holds them as if they were safe.
        """
        disk = self._folder.disk
        for ref in self.segments:
            start = next((p.offset for p in self._unsynced if p.segment == ref.number), None)
            if start is None:
                continue
            with closing(self._open(ref)) as reader, closing(disk.open(reader.path)) as file:
                for offset in range(start, reader.size_bytes, _REWRITE_BYTES):
                    block = reader.bytes_at(offset, min(_REWRITE_BYTES, reader.size_bytes - offset))
                    file.write(offset, [block], len(block))
                file.sync()

    def _open(self, ref: FileRef) -> RecordReader:
        return RecordReader(self._folder.disk, self._folder.file("log", ref.number), b"WLOG", ref)

    def _note(self, ref: FileRef, record: Record) -> None:
        self.last = record.number
        if ref.size_bytes is None:
            self._unsynced.append(_Place(record.number, ref.number, record.start))
            while self._unsynced[0].number <= record.synced:
                self._unsynced.popleft()

    def _is_torn(self, reader: RecordReader, end: int, rest: tuple[FileRef, ...]) -> bool:
        """Whether the log stops at `end` of this segment, the first of `rest`. Raises on damage."""
        damage = reader.damaged(f"record {self.last + 1}, at byte {end}, is bad or missing")
        if rest[0].size_bytes is not None:  # it was synced whole
            if end < reader.size_bytes:
                raise damage
            return False
        beside = next(reader.survivors(end), None)
        if beside and not _has_unwritten_sector(reader, end, beside.start):
            raise damage
        torn = beside is not None
        for count, record in enumerate(self._survivors(rest, end)):
            if count == 0 and not torn and record.number == self.last + 1:
                return False  # the next segment goes on from here
            if record.synced > self.last:
                raise damage
            torn = True
        return torn or end < reader.size_bytes

    def _survivors(self, segments: tuple[FileRef, ...], offset: int) -> Iterator[Record]:
        for ref in segments:
            with closing(self._open(ref)) as reader:
                yield from reader.survivors(offset)
            offset = FILE_HEADER_BYTES


def _has_unwritten_sector(reader: RecordReader, start: int, end: int) -> bool:
    """A power cut can keep later sectors and not earlier ones, which then read as zeros."""
    for sector_end in range(start - start % _SECTOR_BYTES + _SECTOR_BYTES, end + 1, _SECTOR_BYTES):
        offset = max(start, sector_end - _SECTOR_BYTES)
        if not any(reader.bytes_at(offset, sector_end - offset)):
            return True
    return False
