"""A collection's input, in whichever form it comes, as arrays for each feature."""

import sys
from collections.abc import Iterable, Mapping
from itertools import accumulate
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


class Feature(NamedTuple):
    """Flat `keys`, and the size of each example's bag. The arrays may be the caller's."""

    keys: Keys
    sizes: Positions


class Features:
    """Of a `KeyedJaggedTensor`, or of a mapping by feature.

    A mapping holds `JaggedTensor`s, tuples of (keys, offsets) or (keys, offsets, weights), or
    tensors of keys alone. With `pooled`, those are (examples, keys per bag).
    """

    def __init__(self, given: Any, names: Iterable[str], *, pooled: bool) -> None:
        self.by_name: dict[str, Feature] = {}
        self.device = torch.device("cpu")
        self.shapes: dict[str, torch.Size] = {}  # of the keys in a plain mapping
        self._weights: dict[str, tuple[Tensor | None, slice]] = {}
        if sys.modules.get("torchrec") and type(given).__module__.startswith("tensordict"):
            given = sys.modules["torchrec.sparse.tensor_dict"].maybe_td_to_kjt(given)
        self._given = given
        self.jagged = given if hasattr(given, "stride_per_key") else None
        if self.jagged is not None:
            self._split(given)
        elif not isinstance(given, Mapping):
            raise InvalidArgument(
                f"features must be a KeyedJaggedTensor or a dict; got {type(given).__name__}"
            )
        for name in names:
            if self.jagged is None and name in given:
                self.by_name[name] = self._plain(name, given[name], pooled)
            elif name not in self.by_name:
                raise InvalidArgument(f"the input has no feature {name!r}")

    def given(self, name: str) -> Any:
        """One feature, as the caller gave it."""
        return (self._given if self.jagged is None else self.jagged.to_dict())[name]

    def weights(self, name: str, *, wanted: bool) -> Tensor | None:
        """As in TorchRec, an unweighted collection passes over a jagged tensor's weights."""
        weights, part = self._weights[name]
        if wanted and weights is None:
            raise InvalidArgument(f"the collection is weighted, but {name!r} has no weights")
        if not wanted and weights is not None and name in self.shapes:
            raise InvalidArgument(f"{name!r} has weights, but the collection is not is_weighted")
        return weights[part] if wanted and weights is not None else None

    def _split(self, jagged: Any) -> None:
        whole, weights = self._jagged(jagged), jagged.weights_or_none()
        bounds = list(accumulate(jagged.stride_per_key(), initial=0))
        starts = np.concatenate([[0], whole.sizes.cumsum()])[bounds].tolist()
        for at, name in enumerate(jagged.keys()):
            part = slice(starts[at], starts[at + 1])
            self.by_name[name] = Feature(whole.keys[part], whole.sizes[bounds[at] : bounds[at + 1]])
            self._weights[name] = weights, part

    def _jagged(self, jagged: Any) -> Feature:
        values, sizes = jagged.values(), jagged.lengths().numpy(force=True).astype(np.int64)
        if values.ndim != 1 or sizes.sum() != len(values) or sizes.min(initial=0) < 0:
            raise InvalidArgument(
                f"a jagged tensor's lengths do not divide its values, of shape {(*values.shape,)}"
            )
        self.device = values.device
        return Feature(as_keys(_ANY_TABLE, values), sizes)

    def _plain(self, name: str, given: Any, pooled: bool) -> Feature:
        if hasattr(given, "lengths"):
            self._weights[name] = given.weights_or_none(), slice(None)
            return self._jagged(given)
        parts = given if isinstance(given, tuple) and pooled else (given,)
        if not 0 < len(parts) <= 3 or not all(isinstance(p, Tensor | None) for p in parts):
            forms = "a tensor, or (keys, offsets[, weights])" if pooled else "a tensor"
            raise InvalidArgument(f"feature {name!r} must be {forms}; got {given!r:.80}")
        input, offsets, weights = (*parts, None, None)[:3]
        table = TableDefinition(f"of feature {name}", 1)
        keys = as_keys(table, input)
        self.device, self.shapes[name] = input.device, input.shape
        self._weights[name] = None if weights is None else weights.reshape(-1), slice(None)
        if not pooled:
            return Feature(keys.reshape(-1), np.ones(keys.size, np.int64))
        bags = as_bags(table, keys.shape, offsets, weights, include_last_offset=False)
        return Feature(keys.reshape(-1), bags.sizes)
