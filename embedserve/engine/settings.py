"""What an engine is told when it opens. Importing this loads neither torch nor Numba."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from embedserve.core.limits import Limits


@dataclass(frozen=True)
class EngineSettings:
    """Without `data_dir` it is in memory only. `run` is that of the open `DataDirectory`."""

    shard: int = 0
    shard_count: int = 1
    data_dir: Path | None = None
    run: str = ""
    fsync: Literal["interval", "always"] = "interval"
    limits: Limits = field(default_factory=Limits)
    # How many shards are known to share its machine's memory, itself included.
    shards_on_machine: int = 1
    # The address of a follower's primary. A follower evicts nothing: it copies the evictions.
    primary: str = ""
