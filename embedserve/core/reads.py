"""A checked lookup in one table, and its result."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias, get_args

import numpy as np

from embedserve.core.bags import Bags
from embedserve.core.definition import TableDefinition
from embedserve.core.dtypes import FLOAT32, Array, DType, Keys, Mask, Positions
from embedserve.core.errors import InvalidArgument, MissingKey
from embedserve.core.limits import MAX_BATCHES_A_MESSAGE, STREAMED_REPLY_BYTES

Missing: TypeAlias = Literal["initial", "zeros", "error"]
_MISSING_CHOICES = get_args(Missing)


@dataclass(slots=True)
class Read:
    """`keys` is (n,). An empty `projection` means the rows themselves. `bags` pools them."""

    table: TableDefinition
    keys: Keys
    missing: Missing = "initial"
    projection: str = ""
    with_found: bool = False
    omit_rows: bool = False
    bags: Bags | None = None
    mean: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.missing, str) or self.missing not in _MISSING_CHOICES:
            choices = ", ".join(_MISSING_CHOICES)
            raise InvalidArgument(
                f"{self.table}: missing must be one of {choices}; got {self.missing!r}"
            )

    @property
    def dim(self) -> int:
        if self.omit_rows:
            return 0
        return self.table.projection(self.projection).dim if self.projection else self.table.dim

    @property
    def projection_version(self) -> int:
        return self.table.projection(self.projection).version if self.projection else 0

    @property
    def needs_found(self) -> bool:
        return self.with_found or self.omit_rows or self.missing == "error"

    @property
    def row_count(self) -> int:
        return len(self.keys if self.bags is None else self.bags)

    @property
    def dtype(self) -> DType:
        return self.table.numpy_dtype if self.bags is None else FLOAT32

    @property
    def bytes_a_row(self) -> int:
        """What one row of the result costs at most, in the request or in the reply."""
        return max(8, self.dim * self.dtype.itemsize + 1)

    @property
    def touched_bytes(self) -> int:
        """What a shard reads and writes for it."""
        return max(len(self.keys), self.row_count) * self.bytes_a_row

    def pooled(self, bags: Bags, *, mean: bool) -> "Read":
        if self.needs_found:
            raise InvalidArgument(f"{self.table}: a pooled read cannot report missing keys")
        return Read(self.table, self.keys, self.missing, self.projection, bags=bags, mean=mean)

    def between(self, rows: slice) -> "Read":
        """The read of some rows of the result. Missing keys and means are left to the whole."""
        bags, keys = (None, rows) if self.bags is None else self.bags.between(rows)
        return self._share(self.keys[keys], bags)

    def take(self, positions: Positions) -> tuple["Read", Positions]:
        """The read of some keys, and the rows of the result that it gives, or adds to."""
        bags, rows = (None, positions) if self.bags is None else self.bags.take(positions)
        return self._share(self.keys[positions], bags), rows

    def divide_sums(self, rows: Array) -> None:
        if self.mean and self.bags is not None:
            rows /= np.maximum(self.bags.sizes, 1).astype(FLOAT32)[:, None]

    def _share(self, keys: Keys, bags: Bags | None) -> "Read":
        missing: Missing = "zeros" if self.missing == "error" else self.missing
        return Read(
            self.table, keys, missing, self.projection, self.needs_found, self.omit_rows, bags
        )

    def check_found(self, found: Mask | None) -> None:
        if self.missing == "error" and found is not None and not found.all():
            position = int(found.argmin())
            key = self.keys[position]
            raise MissingKey(f"{self.table}: keys[{position}] is {key}, which has no row")


@dataclass(slots=True)
class Result:
    """`rows` is (n, dim) in the read's type; `found` is (n,), where the read needs it."""

    rows: Array
    found: Mask | None = None
    projection_version: int = 0


def reply_sized(
    reads: Sequence[Read], row_bytes: Sequence[int]
) -> Iterator[list[tuple[int, slice]]]:
    """Cut reads into pieces, (read, rows), and group these to fill one streamed reply each."""
    pieces: list[tuple[int, slice]] = []
    room = STREAMED_REPLY_BYTES
    for index, (read, cost) in enumerate(zip(reads, row_bytes, strict=True)):
        start = 0
        while True:
            if room < cost or len(pieces) == MAX_BATCHES_A_MESSAGE:
                yield pieces
                pieces, room = [], STREAMED_REPLY_BYTES
            end = min(read.row_count, start + room // cost)
            pieces.append((index, slice(start, end)))
            room -= (end - start) * cost
            start = end
            if end == read.row_count:
                break
    yield pieces
