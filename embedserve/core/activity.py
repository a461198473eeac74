"""What a server is doing: running totals, and the keys that it is asked for most."""

from dataclasses import dataclass, field

from embedserve.core.histogram import SECONDS_BUCKETS

HOT_KEYS_HALF_LIFE_S = 30
MAX_HOT_KEYS = 1_000
# Finer than the buckets that Prometheus is shown, all of which are among them.
LATENCY_BOUNDS_S = [
    bound
    for power in range(-5, 2)
    for step in (1, 1.25, 1.5, 2, 2.5, 3, 4, 5, 6, 8)
    if (bound := float(f"{step}e{power}")) <= SECONDS_BUCKETS[-1]
]


@dataclass(frozen=True)
class ProcessActivity:
    """Totals since a shard or the gateway started. monitoring.proto explains the fields."""

    name: str
    run: str = ""
    uptime_s: float = 0.0
    cpu_s: float = 0.0
    busy_s: float = 0.0
    resident_bytes: int = 0
    size_bytes: int = 0
    memory_limit_bytes: int = 0
    rows_read: int = 0
    rows_missed: int = 0
    rows_pushed: int = 0
    refusals: int = 0
    last_write_ms: int = 0
    lookups: list[int] = field(default_factory=list)
    pushes: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class TableActivity:
    name: str
    id: int
    rows_read: int = 0
    rows_missed: int = 0
    rows_pushed: int = 0
    last_write_ms: int = 0


@dataclass(frozen=True)
class Activity:
    """Subtract an earlier one to get rates. A shard that does not answer is left out."""

    time_ms: int
    processes: list[ProcessActivity]
    tables: list[TableActivity]
    latency_bounds_s: list[float]


@dataclass(frozen=True)
class HotKey:
    """`share` is of the table's recent traffic, from 0 to 1."""

    key: int
    share: float
    shard: int


@dataclass(frozen=True)
class HotKeys:
    """`keys` are hottest first. `shard_shares` is by shard, and covers all of the table's keys.

    `sampled` is how many keys the shares of `keys` were estimated from.
    """

    keys: list[HotKey]
    shard_shares: list[float]
    sampled: int
