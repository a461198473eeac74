"""The best `k` keys for each query, among all the scores that it is offered.

Each query has a heap with its worst entry first. A higher score is better, and of equal scores the
lower key, so the result does not depend on the order of the offers.
"""

from typing import TypeAlias

import numpy as np

from embedserve_kernels.cpu.arrays import Array
from embedserve_kernels.cpu.formats import FLOAT32
from embedserve_kernels.cpu.intrinsics import read_float, read_integer, write_integer
from embedserve_kernels.cpu.jit import inline, kernel, shared
from embedserve_kernels.cpu.simd import splat, store

# `k`; the addresses of a `Selection`'s scores, keys, excluded keys and their bounds.
Heaps: TypeAlias = tuple[int, int, int, int, int]
# The addresses of the offered rows' int64 keys, and of the mask of those that may be chosen.
Candidates: TypeAlias = tuple[int, int]


class Selection:
    """`scores` and `keys` are (queries, k). A place that is not taken has -inf and -1.

    Query i never takes one of `excluded[bounds[i, 0] : bounds[i, 1]]`, which ascend; both arrays
    are contiguous int64. No query takes a score that is not finite. Offer it each key once.
    """

    def __init__(self, k: int, excluded: Array, bounds: Array) -> None:
        self.scores = np.full((len(bounds), k), -np.inf, np.float32)
        self.keys = np.full((len(bounds), k), -1, np.int64)
        self._excluded, self._bounds = excluded, bounds
        arrays = (self.scores, self.keys, excluded, bounds)
        self._addresses = [array.ctypes.data for array in arrays]

    @property
    def bars(self) -> Array:
        """Until `sort`: for each query, the score below which an offer is in vain."""
        return self.scores[:, 0]

    def heaps(self, first_query: int = 0) -> Heaps:
        """For a kernel whose query 0 is this one."""
        (scores, keys, excluded, bounds), k = self._addresses, self.scores.shape[1]
        before = first_query * k
        return k, scores + 4 * before, keys + 8 * before, excluded, bounds + 16 * first_query

    def offer(self, runs: Array, queries: Array, starts: Array, keys: Array, wanted: Array) -> None:
        """`runs[i]`, float32, are the scores for `queries[i]` of `keys` from `starts[i]` on."""
        candidates = (keys.ctypes.data, wanted.ctypes.data)
        _offer_runs(self.heaps(), candidates, len(keys), runs, queries, starts)

    def sort(self) -> None:
        """Put the best first. It takes no more offers then."""
        _sort(self.heaps(), len(self.scores))


@inline
def bar_of(heaps: Heaps, query: int) -> np.float32:
    score: np.float32 = read_float(heaps[1] + 4 * query * heaps[0])
    return score


@shared
def offer_run(
    heaps: Heaps, query: int, run: int, candidates: Candidates, start: int, stop: int
) -> None:
    """Offer the candidates from `start` to `stop`, whose float32 scores are at `run`."""
    k, scores, keys, excluded, bounds = heaps
    scores, keys, bounds = scores + 4 * query * k, keys + 8 * query * k, bounds + 16 * query
    for row in range(start, stop):
        score = read_float(run + 4 * (row - start))
        if not (score >= read_float(scores) and abs(score) < np.inf):
            continue
        key = read_integer(candidates[0] + 8 * row, 8)
        if (
            read_integer(candidates[1] + row, 1)
            and _is_worse(read_float(scores), read_integer(keys, 8), score, key)
            and not _is_among(key, excluded, read_integer(bounds, 8), read_integer(bounds + 8, 8))
        ):
            _replace_worst(scores, keys, k, score, key)


@kernel
def _offer_runs(
    heaps: Heaps, candidates: Candidates, count: int, runs: Array, queries: Array, starts: Array
) -> None:
    address, length = int(np.int64(runs.ctypes.data)), runs.shape[1]
    for i in range(len(runs)):
        stop = min(starts[i] + length, count)
        offer_run(heaps, queries[i], address + 4 * length * i, candidates, starts[i], stop)


@kernel
def _sort(heaps: Heaps, query_count: int) -> None:
    k, scores, keys, _, _ = heaps
    for _ in range(query_count):
        for last in range(k - 1, 0, -1):
            score, key = _entry(scores, keys, last)
            _put(scores, keys, last, read_float(scores), read_integer(keys, 8))
            _replace_worst(scores, keys, last, score, key)
        scores, keys = scores + 4 * k, keys + 8 * k


@inline
def _replace_worst(scores: int, keys: int, size: int, score: np.float32, key: int) -> None:
    place = 0
    while 2 * place + 1 < size:
        first = 2 * place + 1
        left, right = _entry(scores, keys, first), _entry(scores, keys, min(first + 1, size - 1))
        child = first + int(_is_worse(right[0], right[1], left[0], left[1]))
        child_score, child_key = _entry(scores, keys, child)
        if not _is_worse(child_score, child_key, score, key):
            break
        _put(scores, keys, place, child_score, child_key)
        place = child
    _put(scores, keys, place, score, key)


@inline
def _is_worse(score: np.float32, key: int, other_score: np.float32, other_key: int) -> bool:
    return bool((score < other_score) | ((score == other_score) & (key > other_key)))


@inline
def _is_among(key: int, ascending: int, low: int, high: int) -> bool:
    while low < high:
        middle = (low + high) >> 1
        found = read_integer(ascending + 8 * middle, 8)
        if found == key:
            return True
        low, high = (middle + 1, high) if found < key else (low, middle)
    return False


@inline
def _entry(scores: int, keys: int, place: int) -> tuple[np.float32, int]:
    return read_float(scores + 4 * place), read_integer(keys + 8 * place, 8)


@inline
def _put(scores: int, keys: int, place: int, score: np.float32, key: int) -> None:
    store(FLOAT32, scores + 4 * place, splat(FLOAT32, np.float64(score), 1))
    write_integer(keys + 8 * place, key)
