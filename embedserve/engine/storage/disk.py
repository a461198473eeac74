"""Every call to the filesystem. Tests put a disk that crashes in its place."""

import errno
import fcntl
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import numpy as np

from embedserve.core.dtypes import Array
from embedserve.core.errors import Error, FailedPrecondition, ResourceExhausted
from embedserve.core.limits import MIB

Bytes: TypeAlias = bytes | Array

_MAX_BUFFERS_PER_CALL = os.sysconf("SC_IOV_MAX")
_FULL_OR_FAILED = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO)
# The cache is dropped in multiples of this, so that the page being appended to stays in it.
_UNCACHED_BYTES = 2 * MIB
# macOS has no fdatasync.
_sync_data = getattr(os, "fdatasync", os.fsync)


class File:
    """A file open for writing."""

    def __init__(self, path: Path, flags: int) -> None:
        self.path = path
        self._name = os.fsencode(path)
        self._fd = os.open(path, os.O_RDWR | flags, 0o666)
        self._opened = os.fstat(self._fd)
        self._written_to = self._uncached_to = 0

    def write(self, offset: int, buffers: Sequence[Bytes], size_bytes: int) -> None:
        """Hand all of `buffers`, which add up to `size_bytes`, to the system."""
        rest: Sequence[Any] = buffers
        while True:
            written = os.pwritev(self._fd, rest[:_MAX_BUFFERS_PER_CALL], offset)
            offset, size_bytes = offset + written, size_bytes - written
            if not size_bytes:
                self._written_to = offset
                return
            rest = _after(rest, written)

    def truncate(self, size_bytes: int) -> None:
        os.ftruncate(self._fd, size_bytes)

    def sync(self) -> None:
        """Sync the file, and drop the synced part from the page cache: only a restart reads it.

        Later writes then reuse those pages, which is far cheaper than allocating new ones.
        """
        start, end = self._uncached_to, self._written_to // _UNCACHED_BYTES * _UNCACHED_BYTES
        _sync_data(self._fd)
        if end > start and hasattr(os, "posix_fadvise"):
            with suppress(OSError):  # it is only advice
                os.posix_fadvise(self._fd, start, end - start, os.POSIX_FADV_DONTNEED)
            self._uncached_to = end

    def try_lock(self) -> bool:
        """Take the lock, which lasts until the file is closed or the process dies."""
        try:
            fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def is_in_place(self, content: bytes, *, cached: bool) -> bool:
        """Whether its path still leads to this file, and the file starts with `content`."""
        if not cached:
            os.close(os.open(self._name, os.O_RDONLY))  # only an open makes NFS ask its server
        same = os.path.samestat(os.stat(self._name), self._opened)  # noqa: PTH116
        return same and os.pread(self._fd, len(content), 0) == content

    def close(self) -> None:
        fd, self._fd = self._fd, -1
        if fd >= 0:
            os.close(fd)


class Disk:
    """Nothing is durable until its file, and the folder that names it, have been synced."""

    def create(self, path: Path) -> File:
        """Create an empty file. It fails if the path exists."""
        return File(path, os.O_CREAT | os.O_EXCL)

    def open(self, path: Path) -> File:
        """The file as it is, or a new one."""
        return File(path, os.O_CREAT)

    def read(self, path: Path) -> BinaryIO:
        return path.open("rb")

    def size(self, path: Path) -> int:
        return path.stat().st_size

    def names(self, folder: Path) -> list[str]:
        return sorted(path.name for path in folder.iterdir())

    def exists(self, path: Path) -> bool:
        return path.exists()

    def free_bytes(self, folder: Path) -> int:
        return shutil.disk_usage(folder).free

    def make_folder(self, path: Path) -> None:
        path.mkdir(exist_ok=True)

    def sync_folder(self, path: Path) -> None:
        fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.fsync(fd)
        finally:
            os.close(fd)

    def rename(self, old: Path, new: Path) -> None:
        old.replace(new)

    def remove(self, path: Path) -> None:
        """Remove a file, or a folder with all that is in it, if it is there."""
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


REAL_DISK = Disk()


def make_durable_folder(disk: Disk, path: Path) -> None:
    if not disk.exists(path.parent):
        make_durable_folder(disk, path.parent)
    disk.make_folder(path)
    disk.sync_folder(path.parent)


def refusal(error: OSError, path: Path) -> Error:
    """The error to give a caller when a write at or under `path` fails."""
    message = f"cannot write {error.filename or path}: {error.strerror}"
    if error.errno in _FULL_OR_FAILED:
        return ResourceExhausted(message, limit="disk")
    return FailedPrecondition(message)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise refusal(error, path) from error


def _after(buffers: Sequence[Bytes], skipped_bytes: int) -> list[Bytes]:
    """What a short write has left."""
    for position, buffer in enumerate(buffers):
        flat = np.frombuffer(buffer, np.uint8) if isinstance(buffer, bytes) else buffer.reshape(-1)
        if skipped_bytes < flat.nbytes:
            return [flat.view(np.uint8)[skipped_bytes:], *buffers[position + 1 :]]
        skipped_bytes -= flat.nbytes
    return []
