"""Keys in bags, as `torch.nn.functional.embedding_bag` has them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from embedserve.core.definition import TableDefinition
from embedserve.core.dtypes import FLOAT32, Array, Keys, Positions
from embedserve.core.errors import InvalidArgument
from embedserve.core.inputs import as_offsets, as_values

_BLOCK_ELEMENTS = 1 << 20


@dataclass(slots=True)
class Bags:
    """Bag b holds keys `offsets[b]` to `offsets[b + 1]`. `weights` is float32, one a key."""

    offsets: Positions
    weights: Array | None = None

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def nbytes(self) -> int:
        return self.offsets.nbytes + (0 if self.weights is None else self.weights.nbytes)

    @property
    def arrays(self) -> tuple[Array, ...]:
        return (self.offsets,) if self.weights is None else (self.offsets, self.weights)

    @property
    def sizes_bytes(self) -> tuple[int, ...]:
        """Of each of `arrays`."""
        return tuple([array.nbytes for array in self.arrays])

    @property
    def sizes(self) -> Positions:
        return self.offsets[1:] - self.offsets[:-1]

    def copy(self) -> "Bags":
        return Bags(*(array.copy() for array in self.arrays))

    def of_keys(self) -> Positions:
        """Each key's bag."""
        return np.repeat(np.arange(len(self)), self.sizes)

    def take(self, positions: Positions) -> tuple["Bags", Positions]:
        """The bags of the keys at ascending `positions`, but for empty ones, and their numbers."""
        bounds = positions.searchsorted(self.offsets)
        kept = (bounds[1:] > bounds[:-1]).nonzero()[0]
        offsets = np.concatenate([bounds[kept], bounds[-1:]])
        return Bags(offsets, None if self.weights is None else self.weights[positions]), kept

    def between(self, bags: slice) -> tuple["Bags", slice]:
        """Some consecutive bags, and where their keys are."""
        offsets = self.offsets[bags.start : bags.stop + 1]
        keys = slice(int(offsets[0]), int(offsets[-1]))
        return Bags(
            offsets - keys.start, None if self.weights is None else self.weights[keys]
        ), keys

    def divisors(self, keys: Keys, padding_key: int | None) -> Array:
        """What turns each bag's sum into its mean, in float32: its size without padding, or 1."""
        sizes = self.sizes
        if padding_key is not None:
            sizes -= np.diff(np.flatnonzero(keys == padding_key).searchsorted(self.offsets))
        return np.maximum(sizes, 1).astype(FLOAT32)

    def for_mean(self, keys: Keys, padding_key: int | None) -> "Bags":
        """With the weights that make each sum a mean."""
        return Bags(self.offsets, np.repeat(1 / self.divisors(keys, padding_key), self.sizes))

    def sum_in_order(self, rows: Array, sums: Array | None = None) -> Array:
        """Pool one row a key, with the bits that a shard's kernel gives for a whole bag.

        Given `sums`, (bags, dim) float32, it goes on from those, in place.
        """
        dim, bags = rows.shape[1], self.of_keys()
        sums = np.zeros((len(self), dim), FLOAT32) if sums is None else sums
        step = max(1, _BLOCK_ELEMENTS // dim)
        with np.errstate(all="ignore"):
            for start in range(0, len(rows), step):
                block = slice(start, start + step)
                terms = rows[block].astype(FLOAT32)
                if self.weights is not None:
                    terms *= self.weights[block, None]
                # Unlike `reduceat`, `at` adds one term after another; it is fast only when flat.
                places = bags[block, None] * dim + np.arange(dim)
                np.add.at(sums.reshape(-1), places.reshape(-1), terms.reshape(-1))
        return sums


def as_bags(
    table: TableDefinition,
    key_shape: tuple[int, ...],
    offsets: Any,
    weights: Any = None,
    *,
    mode: str = "sum",
    include_last_offset: bool = True,
) -> Bags:
    """Check flat keys' `offsets`. Without them, keys are (bags, keys a bag)."""
    if table.dtype == "int32":
        raise InvalidArgument(f"{table}: an int32 table cannot be pooled")
    if not isinstance(mode, str) or mode not in ("sum", "mean"):
        raise InvalidArgument(f"{table}: mode must be one of sum, mean; got {mode!r}")
    if mode == "mean" and weights is not None:
        raise InvalidArgument(f"{table}: weights go with mode 'sum' only")
    if len(key_shape) != (2 if offsets is None else 1):
        raise InvalidArgument(
            f"{table}: keys have shape {key_shape}; expected 1-D with offsets, 2-D without"
        )
    if offsets is None:
        bags = Bags(np.arange(key_shape[0] + 1) * key_shape[1])
    else:
        bags = Bags(as_offsets(table, offsets, key_shape[0], include_last_offset))
    if weights is not None:
        checked = as_values(table, weights, key_shape, stored=False, what="weights")
        bags.weights = checked.astype(FLOAT32, copy=False).reshape(-1)
    return bags
