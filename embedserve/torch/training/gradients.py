"""Gradients on their way from autograd to a table: one row for each distinct key."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from embedserve.core.dtypes import Array, Keys, Positions


class Gradients(NamedTuple):
    """Distinct `keys`, (n,); their float32 `values`, (n, dim); and how often each key was used."""

    keys: Keys
    values: Array
    counts: Array
    is_finite: bool = False  # whether all values are known to be


class DistinctKeys:
    """Finds the distinct keys of each of several tables, in one pass over all of them.

    `owners` gives each key's table, counted from 0. It is None if there is one table.
    """

    def __init__(self, keys: Keys, owners: Positions | None = None, table_count: int = 1) -> None:
        self._order, is_first = _sort(keys, owners, table_count)
        self._starts = is_first.nonzero()[0]
        firsts = self._order.take(self._starts)
        self._counts = np.empty_like(self._starts)
        self._counts[:-1], self._counts[-1:] = self._starts[1:], len(keys)
        self._counts -= self._starts
        self.places = np.empty(len(keys), np.int64)  # of each key given, among the distinct ones
        self.places[self._order] = is_first.cumsum() - 1
        bounds = [0, len(firsts)]
        if owners is not None:
            bounds = owners.take(firsts).searchsorted(np.arange(table_count + 1)).tolist()
        self.keys, self.bounds = keys.take(firsts), bounds  # by table, and where each begins

    def gradients(
        self, values: Array, sources: Positions | None = None, weights: Array | None = None
    ) -> list[Gradients]:
        """By table, in new arrays. Key i was given `weights[i] * values[sources[i]]`.

        Each sum is taken in the order of the keys given, so no thread count changes a bit.
        """
        order = self._order
        # A key's gradients are a bag, and pooling it makes no copy of a row for each key.
        sums = torch.embedding_bag(
            torch.from_numpy(values),
            torch.from_numpy(order if sources is None else sources.take(order)),
            torch.from_numpy(self._starts),
            per_sample_weights=None if weights is None else torch.from_numpy(weights.take(order)),
        )[0].numpy()
        keys, counts, is_finite = self.keys, self._counts, is_surely_finite(sums)
        parts = pairwise(self.bounds)
        return [Gradients(keys[a:b], sums[a:b], counts[a:b], is_finite) for a, b in parts]


def is_surely_finite(values: Array) -> bool:
    """A sum of squares is finite only if every value is, and takes one pass."""
    return math.isfinite(np.vdot(values, values))


def merged(parts: Sequence[Gradients]) -> Gradients:
    """Those of one table, summed in the order given."""
    if len(parts) == 1:
        return parts[0]
    keys, values, counts = map(np.concatenate, zip(*[part[:3] for part in parts], strict=True))
    distinct = DistinctKeys(keys)
    (whole,) = distinct.gradients(values)
    return whole._replace(counts=np.bincount(distinct.places, counts).astype(np.int64))


def _sort(keys: Keys, owners: Positions | None, table_count: int) -> tuple[Positions, Array]:
    """The stable order by table and key, and which places of that order begin a new pair."""
    count = len(keys)
    is_first = np.ones(count, np.bool_)
    low, high = (int(keys.min()), int(keys.max())) if count else (0, 0)
    span, position_bits = high - low + 1, count.bit_length()
    if span * table_count << position_bits < 2**63:
        # Table, key and position fit one number, which sorts many times faster than an order does.
        packed = keys - low
        if owners is not None:
            packed += owners * span
        packed <<= position_bits
        packed |= np.arange(count)
        packed.sort()
        order, pairs = packed & (1 << position_bits) - 1, packed >> position_bits
        is_first[1:] = pairs[1:] != pairs[:-1]
        return order, is_first
    columns = (keys,) if owners is None else (keys, owners)
    order = np.lexsort(columns)
    is_first[1:] = np.any([np.diff(column.take(order)) for column in columns], axis=0)
    return order, is_first
