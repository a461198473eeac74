"""Scores rows where they live, and keeps each query's best keys on the host."""

from functools import partial

import numpy as np
from torch import Tensor

from embedserve.core.dtypes import FLOAT32, Array, Keys, Mask, Positions
from embedserve.core.limits import MIB
from embedserve.core.retrieval import KeyLists, Ranking
from embedserve.engine.device.interface import Device, RowType, Step
from embedserve_kernels.backend import SCORE_BLOCK
from embedserve_kernels.cpu.score_rows import select_rows
from embedserve_kernels.cpu.selection import Selection

# A piece of rows keeps a CPU busy for about a quarter of a millisecond. It is bounded in elements,
# in multiplications, and in scores, each of which may have to enter a heap.
_PIECE_ELEMENTS, _PIECE_PRODUCTS, _PIECE_SCORES = MIB, 8 * MIB, MIB // 8
_FEWEST_ROWS = 16
# How many times larger a piece may be while no other request wants the shard, and on an NPU.
_GROWTH_ALONE, _REMOTE_GROWTH = 8, 8


class Scorer:
    """One search on one device. Call `offer`, which needs the device, under the shard's lock."""

    def __init__(
        self, device: Device, queries: Array, k: int, exclude: KeyLists | None, *, cosine: bool
    ) -> None:
        excluded = exclude.distinct() if exclude else KeyLists(np.empty(0, np.int64))
        self._device, self._cosine = device, cosine
        self._selection = Selection(k, excluded.keys, excluded.bounds(len(queries)))
        self._queries = _unit_length(queries) if cosine else queries
        self._staged: Tensor | None = None
        self._rows_offered = 0
        self.is_sharing = False  # the shard, with other requests

    def piece_rows(self, *, one_query: bool = False) -> int:
        """How many rows the next offer should have.

        Pieces grow, but never beyond all the rows before them, so that only about `k` rows of each
        are good enough to enter a heap.
        """
        query_count, dim = 1 if one_query else len(self._queries), self._queries.shape[1]
        rows = min(_PIECE_ELEMENTS, _PIECE_PRODUCTS // query_count) // dim
        rows = max(1, min(rows, _PIECE_SCORES // query_count) // _FEWEST_ROWS) * _FEWEST_ROWS
        growth = (1 if self.is_sharing else _GROWTH_ALONE) * (
            _REMOTE_GROWTH if self._device.is_remote else 1
        )
        return min(max(rows, self._rows_offered), growth * rows)

    def offer(self, rows: Tensor, keys: Keys, wanted: Mask, query: int | None = None) -> None:
        """Score the (n, dim) `rows` for all queries, or one. Only `wanted` ones may be chosen."""
        if self._staged is None:
            (self._staged,) = self._device.stage(self._queries)
        first = query or 0
        queries = self._staged if query is None else self._staged[query : query + 1]
        self._rows_offered += len(keys)
        if self._device.is_remote:
            self._offer_from_afar(rows, queries, first, keys, wanted)
        else:
            select_rows(rows, queries, self._selection, first, keys, wanted, normalize=self._cosine)

    def offer_at(self, source: Tensor, slots: Positions, keys: Keys, query: int | None) -> None:
        """`offer` the rows at `slots`."""
        rows = source.new_empty((len(slots), source.shape[1]))
        (staged_slots,) = self._device.stage(slots)
        self._device.kernels.gather_rows(source, staged_slots, rows)
        self.offer(rows, keys, np.ones(len(keys), bool), query)

    def offer_copies(self, rows: Array, keys: Keys) -> None:
        """`offer` rows from the host. The device scores them, so that they get the same bytes."""
        self.offer(self._device.stage(rows)[0], keys, np.ones(len(keys), bool))

    def finish(self) -> Ranking:
        self._selection.sort()
        return Ranking(self._selection.keys, self._selection.scores).trimmed()

    def _offer_from_afar(
        self, rows: Tensor, queries: Tensor, first: int, keys: Keys, wanted: Mask
    ) -> None:
        """Only the blocks of scores whose peak reaches their query's bar come to the host."""
        device, shape = self._device, (-(-len(rows) // SCORE_BLOCK), len(queries))
        scores, peaks = queries.new_empty((*shape, SCORE_BLOCK)), queries.new_empty(shape)
        device.kernels.score_rows(rows, queries, scores, peaks, normalize=self._cosine)
        bars = self._selection.bars[first : first + len(queries)]
        if len(promising := np.flatnonzero(device.fetch(peaks) >= bars)):
            gather = partial(device.kernels.gather_rows, scores.view(-1, SCORE_BLOCK))
            run = RowType(SCORE_BLOCK, FLOAT32)
            runs = device.collect(Step((promising,), gather), len(promising), run)
            blocks, which = np.divmod(promising, len(queries))
            self._selection.offer(runs, first + which, SCORE_BLOCK * blocks, keys, wanted)


def warm_up_scoring(device: Device) -> None:
    rows = np.ones((1, 4), FLOAT32)
    scorer = Scorer(device, rows, 1, None, cosine=False)
    scorer.offer_copies(rows, np.arange(1))
    scorer.finish()


def _unit_length(queries: Array) -> Array:
    """In float64, where no square overflows. Zeros stay zeros."""
    wide = queries.astype(np.float64)
    lengths = np.sqrt(np.square(wide).sum(axis=1, keepdims=True))
    return (wide / np.where(lengths > 0, lengths, 1)).astype(FLOAT32)
