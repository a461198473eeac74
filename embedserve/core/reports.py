"""What the server says about itself."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class ShardAddress:
    """An empty `host` is the gateway's. `instance` names one run of the shard."""

    host: str
    port: int
    instance: str
    up: bool
    stream_port: int = 0


@dataclass(frozen=True)
class ShardStatus:
    id: int
    up: bool
    pid: int = 0
    node: str = ""
    device: str = ""
    rows: int = 0
    size_bytes: int = 0
    log_bytes: int = 0
    snapshot_ms: int = 0
    problem: str = ""
    rows_pushed: int = 0
    rows_read: int = 0


@dataclass(frozen=True)
class Status:
    """A follower has all that its `primary` had `lag_s` ago. That is None while it is unknown."""

    version: str
    shards: list[ShardStatus]
    tables: int
    deterministic: bool
    role: str = "primary"
    lag_s: float | None = None
    primary: str | None = None


@dataclass(frozen=True)
class GroupStatus:
    """`next_steps` is by rank. The others' batches are waiting for the `missing` ranks."""

    name: str
    world_size: int
    next_steps: list[int]
    left: list[int]
    missing: list[int]
    epoch: int = field(default=0, compare=False)  # the highest with which a member has joined


@dataclass(frozen=True)
class Snapshot:
    """A named snapshot. `path` is its folder, relative to the data directory."""

    name: str
    created_ms: int
    tables: list[str]
    size_bytes: int
    path: str
