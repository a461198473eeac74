"""What a shard says of itself: its status, and its metrics."""

import os
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Metric

from embedserve.core.reports import ShardStatus
from embedserve.engine.memory_limit import MemoryLimit
from embedserve.engine.ordering.sequencer import Sequencer
from embedserve.engine.storage import ShardStorage
from embedserve.engine.store import Store
from embedserve.server.metrics.engine import ShardMeter


@dataclass(frozen=True)
class Reporter:
    """Call it under the shard's lock."""

    shard: int
    store: Store
    storage: ShardStorage | None
    registry: CollectorRegistry
    meter: ShardMeter
    memory: MemoryLimit
    sequencer: Sequencer

    def status(self, node: str) -> ShardStatus:
        tables, storage = self.store.tables.values(), self.storage
        lost = ", ".join(repr(self.store.catalog.by_id[id_].name) for id_ in self.store.lost)
        return ShardStatus(
            self.shard,
            up=True,
            pid=os.getpid(),
            node=node,
            device=self.store.device.name,
            rows=sum(map(len, tables)),
            size_bytes=sum(table.size_bytes for table in tables),
            log_bytes=storage.log_bytes if storage else 0,
            snapshot_ms=storage.snapshot_time_ms if storage else 0,
            problem=(storage.failure or "") if storage else lost and f"lost the rows of {lost}",
            rows_pushed=self.meter.rows_pushed,
            rows_read=self.meter.rows_read,
        )

    def metrics(self) -> list[Metric]:
        gauge, waiting_bytes = self.meter.gauge, self.sequencer.waiting.size_bytes
        families = [
            *self.registry.collect(),
            *self.meter.table_families(),
            gauge("memory_limit_bytes", "What the tables may take.", self.memory.limit_bytes),
            gauge("waiting_bytes", "Batches that wait for their group's step.", waiting_bytes),
        ]
        if storage := self.storage:
            snapshot_s = storage.snapshot_time_ms / 1000
            families += [
                gauge("log_size_bytes", "The log that a restart would replay.", storage.log_bytes),
                gauge("snapshot_timestamp_seconds", "The last snapshot's time, or 0.", snapshot_s),
                gauge(
                    "storage_failed", "1 while the log or a snapshot fails.", bool(storage.failure)
                ),
            ]
        return families
