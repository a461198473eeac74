"""What a shard's tables have done since it started. The server shows it as metrics."""

from collections import defaultdict
from dataclasses import dataclass
from functools import partial

from embedserve.core.histogram import Histogram
from embedserve.core.reads import Read
from embedserve.core.updates import Operation, Update

_ROWS_BUCKETS = [4**power for power in range(11)]
_RATIO_BUCKETS = [0, 0.01, 0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.99]


@dataclass(slots=True)
class RowCounts:
    pushed: int = 0
    duplicate: int = 0
    overflowed: int = 0
    read: int = 0
    evicted: int = 0
    unadmitted: int = 0
    repeated_steps: int = 0


class Meter:
    def __init__(self) -> None:
        self.rows_pushed = self.rows_read = 0  # in all tables, dropped ones too
        self.rows: defaultdict[int, RowCounts] = defaultdict(RowCounts)  # by table id
        self.batch_rows = defaultdict[str, Histogram](partial(Histogram, _ROWS_BUCKETS))
        self.duplicate_ratio = Histogram(_RATIO_BUCKETS)
        # By a table's mode, then by operator.
        self.kernel_seconds = {
            mode: defaultdict[str, Histogram](Histogram) for mode in ("fast", "deterministic")
        }

    def pushed(self, update: Update, distinct_keys: int, overflowed_rows: int) -> None:
        rows, counts = len(update.keys), self.rows[update.table.id]
        self.rows_pushed += rows
        counts.pushed += rows
        counts.duplicate += rows - distinct_keys
        counts.overflowed += overflowed_rows
        self.batch_rows[update.operation].observe(rows)
        self.duplicate_ratio.observe(1 - distinct_keys / rows)

    def removed(self, update: Update, rows: int) -> None:
        if update.operation is Operation.EVICT:
            self.rows[update.table.id].evicted += rows
        else:
            self.pushed(update, len(update.keys), 0)

    def read(self, read: Read) -> None:
        rows = len(read.keys)
        if read.omit_rows:
            self.batch_rows["contains"].observe(rows)
            return
        self.rows_read += rows
        self.rows[read.table.id].read += rows
        self.batch_rows["lookup" if read.bags is None else "pool"].observe(rows)

    def count_histograms(self) -> None:
        by_operator = (each for mode in self.kernel_seconds.values() for each in mode.values())
        for histogram in (self.duplicate_ratio, *self.batch_rows.values(), *by_operator):
            histogram.count()
