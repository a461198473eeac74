"""The keys of many requests, in one array."""

from dataclasses import dataclass

import numpy as np

from embedserve.core.dtypes import Keys, Positions


@dataclass(frozen=True)
class Batches:
    """Batch i is `flat[bounds[i] : bounds[i + 1]]`."""

    flat: Keys
    bounds: Positions

    @classmethod
    def of_sizes(cls, flat: Keys, sizes: Positions) -> "Batches":
        return cls(flat, np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)]))

    @classmethod
    def of_rows(cls, matrix: Keys) -> "Batches":
        return cls(matrix.ravel(), np.arange(len(matrix) + 1) * matrix.shape[1])

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, number: int) -> Keys:
        return self.flat[self.bounds.item(number) : self.bounds.item(number + 1)]

    @property
    def sizes(self) -> Positions:
        return np.diff(self.bounds)

    @property
    def owners(self) -> Positions:
        """For each key, the number of its batch."""
        return np.arange(len(self)).repeat(self.sizes)

    def first(self, count: int) -> "Batches":
        """That many, beginning again if there are fewer."""
        sizes = np.resize(self.sizes, count)
        return Batches.of_sizes(np.resize(self.flat, sizes.sum()), sizes)

    def each_sorted(self) -> "Batches":
        return Batches(self.flat[np.lexsort((self.flat, self.owners))], self.bounds)
