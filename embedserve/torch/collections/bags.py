"""TorchRec's `EmbeddingBagCollection`, on tables."""

import sys
from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from embedserve import InvalidArgument
from embedserve.torch.collections.base import Collection, Tables, named
from embedserve.torch.collections.blocks import Batch, by_name
from embedserve.torch.collections.features import Features
from embedserve.torch.job import Job
from embedserve.torch.modules.embedding_bag import EmbeddingBag, divisors, pool_here


class EmbeddingBagCollection(Collection):
    """Pools each feature's bags. A forward is one round trip, for all of its `tables`.

    `tables` go by their own names, or by the keys of a mapping. A table reads the feature of that
    name, or those that `features` lists for it. A `KeyedJaggedTensor` gives a `KeyedTensor`. A dict
    of (keys, offsets[, weights]) gives a dict of (examples, dim).
    """

    _MEMBERS, _is_pooled = "embedding_bags", True

    def __init__(
        self,
        tables: Tables,
        job: Job | None = None,
        *,
        features: Mapping[str, Sequence[str]] | None = None,
        mode: Literal["sum", "mean"] = "sum",
        is_weighted: bool = False,
        freeze: bool = False,
    ) -> None:
        if mode not in (("sum",) if is_weighted else ("sum", "mean")):
            raise InvalidArgument(f"mode must be sum, or without weights mean; got {mode!r}")
        super().__init__()
        job = job or Job()
        members = {
            name: EmbeddingBag(table, job, mode=mode, include_last_offset=True, freeze=freeze)
            for name, table in named(tables).items()
        }
        self._set_up(members, features, is_weighted)

    def is_weighted(self) -> bool:
        return self._option

    def embedding_bag_configs(self) -> list[Any]:
        """As TorchRec's models ask for them."""
        pooling = import_module("torchrec").PoolingType
        return self._configs("EmbeddingBagConfig", lambda m: {"pooling": pooling[m.mode.upper()]})

    def _weights(self, features: Features, names: list[str]) -> Tensor | None:
        if self._option:
            return features.weights(names)
        features.check_unweighted(names)
        return None

    def _finish(self, features: Features, batches: list[Batch], results: list[Tensor]) -> Any:
        pooled = [rows.to(features.device) for rows in map(_pooled, batches, results)]
        if features.jagged is None:
            parts = _by_name(batches, pooled)
            return {o.name: parts[o.name].to(o.module.dtype) for o in self._outputs}
        names = [output.name for output in self._outputs]
        dims = [output.module.embedding_dim for output in self._outputs]
        values = self._side_by_side(batches, pooled, features.jagged.inverse_indices_or_none())
        return sys.modules["torchrec"].KeyedTensor(names, dims, values)

    def _side_by_side(self, batches: list[Batch], pooled: list[Tensor], inverse: Any) -> Tensor:
        """(examples, all outputs' dims). With `inverse`, each feature lacks its repeated bags."""
        if inverse is None and len(batches) == len(set(batches[0].bag_counts)) == 1:
            return _by_example(batches[0], pooled[0]).flatten(1)  # which takes one copy, or none
        parts = _by_name(batches, pooled)
        if inverse is None:
            return torch.cat([parts[output.name] for output in self._outputs], dim=1)
        places = dict(zip(*inverse, strict=True))
        return torch.cat([parts[o.name][places[o.feature].long()] for o in self._outputs], dim=1)


def _pooled(batch: Batch, rows: Tensor) -> Tensor:
    if batch.bags is None:
        return rows
    is_mean = [output.module.mode == "mean" for output in batch.outputs]
    if batch.request.bags is None:
        rows = pool_here(rows, batch.bags, "sum", batch.weights, batch.kept)
    if not any(is_mean):
        return rows
    return rows / divisors(batch.bags.sizes * np.repeat(is_mean, batch.bag_counts))


def _by_example(batch: Batch, rows: Tensor) -> Tensor:
    """A view of (examples, outputs, dim), where all outputs have the same examples."""
    examples, outputs, dim = batch.bag_counts[0], len(batch.outputs), rows.shape[1]
    if batch.bags is None:
        return rows.view(examples, outputs, dim)
    return rows.view(outputs, examples, dim).transpose(0, 1)


def _by_name(batches: list[Batch], pooled: list[Tensor]) -> dict[str, Tensor]:
    parts: dict[str, Tensor] = {}
    for batch, rows in zip(batches, pooled, strict=True):
        if batch.bags is None:
            rows = _by_example(batch, rows).transpose(0, 1).flatten(0, 1)
        parts |= by_name(batch.outputs, rows, batch.bag_counts)
    return parts
