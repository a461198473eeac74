"""Keeps each shard's store on disk, as a checkpoint and a log. docs/format.md gives the files."""

from typing import TYPE_CHECKING

from embedserve.engine.storage.data_directory import DataDirectory

if TYPE_CHECKING:
    from embedserve.engine.storage.shard_storage import ShardStorage

__all__ = ["DataDirectory", "ShardStorage"]


def __getattr__(name: str) -> object:
    # Only shards hold rows, so only they should wait for torch and Numba to load.
    if name == "ShardStorage":
        from embedserve.engine.storage.shard_storage import ShardStorage

        return ShardStorage
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
