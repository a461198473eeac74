"""What a shard's tables hold and do. A table's series go when the table does."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from embedserve.core.definition import TableDefinition
from embedserve.core.reads import Read
from embedserve.core.updates import Operation, Update
from embedserve.engine.meter import Meter
from embedserve.engine.store import Store
from embedserve.server.metrics.histograms import SECONDS_BUCKETS, Histograms

_TABLE_COUNTERS = {
    "pushed": "Row updates applied.",
    "duplicate": "Row updates whose key came earlier in the same batch.",
    "overflowed": "Rows that were not finite after a batch's arithmetic.",
    "read": "Rows read.",
    "evicted": "Rows removed for ttl_s or max_rows.",
    "unadmitted": "Row updates dropped because their key had not reached min_count.",
}


class ShardMeter(Meter):
    def __init__(self, registry: CollectorRegistry, shard: str, store: Store) -> None:
        self._shard, self._store = shard, store
        self._counts: defaultdict[int, Counter[str]] = defaultdict(Counter)
        self.rows_pushed = self.rows_read = 0  # in all tables, dropped ones too
        self._backend = store.device.kernels.name
        self._kernel_seconds = Histograms(
            registry,
            "embedserve_kernel_duration_seconds",
            "Time in one kernel call.",
            shard,
            ["operator", "backend", "mode"],
            SECONDS_BUCKETS,
        )
        self._batch_rows = Histograms(
            registry,
            "embedserve_batch_rows",
            "Keys in a shard's share of one table's batch.",
            shard,
            ["operation"],
            [4**power for power in range(11)],
        )
        self._duplicate_ratio = Histograms(
            registry,
            "embedserve_duplicate_ratio",
            "The share of a pushed batch's keys that repeat an earlier one.",
            shard,
            [],
            [0, 0.01, 0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.99],
        )

    def kernel(self, operator: str, table: TableDefinition, seconds: float) -> None:
        backend = "cpu" if operator == "key_index" else self._backend
        self._kernel_seconds.observe(seconds, operator, backend, table.mode)

    def pushed(self, update: Update, distinct_keys: int, overflowed_rows: int) -> None:
        rows, counts = len(update.keys), self._counts[update.table.id]
        self.rows_pushed += rows
        counts["pushed"] += rows
        counts["duplicate"] += rows - distinct_keys
        counts["overflowed"] += overflowed_rows
        self._batch_rows.observe(rows, update.operation)
        self._duplicate_ratio.observe(1 - distinct_keys / rows)

    def removed(self, update: Update, rows: int) -> None:
        if update.operation is Operation.EVICT:
            self._counts[update.table.id]["evicted"] += rows
        else:
            self.pushed(update, len(update.keys), 0)

    def unadmitted(self, update: Update, rows: int) -> None:
        self._counts[update.table.id]["unadmitted"] += rows

    def read(self, read: Read) -> None:
        if not read.omit_rows:
            self.rows_read += len(read.keys)
            self._counts[read.table.id]["read"] += len(read.keys)
        kind = "contains" if read.omit_rows else "lookup" if read.bags is None else "pool"
        self._batch_rows.observe(len(read.keys), kind)

    def forget_dropped(self) -> None:
        for table_id in self._counts.keys() - self._store.tables.keys():
            del self._counts[table_id]

    def table_families(self) -> Iterator[Metric]:
        labels = ["shard", "table"]
        rows = GaugeMetricFamily("embedserve_table_rows", "Rows that exist.", labels=labels)
        size = GaugeMetricFamily(
            "embedserve_table_size_bytes", "Memory of rows, projections and index.", labels=labels
        )
        counters = {
            what: CounterMetricFamily(f"embedserve_rows_{what}", text, labels=labels)
            for what, text in _TABLE_COUNTERS.items()
        }
        for table_id, table in self._store.tables.items():
            values = [self._shard, table.definition.name]
            rows.add_metric(values, len(table))
            size.add_metric(values, table.size_bytes)
            for what, family in counters.items():
                family.add_metric(values, self._counts[table_id][what])
        yield from (rows, size, *counters.values())

    def gauge(self, name: str, text: str, value: float) -> Metric:
        family = GaugeMetricFamily(f"embedserve_{name}", text, labels=["shard"])
        family.add_metric([self._shard], value)
        return family
