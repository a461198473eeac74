"""A file that keeps a little of the disk back, so that a table can be dropped when it is full."""

import secrets
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from embedserve.core.limits import KIB
from embedserve.engine.storage.disk import Disk

RESERVE_BYTES = 256 * KIB
_PIECE_BYTES = 16 * KIB


class Reserve:
    def __init__(self, disk: Disk, folder: Path) -> None:
        self._disk, self._path = disk, folder / "reserve"
        self._size_bytes = 0
        self._borrowers = 0
        self._lock = threading.Lock()

    @property
    def is_lent(self) -> bool:
        return self._borrowers > 0

    def fill(self) -> None:
        """Take as much of it back as there is room for."""
        with self._lock, suppress(OSError):
            if self._size_bytes < RESERVE_BYTES and not self._borrowers:
                with closing(self._disk.open(self._path)) as file:
                    while self._size_bytes < RESERVE_BYTES:
                        piece = secrets.token_bytes(_PIECE_BYTES)  # which no filesystem compresses
                        file.write(self._size_bytes, [piece], _PIECE_BYTES)
                        self._size_bytes += _PIECE_BYTES

    @contextmanager
    def lent(self) -> Iterator[None]:
        with self._lock, suppress(OSError):
            self._borrowers, self._size_bytes = self._borrowers + 1, 0
            self._disk.remove(self._path)
        try:
            yield
        finally:
            with self._lock:
                self._borrowers -= 1
            self.fill()
