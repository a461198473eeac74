"""Where things are in a data directory."""

from dataclasses import dataclass
from pathlib import Path

from embedserve.engine.storage.encoding import stored

ROOT_MANIFEST = "embedserve.manifest"
PURGE_MANIFEST = "purge.manifest"
FOLLOWER_MANIFEST = "follower.manifest"
SERVER_LOCK = "server.lock"
SNAPSHOTS = "snapshots"
GENERATION_PREFIX = "generation-"


@stored("Layout")
@dataclass(frozen=True)
class Layout:
    """The root manifest. Each change of `shard_count` writes a whole new generation of shards."""

    generation: int
    shard_count: int

    def folder(self, root: Path) -> Path:
        return root / f"{GENERATION_PREFIX}{self.generation:04d}"

    def shard_folder(self, root: Path, shard: int) -> Path:
        return self.folder(root) / shard_name(shard)


@stored("Following")
@dataclass(frozen=True)
class Following:
    """Marks a follower's directory. Each of `cursors` is a table's "id:adopted_id" and cursor."""

    primary: str
    cursors: tuple[tuple[str, str], ...] = ()
    purge_id: int = 0


def shard_name(shard: int) -> str:
    return f"shard-{shard:04d}"
