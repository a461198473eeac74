"""One shard's files, and the manifest that says which of them count."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, TypeAlias

from embedserve.core.errors import DataLoss
from embedserve.engine.storage.disk import Disk, make_durable_folder
from embedserve.engine.storage.encoding import stored
from embedserve.engine.storage.layout import Layout
from embedserve.engine.storage.locks import Lock
from embedserve.engine.storage.records import FileRef, read_manifest, write_manifest

Role: TypeAlias = Literal["checkpoint", "log", "restore"]

_MANIFEST = "manifest"
_LOCK = "lock"
_NUMBERED = re.compile(r"(?:checkpoint|log|restore)-(\d+)")


@stored("ShardManifest")
@dataclass(frozen=True)
class ShardManifest:
    """The store is `checkpoint`, which ends at log record `checkpoint_record`, and `segments`."""

    layout: Layout
    shard: int
    checkpoint: FileRef | None = None
    checkpoint_record: int = 0
    segments: tuple[FileRef, ...] = ()


class ShardFolder:
    """Files are numbered from one counter. Change nothing before `lock` is held and signed."""

    def __init__(self, disk: Disk, root: Path, layout: Layout, shard: int) -> None:
        self.disk = disk
        self.path = layout.shard_folder(root, shard)
        self.manifest = ShardManifest(layout, shard)
        self._last_number = 0
        if not disk.exists(self.path):
            raise DataLoss(f"{self.path} is missing")
        self.lock = Lock(disk, self.path / _LOCK)

    @classmethod
    def create(cls, disk: Disk, root: Path, layout: Layout, shard: int) -> "ShardFolder":
        """A new folder, which has no manifest until one is published."""
        make_durable_folder(disk, layout.shard_folder(root, shard))
        return cls(disk, root, layout, shard)

    def load(self) -> None:
        """Read the manifest, once the lock is held."""
        path, expected = self.path / _MANIFEST, self.manifest
        self.manifest = read_manifest(self.disk, path, ShardManifest)
        if (self.manifest.layout, self.manifest.shard) != (expected.layout, expected.shard):
            raise DataLoss(f"{path} belongs to another shard")
        self._last_number = max(self._numbered().values(), default=0)

    def file(self, role: Role, number: int) -> Path:
        return self.path / f"{role}-{number:08d}"

    def new_number(self) -> int:
        self._last_number += 1
        return self._last_number

    def publish(self, **changes: Any) -> None:
        """Change the manifest. The files that it names must have been synced."""
        manifest = replace(self.manifest, **changes)
        self.disk.sync_folder(self.path)
        write_manifest(self.disk, self.path / _MANIFEST, manifest, self.lock.check)
        self.manifest = manifest

    def strays(self, also_kept: Iterable[FileRef]) -> list[Path]:
        """The files that neither the manifest nor `also_kept` names."""
        named = [self.manifest.checkpoint, *self.manifest.segments, *also_kept]
        kept = {ref.number for ref in named if ref}
        return [self.path / name for name, number in self._numbered().items() if number not in kept]

    def sweep(self, also_kept: Iterable[FileRef]) -> None:
        """Remove the strays. Only straight after `publish` is it sure which manifest will last."""
        strays = self.strays(also_kept)
        self.lock.check()
        for path in strays:
            self.disk.remove(path)

    def close(self) -> None:
        self.lock.close()

    def _numbered(self) -> dict[str, int]:
        matches = map(_NUMBERED.fullmatch, self.disk.names(self.path))
        return {match[0]: int(match[1]) for match in matches if match}
