"""Users' queries as a search, which goes to every shard by the route that rows take."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, get_args

import numpy as np

from embedserve.client.lookup import as_projection_name
from embedserve.client.retries import Retries
from embedserve.client.session import Session
from embedserve.core.deadline import Deadline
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
    merged,
)
from embedserve.core.scalars import as_integer
from embedserve.routing.searches import rank_shares


@dataclass(slots=True)
class TopK:
    """The arguments of `top_k`, as a search that can be made anew when its table changes."""

    queries: Any
    k: int
    metric: Metric
    projection: str | None
    exclude: Any
    among: Any
    is_batch: bool = False

    def search(self, table: TableDefinition) -> Search:
        check_searchable(table)
        if not (isinstance(self.metric, str) and self.metric in get_args(Metric)):
            raise InvalidArgument(f"{table}: metric must be dot or cosine; got {self.metric!r:.80}")
        k = as_integer(self.k, f"{table}: k", 1, 2**63 - 1)
        projection = "" if self.projection is None else as_projection_name(self.projection)
        dim = table.projection(projection).dim if projection else table.dim
        given = as_values(table, self.queries, None, stored=False, what="queries")
        if given.ndim not in (1, 2) or given.shape[-1] != dim:
            raise InvalidArgument(
                f"{table}: queries have shape {given.shape}; expected ({dim},) or (queries, {dim})"
            )
        self.is_batch, queries = given.ndim == 2, given.reshape(-1, dim).astype(FLOAT32, copy=False)
        exclude = _as_key_lists(table, self.exclude, "exclude", len(queries))
        among = _as_key_lists(table, self.among, "among", len(queries))
        search = Search(table, queries, k, self.metric, projection, exclude, among)
        check_search_size(table, len(queries), queries.size, k, search.listed_keys)
        return search


async def fetch_top_k(
    session: Session, table: TableRef, call: TopK, timeout_s: float | None
) -> tuple[Array, Array, int]:
    """Keys and scores with as many axes as the queries, and the version that `publish` gave."""
    deadline = session.deadline(timeout_s)
    find = partial(_find, table, call.search, deadline)
    search, (keys, scores) = await session.on_any_server(find, deadline)
    version = search.table.published_version
    return (keys, scores, version) if call.is_batch else (keys[0], scores[0], version)


async def _find(
    table: TableRef,
    build: Callable[[TableDefinition], Search],
    deadline: Deadline,
    session: Session,
) -> tuple[Search, Ranking]:
    if not session.is_ready:
        await session.get_ready(deadline)
    catalog, retries = session.catalog, None
    while True:
        try:
            search = build(session.catalog.resolve(table))
            return search, await _rank(session, search, deadline)
        except Error as error:
            if error.status_name == "UNIMPLEMENTED":
                await session.require("top_k", deadline)
            retries = retries or Retries(session, deadline, catalog)
            await retries.after(error)


async def _rank(session: Session, search: Search, deadline: Deadline) -> Ranking:
    if not len(search.queries):
        return Ranking(np.empty((0, search.k), INT64), np.empty((0, search.k), FLOAT32))
    shard_map = session.shard_map
    shares = search.shares(len(shard_map.endpoints))
    return merged(await rank_shares(session.runtime, shard_map, shares, deadline.at), search.k)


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
