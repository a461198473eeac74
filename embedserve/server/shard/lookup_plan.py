"""What a shard works out once for each shape of lookup, so that the next brings only its keys."""

from collections.abc import Sequence

import numpy as np

from embedserve.core.catalog import Catalog
from embedserve.core.dtypes import INT64
from embedserve.core.limits import STREAMED_REPLY_BYTES
from embedserve.core.reads import Read
from embedserve.engine.shard import ShardEngine
from embedserve.engine.table.repeats import FEWEST_SLOTS
from embedserve.wire.messages.lookups import LookupFields, checked_tensors
from embedserve.wire.messages.payload import REMEMBERED_BATCHES, Encoded
from embedserve.wire.messages.replies import around_rows

_BYTE = np.dtype(np.uint8)
_NO_KEYS = np.empty(0, INT64)


class LookupPlan:
    """The checked `reads` of a request, which hold for `catalog` and for a payload of that size."""

    def __init__(
        self, request: LookupFields, reads: list[Read], catalog: Catalog, payload_bytes: int
    ) -> None:
        self.catalog, self.payload_bytes, self._reads = catalog, payload_bytes, reads
        self._steps = [
            (read, len(read.keys), fields, bool(fields.bags or read.table.key_limit))
            for read, fields in zip(reads, request.reads, strict=True)
        ]
        self._head, self._tail = around_rows(request.id, reads)
        self._row_bytes = sum(read.row_bytes for read in reads)
        self._unbind()

    @staticmethod
    def suits(reads: Sequence[Read]) -> bool:
        """Whether their answer is always one reply of packed rows alone, back to back."""
        return (
            0 < len(reads) <= REMEMBERED_BATCHES
            and sum(read.reply_bytes for read in reads) <= STREAMED_REPLY_BYTES
            and not any(read.plain or read.needs_found for read in reads)
            and not any(read.allows_places and len(read.keys) >= FEWEST_SLOTS for read in reads)
            and not any(read.row_bytes % 4 for read in reads[:-1])  # or the next is misaligned
        )

    def serve(self, engine: ShardEngine, payload: memoryview) -> Encoded:
        """Reads this payload's keys straight into their reply. Hold the engine's lock."""
        rows = np.empty(self._row_bytes, _BYTE)
        try:
            for read, count, fields, can_be_wrong in self._steps:
                read.keys = keys = np.ndarray(count, INT64, payload, fields.keys.offset)
                if can_be_wrong or not keys.flags.aligned:
                    read.keys, read.bags = checked_tensors(read.table, payload, fields)
            engine.read_into(self._reads, rows)
        finally:
            self._unbind()
        return [self._head, rows.data, self._tail]

    def _unbind(self) -> None:
        for read in self._reads:  # or the plan would keep the request in memory
            read.keys, read.bags = _NO_KEYS, None
