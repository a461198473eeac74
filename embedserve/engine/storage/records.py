"""The one container that every file uses: a header, then numbered records with checksums."""

import io
import secrets
import struct
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

from xxhash import xxh3_64, xxh3_64_intdigest

from embedserve.core.errors import DataLoss, FailedPrecondition
from embedserve.core.limits import MIB
from embedserve.engine.storage.disk import Disk
from embedserve.engine.storage.encoding import UnknownContent, decode, encode, stored

T = TypeVar("T")
Kind: TypeAlias = Literal[b"MANI", b"WLOG", b"IMAG"]

FORMAT_VERSION = 1
UNFINISHED_SUFFIX = ".new"

_MAGIC = b"EMBEDSRV"
_FILE_HEADER = struct.Struct("<8sI4sQ")  # magic, version, kind, mark
_RECORD_HEADER = struct.Struct("<QQQQ")  # mark, number, last synced number, payload size
_CHECKSUM = struct.Struct("<Q")
_SEARCH_BYTES = 4 * MIB

FILE_HEADER_BYTES = _FILE_HEADER.size + _CHECKSUM.size
RECORD_HEADER_BYTES = _RECORD_HEADER.size + _CHECKSUM.size


@stored("FileRef")
@dataclass(frozen=True)
class FileRef:
    """A reference to a file. Each file has its own `mark`, so a wrong file is noticed.

    `size_bytes` is None while the file may still grow.
    """

    number: int
    mark: int
    size_bytes: int | None


class Record(NamedTuple):
    """`synced` is the last record of the log that was on disk when this one was written."""

    number: int
    synced: int
    payload: bytes
    start: int
    end: int


class RecordWriter:
    def __init__(self, disk: Disk, path: Path, kind: Kind) -> None:
        self.mark = secrets.randbits(64) | 1  # so that no record starts with a zero byte
        self.size_bytes = FILE_HEADER_BYTES
        self.file = disk.create(path)
        self._disk = disk
        header = _FILE_HEADER.pack(_MAGIC, FORMAT_VERSION, kind, self.mark)
        try:
            self.file.write(
                0, [header + _CHECKSUM.pack(xxh3_64_intdigest(header))], self.size_bytes
            )
        except OSError:
            self.discard()
            raise

    def append(self, value: object, number: int, synced: int = 0) -> int:
        """Returns the record's size. After a failure, the next record takes this one's place."""
        buffers, payload_bytes = encode(value)
        header = _RECORD_HEADER.pack(self.mark, number, synced, payload_bytes)
        checksum = xxh3_64(header)
        for buffer in buffers:
            checksum.update(buffer)  # type: ignore[arg-type]
        record_bytes = RECORD_HEADER_BYTES + payload_bytes
        header += _CHECKSUM.pack(checksum.intdigest())
        self.file.write(self.size_bytes, [header, *buffers], record_bytes)
        self.size_bytes += record_bytes
        return record_bytes

    def close(self) -> None:
        self.file.close()

    def discard(self) -> None:
        """Close and remove a file that no manifest names yet. Errors of the disk are ignored."""
        with suppress(OSError):
            self.close()
            self._disk.remove(self.file.path)


class RecordReader:
    """Reads the file that `ref` names, up to the size it gives. Every error names the file."""

    def __init__(self, disk: Disk, path: Path, kind: Kind, ref: FileRef | None = None) -> None:
        self.path = path
        try:
            self._stream = disk.read(path)
        except (FileNotFoundError, NotADirectoryError):
            raise DataLoss(f"{path} is missing") from None
        except OSError as error:
            raise FailedPrecondition(f"cannot read {path}: {error.strerror}") from None
        try:
            self.size_bytes = self._stream.seek(0, io.SEEK_END)
            self.mark = self._check_header(kind)
            if ref:
                self._check_against(ref)
        except BaseException:
            self.close()
            raise

    def bytes_at(self, offset: int, size_bytes: int) -> bytes:
        try:
            self._stream.seek(offset)
            return self._stream.read(size_bytes)
        except OSError as error:
            raise DataLoss(f"cannot read {self.path}: {error.strerror}") from None

    def record_at(self, start: int) -> Record | None:
        """The record that starts there, if it is whole and intact."""
        header, payload_start = (
            self.bytes_at(start, RECORD_HEADER_BYTES),
            start + RECORD_HEADER_BYTES,
        )
        if len(header) < RECORD_HEADER_BYTES:
            return None
        mark, number, synced, payload_bytes = _RECORD_HEADER.unpack_from(header)
        if mark != self.mark or payload_start + payload_bytes > self.size_bytes:
            return None
        payload = self.bytes_at(payload_start, payload_bytes)
        checksum = xxh3_64(header[: _RECORD_HEADER.size])
        checksum.update(payload)
        if _CHECKSUM.pack(checksum.intdigest()) != header[_RECORD_HEADER.size :]:
            return None
        return Record(number, synced, payload, start, payload_start + payload_bytes)

    def survivors(self, offset: int) -> Iterator[Record]:
        """The intact records from `offset` on, wherever they lie."""
        mark = _CHECKSUM.pack(self.mark)
        while offset < self.size_bytes:
            if record := self.record_at(offset):
                yield record
                offset = record.end
            else:
                found = self.bytes_at(offset + 1, _SEARCH_BYTES + len(mark)).find(mark)
                offset += 1 + (found if found >= 0 else _SEARCH_BYTES)

    def values(self) -> Iterator[Any]:
        """Every record's value. The file must be complete, so any bad record is an error."""
        offset, number = FILE_HEADER_BYTES, 1
        while offset < self.size_bytes:
            record = self.record_at(offset)
            if record is None or record.number != number:
                raise self.damaged(f"the record at byte {offset} fails its checks")
            yield self.value(record)
            offset, number = record.end, number + 1

    def value(self, record: Record) -> Any:
        try:
            return decode(record.payload)
        except UnknownContent as error:
            raise unknown_content(self.path, error) from None

    def damaged(self, how: str) -> DataLoss:
        return DataLoss(f"{self.path} is damaged: {how}")

    def close(self) -> None:
        self._stream.close()

    def _check_header(self, kind: Kind) -> int:
        header = self.bytes_at(0, FILE_HEADER_BYTES)
        if len(header) < FILE_HEADER_BYTES or not header.startswith(_MAGIC):
            raise self.damaged("it does not start as embedserve's files do")
        _, version, found_kind, mark = _FILE_HEADER.unpack_from(header)
        if version > FORMAT_VERSION:
            raise FailedPrecondition(
                f"{self.path} has format version {version}, newer than the {FORMAT_VERSION} that "
                "this embedserve reads; upgrade it"
            )
        checksum = _CHECKSUM.pack(xxh3_64_intdigest(header[: _FILE_HEADER.size]))
        if checksum != header[_FILE_HEADER.size :] or found_kind != kind:
            raise self.damaged("its header fails its checks")
        return int(mark)

    def _check_against(self, ref: FileRef) -> None:
        if self.mark != ref.mark:
            raise DataLoss(f"{self.path} is not the file that was written under that name")
        if ref.size_bytes is not None:
            if self.size_bytes < ref.size_bytes:
                raise self.damaged(
                    f"it is cut short, to {self.size_bytes} of {ref.size_bytes} bytes"
                )
            self.size_bytes = ref.size_bytes


@contextmanager
def reporting_damage(path: Path) -> Iterator[None]:
    """Report `path` as damaged if its records pass their checksums but contradict each other."""
    try:
        yield
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise DataLoss(f"{path} is damaged: its contents make no sense: {error!r}") from None


def unknown_content(path: Path, cause: Exception) -> FailedPrecondition:
    return FailedPrecondition(f"{path} was written by a newer embedserve; upgrade it ({cause})")


def write_manifest(
    disk: Disk, path: Path, manifest: object, check_lock: Callable[[], None] = lambda: None
) -> None:
    """Replace the file all at once. After a failure, either version may be the one that lasts."""
    unfinished = path.with_name(path.name + UNFINISHED_SUFFIX)
    check_lock()
    disk.remove(unfinished)
    with closing(RecordWriter(disk, unfinished, b"MANI")) as writer:
        writer.append(manifest, 1)
        writer.file.sync()
    check_lock()
    disk.rename(unfinished, path)
    disk.sync_folder(path.parent)


def read_manifest(disk: Disk, path: Path, expected: type[T]) -> T:
    with closing(RecordReader(disk, path, b"MANI")) as reader:
        manifest = next(reader.values(), None)
        if not isinstance(manifest, expected):
            raise reader.damaged(f"it holds no {expected.__name__}")
        return manifest
