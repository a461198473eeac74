"""What a shard's tables have done since it started. The server shows it as metrics."""

import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from embedserve.core.activity import HOT_KEYS_HALF_LIFE_S
from embedserve.core.histogram import Histogram
from embedserve.core.reads import Read
from embedserve.core.updates import Operation, Update
from embedserve.engine.key_sample import LARGEST_SAMPLE, KeySample, SampledKeys

_ROWS_BUCKETS = [4**power for power in range(11)]
_RATIO_BUCKETS = [0, 0.01, 0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.99]
# All samples of a shard together take at most 64 MiB: with many tables, each is smaller.
_SAMPLED_KEYS = 2**23
_SMALLEST_SAMPLE = 2**8


@dataclass(slots=True)
class RowCounts:
    duplicate: int = 0
    overflowed: int = 0
    missed: int = 0
    evicted: int = 0
    unadmitted: int = 0
    repeated_steps: int = 0
    last_write_s: float = 0.0  # on the wall clock; 0 if there was none since the shard started
    read_keys: KeySample = field(default_factory=KeySample)
    pushed_keys: KeySample = field(default_factory=KeySample)

    @property
    def read(self) -> int:
        return self.read_keys.seen

    @property
    def pushed(self) -> int:
        return self.pushed_keys.seen


class Meter:
    def __init__(self) -> None:
        self.rows_pushed = self.rows_read = self.rows_missed = 0  # in all tables, dropped ones too
        self.scans_cut_off = 0
        self.rows: defaultdict[int, RowCounts] = defaultdict(RowCounts)  # by table id
        self.batch_rows = defaultdict[str, Histogram](partial(Histogram, _ROWS_BUCKETS))
        self.duplicate_ratio = Histogram(_RATIO_BUCKETS)
        # By a table's mode, then by operator.
        self.kernel_seconds = {
            mode: defaultdict[str, Histogram](Histogram) for mode in ("fast", "deterministic")
        }
        self._period, self._sized_for = _period(), 0

    def pushed(self, update: Update, distinct_keys: int, overflowed_rows: int) -> None:
        rows, counts = len(update.keys), self.rows[update.table.id]
        self.rows_pushed += rows
        counts.duplicate += rows - distinct_keys
        counts.overflowed += overflowed_rows
        counts.last_write_s = time.time()
        sample = counts.pushed_keys
        sample.seen += rows
        if sample.seen > sample.due:
            sample.take(update.keys)
        self.batch_rows[update.operation].observe(rows)
        self.duplicate_ratio.observe(1 - distinct_keys / rows)

    def removed(self, update: Update, rows: int) -> None:
        if update.operation is Operation.EVICT:
            self.rows[update.table.id].evicted += rows
        else:
            self.pushed(update, len(update.keys), 0)

    def replaced(self, table_ids: Iterable[int]) -> None:
        """These tables have been given other rows, as by a restore, which counts as a write."""
        for table_id in table_ids:
            self.rows[table_id].last_write_s = time.time()

    def read(self, read: Read, missed_rows: int) -> None:
        rows = len(read.keys)
        if read.omit_rows:
            self.batch_rows["contains"].observe(rows)
            return
        counts = self.rows[read.table.id]
        self.rows_read += rows
        if missed_rows:
            if read.table.padding_key is not None:  # which never has a row, and is no miss
                missed_rows -= int(np.count_nonzero(read.keys == read.table.padding_key))
            self.rows_missed += missed_rows
            counts.missed += missed_rows
        sample = counts.read_keys
        sample.seen += rows
        if sample.seen > sample.due:
            sample.take(read.keys)
        self.batch_rows["lookup" if read.bags is None else "pool"].observe(rows)

    def sampled_keys(self, table_id: int, *, pushed: bool) -> SampledKeys:
        self._keep_samples()
        counts = self.rows[table_id]
        return (counts.pushed_keys if pushed else counts.read_keys).copy()

    def count_histograms(self) -> None:
        """Call it several times a second. It also ages the samples of keys."""
        by_operator = (each for mode in self.kernel_seconds.values() for each in mode.values())
        for histogram in (self.duplicate_ratio, *self.batch_rows.values(), *by_operator):
            histogram.count()
        self._keep_samples()

    def _keep_samples(self) -> None:
        period, table_count = _period(), len(self.rows)
        if table_count and (period, table_count) != (self._period, self._sized_for):
            capacity = min(
                max(_SAMPLED_KEYS // (2 * table_count), _SMALLEST_SAMPLE), LARGEST_SAMPLE
            )
            for counts in self.rows.values():
                for sample in (counts.read_keys, counts.pushed_keys):
                    sample.capacity = capacity
                    if period != self._period:
                        sample.fade()
        self._period, self._sized_for = period, table_count


def _period() -> int:
    """By the wall clock, so that all shards fade together and their totals can be compared."""
    return int(time.time() // HOT_KEYS_HALF_LIFE_S)
