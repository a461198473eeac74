"""What a server did between two of its answers to `activity`."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from embedserve.core.activity import Activity, ProcessActivity


@dataclass(frozen=True)
class ProcessRates:
    """Of "shard N" or "gateway". A share or a percentile is None if it is of nothing.

    `busy_share` and `cpu_share` are of one core. The sizes are those at the end.
    """

    name: str
    requests_per_s: float
    lookup_p99_ms: float | None
    push_p99_ms: float | None
    rows_read_per_s: float
    rows_pushed_per_s: float
    missed_share: float | None
    refusals: int
    busy_share: float
    cpu_share: float
    resident_bytes: int
    size_bytes: int
    memory_limit_bytes: int


@dataclass(frozen=True)
class TableRates:
    """The rates are None unless the same runs of the same shards answered both times."""

    name: str
    rows_read_per_s: float | None
    rows_pushed_per_s: float | None
    missed_share: float | None
    last_write_age_s: float | None


def process_rates(before: Activity, after: Activity) -> list[ProcessRates]:
    """A process that has restarted meanwhile, or did not answer, is left out."""
    return [_rates(*pair, after.latency_bounds_s) for pair in _pairs(before, after)]


def table_rates(before: Activity | None, after: Activity) -> list[TableRates]:
    pairs = _pairs(before, after) if before else []
    is_whole = before and pairs and len(pairs) == len(before.processes) == len(after.processes)
    earlier = {table.id: table for table in before.tables} if before and is_whole else {}
    rates = []
    for table in after.tables:
        age_s = max(0, after.time_ms - table.last_write_ms) / 1000 if table.last_write_ms else None
        if old := earlier.get(table.id):
            seconds = pairs[0][1].uptime_s - pairs[0][0].uptime_s
            read, pushed = table.rows_read - old.rows_read, table.rows_pushed - old.rows_pushed
            missed = _share(table.rows_missed - old.rows_missed, read)
            rates.append(TableRates(table.name, read / seconds, pushed / seconds, missed, age_s))
        else:
            rates.append(TableRates(table.name, None, None, None, age_s))
    return rates


def _pairs(before: Activity, after: Activity) -> list[tuple[ProcessActivity, ProcessActivity]]:
    earlier = {(process.name, process.run): process for process in before.processes}
    return [(old, new) for new in after.processes if (old := earlier.get((new.name, new.run)))]


def _rates(old: ProcessActivity, new: ProcessActivity, bounds_s: list[float]) -> ProcessRates:
    seconds, read = new.uptime_s - old.uptime_s, new.rows_read - old.rows_read
    lookups = np.subtract(new.lookups, old.lookups).tolist()
    pushes = np.subtract(new.pushes, old.pushes).tolist()
    return ProcessRates(
        f"shard {new.name}" if new.name.isdecimal() else new.name,
        requests_per_s=(sum(lookups) + sum(pushes)) / seconds,
        lookup_p99_ms=_p99_ms(lookups, bounds_s),
        push_p99_ms=_p99_ms(pushes, bounds_s),
        rows_read_per_s=read / seconds,
        rows_pushed_per_s=(new.rows_pushed - old.rows_pushed) / seconds,
        missed_share=_share(new.rows_missed - old.rows_missed, read),
        refusals=new.refusals - old.refusals,
        busy_share=(new.busy_s - old.busy_s) / seconds,
        cpu_share=(new.cpu_s - old.cpu_s) / seconds,
        resident_bytes=new.resident_bytes,
        size_bytes=new.size_bytes,
        memory_limit_bytes=new.memory_limit_bytes,
    )


def _p99_ms(counts: Sequence[int], bounds_s: Sequence[float]) -> float | None:
    """The upper bound of the bucket that it is in; for the last bucket, the lower bound."""
    if not sum(counts):
        return None
    bucket = int(np.searchsorted(np.cumsum(counts), 0.99 * sum(counts)))
    return round(1000 * bounds_s[min(bucket, len(bounds_s) - 1)], 6)


def _share(part: int, whole: int) -> float | None:
    return part / whole if whole else None
