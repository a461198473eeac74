"""A disk in memory that knows what has been synced, and can lose or refuse the rest."""

import errno
import io
import os
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from random import Random
from typing import Any, BinaryIO

from embedserve.engine.storage.disk import Bytes, Disk, File

SECTOR = 512


class Node:
    """`now` is what programs see, and `synced` what a power cut leaves for certain.

    They are bytes for a file, and nodes by name for a folder. Both are replaced, never changed.
    """

    def __init__(self, now: Any, synced: Any = None) -> None:
        self.now = now
        self.synced = now if synced is None else synced
        self.locked_by: SimulatedFile | None = None
        self.dirty_from = len(self.synced)

    @property
    def is_folder(self) -> bool:
        return isinstance(self.now, dict)


def drop_unsynced(node: Node) -> Any:
    return node.synced


def keep_unsynced(node: Node) -> Any:
    return node.now


def keep_some(rng: Random) -> Callable[[Node], Any]:
    """Any unsynced names, and any unsynced sectors up to any length."""

    def outcome(node: Node) -> Any:
        if node.is_folder:
            names = sorted(node.now.keys() | node.synced.keys())
            chosen = {name: rng.choice([node.now, node.synced]).get(name) for name in names}
            return {name: child for name, child in chosen.items() if child}
        length = rng.randint(*sorted([len(node.synced), len(node.now)]))
        old, new = node.synced.ljust(length, b"\0"), node.now.ljust(length, b"\0")
        sectors = [rng.choice([old, new])[at : at + SECTOR] for at in range(0, length, SECTOR)]
        return b"".join(sectors)[:length]

    return outcome


def _error(code: int, path: Path) -> OSError:
    return OSError(code, os.strerror(code), str(path))


class SimulatedFile(File):
    def __init__(self, disk: "SimulatedDisk", path: Path, node: Node) -> None:
        self.path, self._disk, self._node = path, disk, node

    def write(self, offset: int, buffers: Sequence[Bytes], size_bytes: int) -> None:
        data = b"".join(part if isinstance(part, bytes) else part.tobytes() for part in buffers)
        assert len(data) == size_bytes
        node = self._node
        with self._disk.mutex:
            self._disk.before("write", self.path)
            room = len(node.now) - offset + max(0, self._disk.free_bytes(self.path))
            kept = data[:room]
            node.now = (
                node.now[:offset].ljust(offset, b"\0") + kept + node.now[offset + len(kept) :]
            )
            node.dirty_from = min(node.dirty_from, offset)
            if len(kept) < len(data):
                raise _error(errno.ENOSPC, self.path)

    def truncate(self, size_bytes: int) -> None:
        with self._disk.mutex:
            self._disk.before("truncate", self.path)
            self._node.now = self._node.now[:size_bytes]
            self._node.dirty_from = min(self._node.dirty_from, size_bytes)

    def sync(self) -> None:
        node = self._node
        self._disk.before_sync(self.path)
        with self._disk.mutex:
            try:
                self._disk.before("sync", self.path)
            finally:  # as on Linux, the sync after a failed one succeeds without these bytes
                start, node.dirty_from = node.dirty_from, len(node.now)
            node.synced = node.synced[:start].ljust(start, b"\0") + node.now[start:]

    def try_lock(self) -> bool:
        self._node.locked_by = self._node.locked_by or self
        return self._node.locked_by is self

    def is_in_place(self, content: bytes, *, cached: bool) -> bool:
        return self._disk.node(self.path) is self._node and self._node.now.startswith(content)

    def close(self) -> None:
        if self._node.locked_by is self:
            self._node.locked_by = None
        self._node = Node(None, b"")  # any further use fails


class SimulatedDisk(Disk):
    """`before(operation, path)` is called ahead of every change, and may raise.

    `before_sync(path)` may block, as a slow disk does, while others go on writing.
    """

    def __init__(self, top: Node | None = None) -> None:
        self.top = top or Node({})
        self.mutex = threading.RLock()
        self.capacity_bytes: int | None = None
        self.before: Callable[[str, Path], None] = lambda operation, path: None
        self.before_sync: Callable[[Path], None] = lambda path: None

    def after_power_cut(self, outcome: Callable[[Node], Any] = drop_unsynced) -> "SimulatedDisk":
        def survivor(node: Node) -> Node:
            content = outcome(node)
            if node.is_folder:
                content = {name: survivor(child) for name, child in content.items()}
            return Node(content)

        with self.mutex:
            return SimulatedDisk(survivor(self.top))

    def after_kill(self) -> "SimulatedDisk":
        """Every process is gone with its locks, while what is unsynced stays so."""
        copies: dict[int, Node] = {}

        def copy(node: Node) -> Node:
            if id(node) not in copies:
                both = [node.now, node.synced]
                if node.is_folder:
                    both = [{name: copy(child) for name, child in each.items()} for each in both]
                copies[id(node)] = Node(*both)
                copies[id(node)].dirty_from = node.dirty_from
            return copies[id(node)]

        with self.mutex:
            return SimulatedDisk(copy(self.top))

    def fail(self, operation: str, name_starts: str = "", code: int = errno.EIO) -> None:
        def before(attempted: str, path: Path) -> None:
            if attempted == operation and path.name.startswith(name_starts):
                raise _error(code, path)

        self.before = before

    def heal(self) -> None:
        self.before = lambda operation, path: None
        self.capacity_bytes = None

    def files(self, path: Path = Path("/")) -> dict[Path, bytes]:
        """The bytes of every file at or under `path`."""
        node = self.node(path)
        if not node.is_folder:
            return {path: node.now}
        return {file: data for name in node.now for file, data in self.files(path / name).items()}

    def put(self, path: Path, data: bytes) -> None:
        for folder in reversed(path.parents[:-1]):
            self.make_folder(folder)
        self._link(path, Node(data))

    def node(self, path: Path) -> Node:
        node = self.top
        for name in path.parts[1:]:
            if not node.is_folder:
                raise _error(errno.ENOTDIR, path)
            if name not in node.now:
                raise _error(errno.ENOENT, path)
            node = node.now[name]
        return node

    def create(self, path: Path) -> File:
        if self.exists(path):
            raise _error(errno.EEXIST, path)
        return self.open(path)

    def open(self, path: Path) -> File:
        if not self.exists(path):
            self._change("create", path, Node(b""))
        return SimulatedFile(self, path, self.node(path))

    def read(self, path: Path) -> BinaryIO:
        return io.BytesIO(self.node(path).now)

    def size(self, path: Path) -> int:
        return len(self.node(path).now)

    def names(self, folder: Path) -> list[str]:
        return sorted(self.node(folder).now)

    def exists(self, path: Path) -> bool:
        try:
            return bool(self.node(path))
        except OSError:
            return False

    def free_bytes(self, folder: Path) -> int:
        if self.capacity_bytes is None:
            return 2**40
        return self.capacity_bytes - self.used_bytes()

    def used_bytes(self) -> int:
        return sum(map(len, self.files().values()))

    def make_folder(self, path: Path) -> None:
        if not self.exists(path):
            self._change("create", path, Node({}))

    def sync_folder(self, path: Path) -> None:
        with self.mutex:
            self.before("sync_folder", path)
            self.node(path).synced = self.node(path).now

    def rename(self, old: Path, new: Path) -> None:
        with self.mutex:
            self._change("rename", new, self.node(old))
            self._link(old, None)

    def remove(self, path: Path) -> None:
        if self.exists(path):
            for name in self.names(path) if self.node(path).is_folder else []:
                self.remove(path / name)
            self._change("remove", path, None)

    def _change(self, operation: str, path: Path, node: Node | None) -> None:
        with self.mutex:
            self.before(operation, path)
            self._link(path, node)

    def _link(self, path: Path, node: Node | None) -> None:
        folder = self.node(path.parent)
        names = folder.now | {path.name: node}
        folder.now = {name: child for name, child in names.items() if child}
