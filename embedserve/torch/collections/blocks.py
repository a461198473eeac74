"""The outputs of a collection that have one dim are read, pooled and trained in one pass."""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from embedserve.core.bags import Bags
from embedserve.core.dtypes import Keys, Positions
from embedserve.core.inputs import as_values
from embedserve.torch.collections.features import Features
from embedserve.torch.modules.base import TableModule
from embedserve.torch.modules.embedding_bag import needs_gradient, only
from embedserve.torch.modules.reader import Request


class Output(NamedTuple):
    """What one table gives for one feature."""

    name: str
    feature: str
    module: TableModule


class Batch(NamedTuple):
    """One call's input to a block. The outputs' keys, and their bags, follow one another.

    Without `bags`, each has one key, and the keys go by example and then by output.
    """

    outputs: list[Output]
    request: Request
    bags: Bags | None  # without padding
    kept: Positions | None  # the keys that are not padding
    weights: Tensor | None
    key_counts: list[int]  # by output, with padding
    bag_counts: list[int]


class Block:
    """Some outputs of one dim."""

    def __init__(self, outputs: list[Output]) -> None:
        self.outputs, self.features = outputs, [output.feature for output in outputs]
        by_table: dict[str, TableModule] = {}
        for output in outputs:
            by_table.setdefault(output.module._table_name, output.module)
        numbers = {name: number for number, name in enumerate(by_table)}
        self._modules = list(by_table.values())
        self._owners = np.array([numbers[output.module._table_name] for output in outputs])

    def batch(self, features: Features, weights: Tensor | None, *, pooled: bool) -> Batch:
        keys, key_counts, sizes, bag_counts = features.joined(self.features)
        kept = self._kept(keys, key_counts)
        is_even = features.are_single and len(set(bag_counts)) == 1 and bag_counts[0] > 0
        if pooled and is_even and weights is None and kept is None:
            keys = keys.reshape(len(bag_counts), -1).T.reshape(-1)
            request = Request(self._modules, keys, None, np.tile(self._owners, bag_counts[0]))
            return Batch(self.outputs, request, None, None, None, key_counts, bag_counts)
        bags, owners = (
            Bags(np.concatenate([[0], sizes.cumsum(dtype=np.int64)])),
            self._owners.repeat(key_counts),
        )
        if weights is not None:
            table = self._modules[0].table.definition
            floats = weights.float()
            bags.weights = as_values(table, floats, keys.shape, stored=False, what="weights")
        if kept is not None:
            keys, owners, bags = keys[kept], owners[kept], only(bags, kept)
        pools_at_once = pooled and not needs_gradient(weights)
        request = Request(self._modules, keys, bags if pools_at_once else None, owners)
        return Batch(self.outputs, request, bags, kept, weights, key_counts, bag_counts)

    def _kept(self, keys: Keys, counts: list[int]) -> Positions | None:
        """Where the outputs' joined `keys` are not padding, or None if they have no padding."""
        if all(output.module.padding_idx is None for output in self.outputs):
            return None
        parts = []
        starts = accumulate(counts, initial=0)
        for output, start, count in zip(self.outputs, starts, counts, strict=False):
            own = output.module._kept(keys[start : start + count])
            parts.append(start + (np.arange(count) if own is None else own))
        return np.concatenate(parts)


def blocks_of(outputs: Iterable[Output]) -> list[Block]:
    by_dim: dict[int, list[Output]] = {}
    for output in outputs:
        by_dim.setdefault(output.module.embedding_dim, []).append(output)
    return list(map(Block, by_dim.values()))


def by_name(outputs: Sequence[Output], rows: Tensor, counts: list[int]) -> dict[str, Tensor]:
    """Each output's share of a block's rows. It is a copy, which its user may change in place."""
    parts = torch.ops.aten.split_with_sizes_copy(rows, counts)
    return {output.name: part for output, part in zip(outputs, parts, strict=True)}
