"""What a shard works out once for each shape of lookup, so that the next brings only its keys."""

from collections.abc import Sequence

import numpy as np

from embedserve.core.dtypes import INT64, Array
from embedserve.core.limits import STREAMED_REPLY_BYTES
from embedserve.core.reads import Read, Result
from embedserve.engine.shard import ShardEngine
from embedserve.engine.table.repeats import FEWEST_SLOTS
from embedserve.wire.messages.lookups import LookupFields, checked_tensors
from embedserve.wire.messages.payload import REMEMBERED_BATCHES, Encoded
from embedserve.wire.messages.replies import around_rows, encode_replies
from embedserve.wire.messages.stencils import FEWEST_BATCHES

_BYTE = np.dtype(np.uint8)
_NO_KEYS = np.empty(0, INT64)


class LookupPlan:
    """The checked `reads` of a request, which hold for `catalog` and for a payload of that size.

    They are packed, and one reply answers them.
    """

    def __init__(
        self, engine: ShardEngine, request: LookupFields, reads: list[Read], payload_bytes: int
    ) -> None:
        self.catalog, self.payload_bytes = engine.store.catalog, payload_bytes
        self._id, self._reads = request.id, reads
        self._steps = [
            (read, len(read.keys), fields, bool(fields.bags or read.table.key_limit))
            for read, fields in zip(reads, request.reads, strict=True)
        ]
        self._ends = around_rows(request.id, reads) if _can_read_into(engine, reads) else None
        self._row_bytes = sum(read.row_bytes for read in reads)
        self._unbind()

    @classmethod
    def of(
        cls, engine: ShardEngine, request: LookupFields, reads: list[Read], payload_bytes: int
    ) -> "LookupPlan | None":
        return cls(engine, request, reads, payload_bytes) if _fit_one_reply(reads) else None

    def serve(self, engine: ShardEngine, payload: memoryview) -> list[Encoded]:
        """The reply for this payload's keys and bags. Hold the engine's lock."""
        reads = self._reads
        try:
            for read, count, fields, can_be_wrong in self._steps:
                read.keys = keys = np.ndarray(count, INT64, payload, fields.keys.offset)
                if can_be_wrong or not keys.flags.aligned:
                    read.keys, read.bags = checked_tensors(read.table, payload, fields)
            if self._ends is None:
                return encode_replies(self._id, reads, engine.read(reads), streamed=False)
            rows = np.empty(self._row_bytes, _BYTE)
            engine.read_into(reads, rows)
            return [[self._ends[0], rows.data, self._ends[1]]]
        finally:
            self._unbind()

    def _unbind(self) -> None:
        for read in self._reads:  # or the plan would keep the request in memory
            read.keys, read.bags = _NO_KEYS, None


def read_unplanned(
    engine: ShardEngine, request_id: int, reads: list[Read], *, streamed: bool
) -> list[Encoded]:
    """The reply for a shape without a plan. With many tables, most shapes never come again."""
    if (rows := _read_together(engine, reads)) is None:
        return encode_replies(request_id, reads, engine.read(reads), streamed=streamed)
    before, after = around_rows(request_id, reads)
    return [[before, rows.data, after]]


def read_in_process(engine: ShardEngine, reads: Sequence[Read]) -> list[Result]:
    """As `engine.read`, but the rows of many tables are views of one array."""
    if (rows := _read_together(engine, reads)) is None:
        return engine.read(reads)
    results, start = [], 0
    for read in reads:
        own: Array = np.ndarray((read.row_count, read.dim), read.dtype, rows.data, start)
        results.append(Result(own, None, read.projection_version))
        start += own.nbytes
    return results


def _read_together(engine: ShardEngine, reads: Sequence[Read]) -> Array | None:
    """The bytes of all their rows, if there are enough reads for that to pay."""
    if len(reads) < FEWEST_BATCHES or not (_fit_one_reply(reads) and _can_read_into(engine, reads)):
        return None
    rows = np.empty(sum([read.row_bytes for read in reads]), _BYTE)
    engine.read_into(reads, rows)
    return rows


def _fit_one_reply(reads: Sequence[Read]) -> bool:
    """And are packed."""
    if not 0 < len(reads) <= REMEMBERED_BATCHES or any(read.plain for read in reads):
        return False
    return sum([read.reply_bytes for read in reads]) <= STREAMED_REPLY_BYTES


def _can_read_into(engine: ShardEngine, reads: Sequence[Read]) -> bool:
    """Whether the reply is always rows alone, which can be read straight into it, back to back."""
    for read in reads:
        if read.needs_found or (read.allows_places and len(read.keys) >= FEWEST_SLOTS):
            return False
        if read.dtype.itemsize < 4 and read.row_bytes % 4 and read is not reads[-1]:
            return False  # the next would be misaligned
    return not engine.store.device.is_remote  # which does better to read all tables in one batch
