"""Gradients on their way from autograd to a table."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from embedserve.core.dtypes import FLOAT32, Array, Keys, Positions


@dataclass(frozen=True)
class Gradients:
    """The gradient of `keys[i]` is `weights[i] * values[sources[i]]`. All floats are float32.

    So a bag's gradient is held once, however many keys share it.
    """

    keys: Keys
    values: Tensor
    sources: Positions
    weights: Array

    @classmethod
    def of(
        cls,
        keys: Keys,
        values: Tensor,
        sources: Positions | None = None,
        weights: Array | None = None,
    ) -> Self:
        """By default, each key has a row of `values` to itself."""
        return cls(
            keys,
            values,
            np.arange(len(keys)) if sources is None else sources,
            np.ones(len(keys), FLOAT32) if weights is None else weights,
        )

    @classmethod
    def none(cls, dim: int) -> Self:
        return cls.of(np.empty(0, np.int64), torch.empty(0, dim, dtype=torch.float32, device="cpu"))


def merged(parts: Sequence[Gradients]) -> Gradients:
    """One row a distinct key, summed in the order given: no thread count changes a bit."""
    keys = np.concatenate([part.keys for part in parts])
    firsts = np.cumsum([0, *(len(part.values) for part in parts[:-1])])
    sources = np.concatenate([part.sources + at for part, at in zip(parts, firsts, strict=True)])
    weights = np.concatenate([part.weights for part in parts])
    order = keys.argsort(kind="stable")
    keys = keys[order]
    is_first = np.ones(len(keys), np.bool_)
    is_first[1:] = keys[1:] != keys[:-1]
    # A key's gradients are a bag, and pooling it makes no copy of a row for each key.
    sums = torch.nn.functional.embedding_bag(
        torch.from_numpy(sources[order]),
        torch.cat([part.values for part in parts]),
        torch.from_numpy(np.flatnonzero(is_first)),
        mode="sum",
        per_sample_weights=torch.from_numpy(weights[order]),
    )
    return Gradients.of(keys[is_first], sums)
