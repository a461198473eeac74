"""The request and the response of a top_k."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from embedserve.core.definition import TableDefinition, TableRef
from embedserve.core.dtypes import FLOAT32, INT64, Array
from embedserve.core.errors import InvalidArgument
from embedserve.core.inputs import as_keys, as_offsets, as_values
from embedserve.core.retrieval import (
    KeyLists,
    Metric,
    Ranking,
    Search,
    check_search_size,
    check_searchable,
)
from embedserve.v1 import common_pb2
from embedserve.v1 import retrieval_pb2 as pb
from embedserve.wire.http2.frames import Buffer
from embedserve.wire.messages.definitions import decode_ref
from embedserve.wire.messages.payload import Encoded, PayloadLayout, parse
from embedserve.wire.messages.tensors import TensorField, decode_keys, tensor_field, unpack

_METRICS: dict[int, Metric] = {
    pb.METRIC_UNSPECIFIED: "dot",
    pb.METRIC_DOT: "dot",
    pb.METRIC_COSINE: "cosine",
}
_FLOAT64 = np.dtype(np.float64)


class RankingReply(NamedTuple):
    """A `TopKResponse`, as a `Link` wants a reply."""

    id: int
    error: common_pb2.Error | None
    response: pb.TopKResponse


def encode_search(search: Search, timeout_ms: int, max_staleness_s: float) -> Encoded:
    message = pb.TopKRequest(
        table=search.table.ref._asdict(),
        query_count=len(search.queries),
        k=search.k,
        metric=f"METRIC_{search.metric.upper()}",
        projection=search.projection,
        timeout_ms=timeout_ms,
        max_staleness_s=max_staleness_s,
    )
    fields: list[tuple[Array, Any]] = [(search.queries, message.packed_queries)]
    for lists, field in ((search.exclude, message.exclude), (search.among, message.among)):
        if lists is not None:
            fields.append((lists.keys, field.packed_keys))
            fields += [] if lists.offsets is None else [(lists.offsets, field.packed_offsets)]
    return _pack(message, fields)


def measure_search(request: pb.TopKRequest, table: TableDefinition) -> tuple[int, int]:
    """Its results, and the numbers that it carries. Refuses too many, and decodes none."""
    query_count = request.query_count or 1
    elements = _count(tensor_field(request.packed_queries, request.queries), 4)
    listed = [
        _count(tensor_field(packed, plain), 8)
        for lists in (request.exclude, request.among)
        for packed, plain in (
            (lists.packed_keys, lists.keys),
            (lists.packed_offsets, lists.offsets),
        )
    ]
    check_search_size(table, query_count, elements, request.k, max(listed))
    return query_count * request.k, elements + sum(listed)


def decode_search(
    request: pb.TopKRequest, payload: memoryview, resolve: Callable[[TableRef], TableDefinition]
) -> Search:
    table, query_count = resolve(decode_ref(request.table)), request.query_count or 1
    check_searchable(table)
    measure_search(request, table)
    if not request.k:
        raise InvalidArgument(f"{table}: k must be at least 1")
    if request.metric not in _METRICS:
        raise InvalidArgument(f"{table}: there is no metric {request.metric}")
    if not request.max_staleness_s >= 0:
        raise InvalidArgument(f"max_staleness_s must be at least 0; got {request.max_staleness_s}")
    dim = table.projection(request.projection).dim if request.projection else table.dim
    field = tensor_field(request.packed_queries, request.queries)
    numbers = unpack(payload, field, FLOAT32, table, "queries", _FLOAT64)
    if len(numbers) != query_count * dim:
        raise InvalidArgument(
            f"{table}: the queries have {len(numbers)} numbers; expected {query_count} of dim {dim}"
        )
    queries = as_values(table, numbers.reshape(-1, dim), None, stored=False, what="queries")
    exclude, among = (
        _decode_lists(table, request, payload, name) if request.HasField(name) else None
        for name in ("exclude", "among")
    )
    options = _METRICS[request.metric], request.projection
    return Search(table, queries, request.k, *options, exclude, among, request.max_staleness_s)


def encode_ranking(request: pb.TopKRequest, search: Search, ranking: Ranking) -> Encoded:
    table, (keys, scores) = search.table, ranking
    message = pb.TopKResponse(
        id=request.id,
        width=keys.shape[1],
        projection_version=table.projection(search.projection).version if search.projection else 0,
        published_version=table.published_version,
    )
    if not len(request.queries):
        return _pack(message, [(keys, message.packed_keys), (scores, message.packed_scores)])
    message.keys.extend(keys.ravel().tolist())
    message.scores.extend(scores.ravel().tolist())
    return [message.SerializeToString()]


def parse_ranking(data: Buffer) -> tuple[RankingReply, memoryview]:
    response, payload = parse(pb.TopKResponse, data)
    error = response.error if response.error.code else None
    return RankingReply(response.id, error, response), payload


def decode_ranking(query_count: int, reply: RankingReply, payload: memoryview) -> Ranking:
    """From a packed response, as views of it."""
    response = reply.response
    keys = unpack(payload, tensor_field(response.packed_keys), INT64, "a ranking", "keys")
    scores = unpack(payload, tensor_field(response.packed_scores), FLOAT32, "a ranking", "scores")
    return Ranking(*(each.reshape(query_count, response.width) for each in (keys, scores)))


def _decode_lists(
    table: TableDefinition, request: pb.TopKRequest, payload: memoryview, name: str
) -> KeyLists:
    lists, query_count = getattr(request, name), request.query_count or 1
    keys = as_keys(table, decode_keys(table, payload, tensor_field(lists.packed_keys, lists.keys)))
    field = tensor_field(lists.packed_offsets, lists.offsets)
    offsets = unpack(payload, field, INT64, table, "offsets")
    if not len(offsets):
        return KeyLists(keys)
    if len(offsets) != query_count + 1:
        raise InvalidArgument(
            f"{table}: {name} has {len(offsets)} offsets; expected none, or {query_count + 1}, "
            "one more than there are queries"
        )
    return KeyLists(keys, as_offsets(table, offsets, len(keys), has_last=True))


def _count(field: TensorField, item_bytes: int) -> int:
    return field.plain_count + field.length // item_bytes


def _pack(message: Any, fields: list[tuple[Array, Any]]) -> Encoded:
    layout = PayloadLayout()
    for array, packed in fields:
        layout.place(array.nbytes, packed)
    return layout.finish(message).pack([array.reshape(-1) for array, _ in fields])
