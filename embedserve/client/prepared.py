"""The commonest lookups, worked out once for each shape, since a small one's time is all Python."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from embedserve.client.session import Session
from embedserve.core.definition import TableRef
from embedserve.core.dtypes import INT64, Array, DType, Keys
from embedserve.core.errors import Error, NotFound
from embedserve.core.limits import MIB
from embedserve.core.reads import Missing, Read
from embedserve.routing.link import Request
from embedserve.routing.remote import RemoteEndpoint
from embedserve.wire.messages.lookups import lookup_layout
from embedserve.wire.messages.payload import REMEMBERED_BATCHES, REMEMBERED_SHAPES
from embedserve.wire.messages.replies import ReplyFields, decode_results

# With more keys, it pays to have repeated rows sent once.
_MOST_KEYS = 511
_MOST_BYTES = MIB


class PreparedLookup:
    """The rows themselves, for so many keys of each table, from one endpoint that checks them."""

    def __init__(self, endpoint: RemoteEndpoint, reads: list[Read], timeout_s: float) -> None:
        self._link, self._reads = endpoint.lookups, reads
        timeout_ms = min(math.ceil(1000 * timeout_s), 2**32 - 1)
        self._layout = lookup_layout(reads, timeout_ms, [], endpoint.max_staleness_s)
        self._reply: ReplyFields | None = None  # the last, which `_views` are for
        self._views: list[tuple[tuple[int, int], DType, int]] = []
        self._payload_bytes = 0

    def send(
        self, batches: Sequence[Keys], deadline: float, done: Callable[[list[Array] | Error], None]
    ) -> None:
        """As `Endpoint.look_up`."""
        self._link.send(Request(self._layout.pack(batches), deadline, done, self._decode))

    def _decode(self, reply: ReplyFields, payload: memoryview) -> list[Array]:
        if reply is self._reply and len(payload) == self._payload_bytes:
            return [np.ndarray(shape, dtype, payload, at) for shape, dtype, at in self._views]
        results = decode_results(self._reads, reply, payload)
        self._views = [
            ((read.row_count, read.dim), read.dtype, fields.rows.offset)
            for read, fields in zip(self._reads, reply.results, strict=True)
        ]
        self._reply, self._payload_bytes = reply, len(payload)
        return [result.rows for result in results]


class PreparedLookups:
    """Those of one client, for as long as its tables and its route stay the same."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._catalog, self._shard_map = session.catalog, session.connector.shard_map
        self._by_shape: dict[tuple[Any, ...], PreparedLookup | None] = {}
        self._seen_once: set[tuple[Any, ...]] = set()  # since many shapes never come again

    def find(
        self, refs: Sequence[TableRef], batches: Sequence[Any], missing: Missing, timeout_s: float
    ) -> PreparedLookup | None:
        """None unless `batches` can be sent as they are, and a call of this shape came before."""
        counts = []
        for keys in batches:
            if type(keys) is not np.ndarray or keys.dtype is not INT64 or keys.strides != (8,):
                return None
            if len(keys) > _MOST_KEYS:
                return None
            counts.append(len(keys))
        if type(missing) is not str or missing not in ("initial", "zeros"):
            return None
        session, shape = self._session, (missing, timeout_s, *refs, *counts)
        catalog, shard_map = session.catalog, session.connector.shard_map
        if catalog is not self._catalog or shard_map is not self._shard_map:
            self._catalog, self._shard_map, self._by_shape = catalog, shard_map, {}
        by_shape, seen_once = self._by_shape, self._seen_once
        if prepared := by_shape.get(shape):
            return prepared
        if shape in seen_once and shape not in by_shape:
            prepared = by_shape[shape] = self._prepare(refs, counts, missing, timeout_s)
        elif len(seen_once) >= REMEMBERED_SHAPES:
            self._by_shape, self._seen_once = {}, {shape}
        else:
            seen_once.add(shape)
        return prepared

    def _prepare(
        self, refs: Sequence[TableRef], counts: list[int], missing: Missing, timeout_s: float
    ) -> PreparedLookup | None:
        endpoints = self._shard_map.endpoints if self._shard_map else ()
        if len(endpoints) != 1 or not isinstance(endpoints[0], RemoteEndpoint):
            return None
        if not 0 < len(refs) <= REMEMBERED_BATCHES:
            return None
        try:
            tables = list(map(self._catalog.resolve, refs))
        except NotFound:
            return None
        keys = np.empty(max(counts), INT64)
        reads = [Read(table, keys[:n], missing) for table, n in zip(tables, counts, strict=True)]
        if sum(read.touched_bytes for read in reads) > _MOST_BYTES:
            return None
        return PreparedLookup(endpoints[0], reads, timeout_s)
