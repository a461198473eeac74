"""What a shard's tables have done since it started. The server shows it as metrics."""

import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from embedserve.core.activity import HOT_KEYS_HALF_LIFE_S
from embedserve.core.histogram import Histogram
from embedserve.core.limits import MIB
from embedserve.core.reads import Read
from embedserve.core.updates import Operation, Update
from embedserve.engine.key_sample import LARGEST_SAMPLE_BYTES, MOST_BATCHES, KeySample, SampledKeys

_ROWS_BUCKETS = [4**power for power in range(11)]
_RATIO_BUCKETS = [0, 0.01, 0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.99]
# The samples share their memory, and those in use share the number of batches they take from.
_ALL_SAMPLES_BYTES, _FEWEST_BATCHES = 64 * MIB, 1_024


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
        self._observe_lookup = self.batch_rows["lookup"].observe
        self._observe_pool = self.batch_rows["pool"].observe
        self._second = _second()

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
        (self._observe_lookup if read.bags is None else self._observe_pool)(rows)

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
        """Once per second, divide the limits among the samples.

        They fade by the wall clock, so that all shards do so together and can be compared.
        """
        earlier, self._second = self._second, _second()
        if earlier == self._second:
            return
        samples = [
            s for counts in self.rows.values() for s in (counts.read_keys, counts.pushed_keys)
        ]
        in_use = sum(not sample.is_empty for sample in samples)
        fades = earlier // HOT_KEYS_HALF_LIFE_S != self._second // HOT_KEYS_HALF_LIFE_S
        for sample in samples:
            sample.most_bytes = min(_ALL_SAMPLES_BYTES // len(samples), LARGEST_SAMPLE_BYTES)
            sample.most_batches = max(MOST_BATCHES // max(1, in_use), _FEWEST_BATCHES)
            if fades and not sample.is_empty:
                sample.fade()


def _second() -> int:
    return int(time.time())
