"""What a shard's engine holds and has done. A table's series go when the table does."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from prometheus_client import Metric

from embedserve.server.metrics.families import Families

if TYPE_CHECKING:  # these load torch
    from embedserve.engine.shard import ShardEngine
    from embedserve.engine.store import Store
    from embedserve.engine.table.table import Table

_ROW_COUNTERS = {
    "pushed": "Row updates applied.",
    "duplicate": "Row updates whose key came earlier in the same batch.",
    "overflowed": "Rows that were not finite after a batch's arithmetic.",
    "read": "Rows read.",
    "missed": "Keys that were read and had no row.",
    "evicted": "Rows removed for ttl_s or max_rows.",
    "unadmitted": "Row updates dropped because their key had not reached min_count.",
}


def engine_metrics(engine: "ShardEngine") -> list[Metric]:
    families = Families(str(engine.settings.shard))
    with engine.lock:
        _add_tables(families, engine.store)
        _add_histograms(families, engine.store)
        _add_memory(families, engine)
        text = "Batches that wait for their group's step."
        families.gauge("waiting_bytes", text, engine.sequencer.waiting.size_bytes)
        families.gauge("scans_open", "Scans that have begun and not ended.", len(engine.scans))
        families.refusals({"scan_backlog_bytes": engine.store.meter.scans_cut_off})
        if storage := engine.storage:
            text = "The log that a restart would replay."
            families.gauge("log_size_bytes", text, storage.log_bytes)
            text = "The last checkpoint's time, or 0."
            families.gauge("snapshot_timestamp_seconds", text, storage.checkpoint_time_ms / 1000)
            text = "1 while the log or a checkpoint fails."
            families.gauge("storage_failed", text, bool(storage.failure))
    return list(families)


def table_limit_bytes(engine: "ShardEngine") -> int:
    limit_bytes, memory = engine.memory.limit_bytes, engine.store.device.memory()
    return min(limit_bytes, memory.table_limit_bytes) if memory else limit_bytes


def _add_memory(families: Families, engine: "ShardEngine") -> None:
    if memory := engine.store.device.memory():
        families.gauge("device_memory_used_bytes", "The NPU's memory in use.", memory.used_bytes)
        families.gauge("device_memory_total_bytes", "All of the NPU's memory.", memory.total_bytes)
    families.gauge("memory_limit_bytes", "What the tables may take.", table_limit_bytes(engine))


def _add_tables(families: Families, store: "Store") -> None:
    visible = store.catalog.visible

    def by_table(value: Callable[["Table"], float]) -> dict[tuple[str, ...], float]:
        return {(table.name,): value(store.tables[table.id]) for table in visible}

    def counted(what: str) -> dict[tuple[str, ...], float]:
        return by_table(lambda table: getattr(store.meter.rows[table.definition.id], what))

    families.gauges("table_rows", "Rows that exist.", ["table"], by_table(len))
    text = "Memory of rows, projections and index."
    families.gauges("table_size_bytes", text, ["table"], by_table(lambda table: table.size_bytes))
    text = "Memory of models' earlier versions, and of the copies that a follower is making."
    hidden = (table for table in store.tables.values() if table.definition.is_hidden)
    families.gauge("hidden_tables_size_bytes", text, sum(table.size_bytes for table in hidden))
    for what, text in _ROW_COUNTERS.items():
        families.counters(f"rows_{what}", text, ["table"], counted(what))
    text = "Group members' steps that were dropped because an earlier writer had sent them."
    families.counters("steps_repeated", text, ["table"], counted("repeated_steps"))
    text = "When its rows last changed, or 0 if they have not since the shard started."
    families.gauges("table_last_write_timestamp_seconds", text, ["table"], counted("last_write_s"))


def _add_histograms(families: Families, store: "Store") -> None:
    meter, backend = store.meter, store.device.kernels.name
    families.histograms(
        "kernel_duration_seconds",
        "Time in one kernel call.",
        ["operator", "backend", "mode"],
        {
            (operator, "cpu" if operator == "key_index" else backend, mode): seconds
            for mode, by_operator in meter.kernel_seconds.items()
            for operator, seconds in by_operator.items()
        },
    )
    families.histograms(
        "batch_rows",
        "Keys in a shard's share of one table's batch.",
        ["operation"],
        {(str(operation),): rows for operation, rows in meter.batch_rows.items()},
    )
    text = "The share of a pushed batch's keys that repeat an earlier one."
    families.histograms("duplicate_ratio", text, [], {(): meter.duplicate_ratio})
