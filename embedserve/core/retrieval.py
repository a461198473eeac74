"""A search for the rows that score best against some queries, and what it finds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from embedserve.core.definition import TableDefinition
from embedserve.core.dtypes import Array, Keys, Positions
from embedserve.core.errors import InvalidArgument, ResourceExhausted
from embedserve.core.hashing import positions_by_owner, shard_of
from embedserve.core.limits import MAX_LISTED_KEYS, MAX_QUERIES, MAX_QUERY_ELEMENTS, MAX_RESULTS

Metric: TypeAlias = Literal["dot", "cosine"]

RESULT_BYTES = 12  # a key and its score


class KeyLists(NamedTuple):
    """Query i has `keys[offsets[i] : offsets[i + 1]]`. Without `offsets`, each has all of them."""

    keys: Keys
    offsets: Positions | None = None

    def split(self, shard_count: int) -> list["KeyLists"]:
        owned = positions_by_owner(shard_of(self.keys, shard_count), shard_count)
        return list(map(self._take, owned))

    def distinct(self) -> "KeyLists":
        """Each list ascending, and without repeats."""
        if self.offsets is None:
            keys, is_first = np.sort(self.keys), np.zeros(len(self.keys), bool)
            is_first[:1] = True
        else:
            lists = np.arange(len(self.offsets) - 1).repeat(np.diff(self.offsets))
            keys = self.keys[np.lexsort((self.keys, lists))]
            is_first = np.diff(lists, prepend=-1) != 0
        is_first[1:] |= keys[1:] != keys[:-1]
        return KeyLists(keys, self.offsets)._take(is_first.nonzero()[0])

    def bounds(self, query_count: int) -> Positions:
        """Where each query's keys start and end, (queries, 2)."""
        bounds = np.empty((query_count, 2), np.int64)
        if self.offsets is None:
            bounds[:] = 0, len(self.keys)
        else:
            bounds[:, 0], bounds[:, 1] = self.offsets[:-1], self.offsets[1:]
        return bounds

    def _take(self, positions: Positions) -> "KeyLists":
        offsets = None if self.offsets is None else positions.searchsorted(self.offsets)
        return KeyLists(self.keys[positions], offsets)


@dataclass(frozen=True)
class Search:
    """`queries` is (queries, dim) float32, contiguous and finite."""

    table: TableDefinition
    queries: Array
    k: int
    metric: Metric = "dot"
    projection: str = ""
    exclude: KeyLists | None = None
    among: KeyLists | None = None
    max_staleness_s: float = 0.0

    @property
    def listed_keys(self) -> int:
        """The size of the larger of `exclude` and `among`."""
        return max(len(lists.keys) if lists else 0 for lists in (self.exclude, self.among))

    def shares(self, shard_count: int) -> list["Search"]:
        """For each shard, the same search with only the listed keys that it owns."""
        if shard_count == 1 or not self.listed_keys:
            return [self] * shard_count
        excluded, among = (
            lists.split(shard_count) if lists else [None] * shard_count
            for lists in (self.exclude, self.among)
        )
        return [replace(self, exclude=e, among=a) for e, a in zip(excluded, among, strict=True)]


class Ranking(NamedTuple):
    """Both are (queries, results), best first. A place without a result has key -1 and -inf."""

    keys: Keys
    scores: Array

    def trimmed(self) -> "Ranking":
        """Without the places that no query fills, in contiguous arrays."""
        width = np.count_nonzero(self.scores.max(axis=0) > -np.inf)
        return Ranking(*(np.ascontiguousarray(array[:, :width]) for array in self))


def merged(rankings: Sequence[Ranking], k: int) -> Ranking:
    """The best `k` of rankings that share no key, in new arrays."""
    if len(rankings) == 1:
        return Ranking(rankings[0].keys.copy(), rankings[0].scores.copy())
    keys, scores = (np.concatenate(arrays, axis=1) for arrays in zip(*rankings, strict=True))
    order = np.lexsort((keys, -scores))[:, :k]
    return Ranking(*(np.take_along_axis(each, order, 1) for each in (keys, scores))).trimmed()


def check_searchable(table: TableDefinition) -> None:
    if table.dtype == "int32":
        raise InvalidArgument(f"{table}: top_k needs rows of floats, and these are int32")


def check_search_size(
    table: TableDefinition, query_count: int, elements: int, k: int, listed_keys: int
) -> None:
    for size, most, what in (
        (query_count, MAX_QUERIES, "queries"),
        (elements, MAX_QUERY_ELEMENTS, "numbers in its queries"),
        (query_count * k, MAX_RESULTS, "results, which is queries times k"),
        (listed_keys, MAX_LISTED_KEYS, "keys in exclude, and as many in among"),
    ):
        if size > most:
            raise ResourceExhausted(
                f"{table}: a top_k may have {most} {what}; this one has {size}", limit="top_k_size"
            )
