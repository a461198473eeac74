"""What one engine adds to the answers of MonitoringService."""

from typing import TYPE_CHECKING, NamedTuple

from embedserve.core.activity import ProcessActivity, TableActivity
from embedserve.core.definition import TableDefinition
from embedserve.server.metrics.engine import table_limit_bytes
from embedserve.server.metrics.process import process_activity

if TYPE_CHECKING:  # it loads torch
    from embedserve.engine.shard import ShardEngine


class ShardActivity(NamedTuple):
    process: ProcessActivity
    tables: list[TableActivity]


class ShardHotKeys(NamedTuple):
    """`amounts` is by key. Those and `total` count keys of recent traffic."""

    amounts: dict[int, float]
    total: float
    sampled: int


def engine_activity(engine: "ShardEngine") -> ShardActivity:
    store = engine.store
    with engine.lock:
        meter, tables = store.meter, []
        for table in store.catalog.visible:
            if counts := meter.rows.get(table.id):
                totals = counts.read, counts.missed, counts.pushed, int(1000 * counts.last_write_s)
                tables.append(TableActivity(table.name, table.id, *totals))
        process = process_activity(
            str(engine.settings.shard),
            size_bytes=store.size_bytes,
            memory_limit_bytes=table_limit_bytes(engine),
            rows_read=meter.rows_read,
            rows_missed=meter.rows_missed,
            rows_pushed=meter.rows_pushed,
            refusals=meter.scans_cut_off,
            last_write_ms=max((table.last_write_ms for table in tables), default=0),
        )
    return ShardActivity(process, tables)


def engine_hot_keys(
    engine: "ShardEngine", table: TableDefinition, k: int, pushed: bool
) -> ShardHotKeys:
    with engine.lock:
        engine.resolve(table.ref._replace(version=0))
        sample = engine.store.meter.sampled_keys(table.id, pushed=pushed)
    sample = sample.without(table.padding_key)
    keys, amounts = sample.hottest(k)
    by_key = dict(zip(keys.tolist(), amounts.tolist(), strict=True))
    return ShardHotKeys(by_key, sample.total, len(sample.keys))
