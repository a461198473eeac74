"""Finds the best rows for users' queries. The gateway asks the shards, and merges their answers."""

from typing import Any, get_args

import numpy as np

from embedserve.client.lookup import as_projection_name
from embedserve.client.session import Session
from embedserve.core.deadline import Deadline, as_timeout_ms
from embedserve.core.definition import TableDefinition, TableRef
from embedserve.core.dtypes import FLOAT32, INT64, Array
from embedserve.core.errors import Error, InvalidArgument
from embedserve.core.inputs import as_keys, as_values
from embedserve.core.retrieval import (
    KeyLists,
    Metric,
    Ranking,
    Search,
    check_search_size,
    check_searchable,
)
from embedserve.core.scalars import as_integer
from embedserve.v1.retrieval_pb2 import TopKResponse
from embedserve.wire.messages.retrieval import decode_ranking, encode_search


async def fetch_top_k(
    session: Session,
    table: TableDefinition,
    queries: Any,
    k: int,
    metric: Metric,
    projection: str | None,
    exclude: Any,
    among: Any,
    timeout_s: float | None,
) -> tuple[Array, Array, int]:
    """Keys and scores with as many axes as `queries`, and the version that `publish` gave them."""
    deadline = session.deadline(timeout_s)
    check_searchable(table)
    if not (isinstance(metric, str) and metric in get_args(Metric)):
        raise InvalidArgument(f"{table}: metric must be dot or cosine; got {metric!r:.80}")
    k = as_integer(k, f"{table}: k", 1, 2**63 - 1)
    name = "" if projection is None else as_projection_name(projection)
    given = as_values(table, queries, None, stored=False, what="queries")
    # A projection may have been replaced by one of another dim, so the server checks that.
    if given.ndim not in (1, 2) or not (name or given.shape[-1] == table.dim):
        dim = "the projection's dim" if name else table.dim
        raise InvalidArgument(
            f"{table}: queries have shape {given.shape}; expected ({dim},) or (queries, {dim})"
        )
    matrix = np.atleast_2d(given).astype(FLOAT32, copy=False)
    exclude = _as_key_lists(table, exclude, "exclude", len(matrix))
    among = _as_key_lists(table, among, "among", len(matrix))
    listed_keys = max(len(lists.keys) if lists else 0 for lists in (exclude, among))
    check_search_size(table, len(matrix), matrix.size, k, listed_keys)
    if not len(matrix):
        return np.empty((0, k), INT64), np.empty((0, k), FLOAT32), table.published_version
    search = Search(table, matrix, k, metric, name, exclude, among)
    (keys, scores), version = await session.on_any_server(
        lambda server: _ask(server, search, deadline), deadline
    )
    return (keys, scores, version) if given.ndim == 2 else (keys[0], scores[0], version)


async def _ask(session: Session, search: Search, deadline: Deadline) -> tuple[Ranking, int]:
    table = TableRef(search.table.name, search.table.id)  # at whichever version it has by now
    request = encode_search(search, table, as_timeout_ms(deadline.at))
    try:
        response, payload = await session.fetch("TopK", request, TopKResponse, deadline)
    except Error as error:
        if error.status_name == "UNIMPLEMENTED":
            await session.require("top_k", deadline)
        raise
    return decode_ranking(response, payload, len(search.queries)), response.published_version


def _as_key_lists(table: TableDefinition, given: Any, what: str, count: int) -> KeyLists | None:
    """From flat keys for all `count` queries, or from a matrix or a list of lists, one for each."""
    if given is None:
        return None
    if isinstance(given, list | tuple) and given and _is_collection(given[0]):
        lists = [as_keys(table, _listed(keys)) for keys in given]
    elif (keys := as_keys(table, _listed(given))).ndim < 2:
        return KeyLists(keys.reshape(-1))
    else:
        lists = list(keys)
    if len(lists) != count or any(keys.ndim != 1 for keys in lists):
        raise InvalidArgument(
            f"{table}: {what} must be one flat list of keys, or one for each of the {count} "
            f"queries; got {len(lists)} lists" + ", not all flat" * (len(lists) == count)
        )
    offsets = np.cumsum([0, *map(len, lists)], dtype=INT64)
    return KeyLists(np.concatenate([np.empty(0, INT64), *lists]), offsets)


def _is_collection(given: Any) -> bool:
    return isinstance(given, list | tuple | range | set | frozenset) or np.ndim(given) > 0


def _listed(given: Any) -> Any:
    return list(given) if isinstance(given, set | frozenset) else given
