"""A collection's input, in whichever form it comes, as arrays."""

import sys
from collections.abc import Mapping
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from embedserve import InvalidArgument
from embedserve.core.bags import as_bags
from embedserve.core.definition import TableDefinition
from embedserve.core.dtypes import Keys, Positions
from embedserve.core.inputs import as_keys

_ANY_TABLE = TableDefinition("of a collection", 1)


class _Feature(NamedTuple):
    """Flat `keys`, and the size of each example's bag. The arrays may be the caller's."""

    keys: Keys
    sizes: Positions
    weights: Tensor | None


class Features:
    """Of a `KeyedJaggedTensor`, or of a mapping by feature.

    A mapping holds `JaggedTensor`s, tuples of (keys, offsets) or (keys, offsets, weights), or
    tensors of keys alone. With `pooled`, those are (examples, keys per bag).
    """

    def __init__(self, given: Any, *, pooled: bool) -> None:
        if sys.modules.get("torchrec") and type(given).__module__.startswith("tensordict"):
            given = sys.modules["torchrec.sparse.tensor_dict"].maybe_td_to_kjt(given)
        self.jagged = given if hasattr(given, "stride_per_key") else None
        self.device = torch.device("cpu")
        self.shapes: dict[str, torch.Size] = {}  # of the keys in a plain mapping
        self.are_single = False  # whether it is jagged, and has one key in every bag
        self._given, self._pooled = given, pooled
        self._by_name: dict[str, _Feature] = {}
        if self.jagged is not None:
            self._whole, self._bag_counts = self._jagged(given), given.stride_per_key()
            self._first_keys = self._first_bags = list(accumulate(self._bag_counts, initial=0))
            if not self.are_single:
                ends = np.concatenate([[0], self._whole.sizes.cumsum()])
                self._first_keys = ends[self._first_bags].tolist()
            self._numbers = {name: number for number, name in enumerate(given.keys())}
        elif not isinstance(given, Mapping):
            raise InvalidArgument(
                f"features must be a KeyedJaggedTensor or a dict; got {type(given).__name__}"
            )

    def given(self, name: str) -> Any:
        """One feature, as the caller gave it."""
        return (self._given if self.jagged is None else self.jagged.to_dict())[name]

    def joined(self, names: list[str]) -> tuple[Keys, list[int], Positions, list[int]]:
        """A copy of these features' keys, how many each has, and the same of their bags' sizes."""
        if self.jagged is not None and names == self.jagged.keys():
            keys, sizes, _ = self._whole
            return (
                keys.copy(),
                [end - start for start, end in pairwise(self._first_keys)],
                sizes,
                self._bag_counts,
            )
        key_parts, size_parts, _ = zip(*map(self._feature, names), strict=True)
        key_counts, bag_counts = list(map(len, key_parts)), list(map(len, size_parts))
        return np.concatenate(key_parts), key_counts, np.concatenate(size_parts), bag_counts

    def weights(self, names: list[str]) -> Tensor:
        parts = []
        for name in names:
            if (weights := self._feature(name).weights) is None:
                raise InvalidArgument(f"the collection is weighted, but {name!r} has no weights")
            parts.append(weights)
        return torch.cat(parts)

    def check_unweighted(self, names: list[str]) -> None:
        """As in TorchRec, an unweighted collection passes over a jagged tensor's weights."""
        for name in names if self.jagged is None else ():
            if self._feature(name).weights is not None and name in self.shapes:
                raise InvalidArgument(
                    f"{name!r} has weights, but the collection is not is_weighted"
                )

    def _feature(self, name: str) -> _Feature:
        if name not in self._by_name:
            if name not in (self._given if self.jagged is None else self._numbers):
                raise InvalidArgument(f"the input has no feature {name!r}")
            self._by_name[name] = self._plain(name) if self.jagged is None else self._cut(name)
        return self._by_name[name]

    def _cut(self, name: str) -> _Feature:
        at, (keys, sizes, weights) = self._numbers[name], self._whole
        own, bags = slice(*self._first_keys[at : at + 2]), slice(*self._first_bags[at : at + 2])
        return _Feature(keys[own], sizes[bags], None if weights is None else weights[own])

    def _jagged(self, jagged: Any) -> _Feature:
        values, sizes = jagged.values(), jagged.lengths().numpy(force=True)
        if jagged is self.jagged and values.shape == sizes.shape and (sizes == 1).all():
            self.are_single = True
        elif values.ndim != 1 or sizes.sum() != len(values) or sizes.min(initial=0) < 0:
            raise InvalidArgument(
                f"a jagged tensor's lengths do not divide its values, of shape {(*values.shape,)}"
            )
        self.device = values.device
        return _Feature(as_keys(_ANY_TABLE, values), sizes, jagged.weights_or_none())

    def _plain(self, name: str) -> _Feature:
        given = self._given[name]
        if hasattr(given, "lengths"):
            return self._jagged(given)
        parts = given if isinstance(given, tuple) and self._pooled else (given,)
        input, offsets, weights = (*parts, None, None, None)[:3]
        are_tensors = all(isinstance(part, Tensor | None) for part in parts)
        if not (len(parts) <= 3 and are_tensors and isinstance(input, Tensor)):
            forms = "a tensor, or (keys, offsets[, weights])" if self._pooled else "a tensor"
            raise InvalidArgument(f"feature {name!r} must be {forms}; got {given!r:.80}")
        table = TableDefinition(f"of feature {name}", 1)
        keys = as_keys(table, input)
        self.device, self.shapes[name] = input.device, input.shape
        if not self._pooled:
            return _Feature(keys.reshape(-1), np.ones(keys.size, np.int64), None)
        sizes = as_bags(table, keys.shape, offsets, weights, include_last_offset=False).sizes
        return _Feature(keys.reshape(-1), sizes, None if weights is None else weights.reshape(-1))
