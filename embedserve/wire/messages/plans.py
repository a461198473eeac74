"""What a shard works out once for each shape of lookup, so that the next brings only its keys."""

from collections.abc import Sequence

import numpy as np

from embedserve.core.catalog import Catalog
from embedserve.core.dtypes import INT64, Array
from embedserve.core.inputs import as_keys
from embedserve.core.limits import STREAMED_REPLY_BYTES
from embedserve.core.reads import Read, Result
from embedserve.wire.messages.lookups import LookupFields, checked_bags
from embedserve.wire.messages.payload import REMEMBERED_BATCHES, Encoded, PayloadLayout
from embedserve.wire.messages.replies import encode_replies, packed_layout

_NO_KEYS = np.empty(0, INT64)


class LookupPlan:
    """The checked `reads` of a request, which hold for `catalog` and for a payload of that size.

    One thread uses it, for one request at a time: `bind`, read, `replies`.
    """

    def __init__(
        self,
        request: LookupFields,
        reads: list[Read],
        catalog: Catalog,
        payload_bytes: int,
        may_fill: bool,
    ) -> None:
        self.catalog, self.payload_bytes = catalog, payload_bytes
        self.filled_bytes = 0  # unless the rows can be read straight into the reply
        self._id, self._reads, self._may_fill = request.id, reads, may_fill
        self._steps = [
            (read, len(read.keys), fields.keys.offset, fields)
            for read, fields in zip(reads, request.reads, strict=True)
        ]
        self._layout: PayloadLayout | None = None  # of a reply that has nothing but rows

    @staticmethod
    def suits(reads: Sequence[Read]) -> bool:
        """Whether they are packed, and are answered by one reply without masks of found keys."""
        return (
            len(reads) <= REMEMBERED_BATCHES
            and not any(read.plain or read.needs_found for read in reads)
            and sum(read.reply_bytes for read in reads) <= STREAMED_REPLY_BYTES
        )

    def bind(self, payload: memoryview) -> list[Read]:
        """The reads, now with this payload's keys and bags, which are checked."""
        for read, count, offset, fields in self._steps:
            keys = np.frombuffer(payload, INT64, count, offset)
            read.keys = keys if keys.flags.aligned else keys.copy()
            if read.table.key_limit is not None:
                as_keys(read.table, read.keys)
            if fields.bags:
                read.bags = checked_bags(read.table, count, payload, fields)
        return self._reads

    def replies(self, results: Sequence[Result]) -> list[Encoded]:
        self._unbind()
        rows = [result.rows for result in results if result.places is None]
        if len(rows) < len(results):
            return encode_replies(self._id, self._reads, results, streamed=False)
        if self._layout is None:
            self._layout = packed_layout(self._id, results, [])
            if self._may_fill and self._layout.is_gapless:
                self.filled_bytes = sum(each.nbytes for each in rows)
        return [self._layout.pack(rows)]

    def filled_replies(self, rows: Array) -> list[Encoded]:
        """`replies`, from all the rows in one uint8 array of `filled_bytes`."""
        self._unbind()
        assert self._layout
        return [self._layout.pack_gapless(rows.data)]

    def _unbind(self) -> None:
        for read in self._reads:  # or the plan would keep the request in memory
            read.keys, read.bags = _NO_KEYS, None
