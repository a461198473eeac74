"""A checked lookup in one table, and its result."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias, get_args

import numpy as np

from embedserve.core.bags import Bags
from embedserve.core.definition import TableDefinition
from embedserve.core.dtypes import FLOAT32, Array, DType, Keys, Mask, Positions
from embedserve.core.errors import InvalidArgument, MissingKey
from embedserve.core.limits import MAX_BATCHES_PER_MESSAGE, STREAMED_REPLY_BYTES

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
    allows_places: bool = False
    plain: bool = False  # asked for, and to be answered, in repeated numbers

    # Of the result.
    row_count: int = field(init=False)
    dim: int = field(init=False)
    dtype: DType = field(init=False)
    needs_found: bool = field(init=False)
    projection_version: int = field(init=False)
    # What one row of the result costs at most, in the request or in the reply.
    bytes_per_row: int = field(init=False)
    # What a shard reads and writes for it.
    touched_bytes: int = field(init=False)

    def __post_init__(self) -> None:
        table, bags, missing = self.table, self.bags, self.missing
        if not isinstance(missing, str) or missing not in _MISSING_CHOICES:
            choices = ", ".join(_MISSING_CHOICES)
            raise InvalidArgument(f"{table}: missing must be one of {choices}; got {missing!r}")
        dim, self.projection_version = table.dim, 0
        if self.projection:
            projection = table.projection(self.projection)
            dim, self.projection_version = projection.dim, projection.version
        self.needs_found = self.with_found or self.omit_rows or missing == "error"
        touched_rows = self.row_count = len(self.keys)
        self.dim, self.dtype = 0 if self.omit_rows else dim, table.numpy_dtype
        if bags is not None:
            if self.needs_found:
                raise InvalidArgument(f"{table}: a pooled read cannot report missing keys")
            self.row_count, self.dtype = len(bags), FLOAT32
            touched_rows = max(touched_rows, self.row_count)
        row_bytes = self.dim * self.dtype.itemsize + 1
        self.bytes_per_row = row_bytes if row_bytes > 8 else 8
        self.touched_bytes = touched_rows * self.bytes_per_row

    @property
    def options(self) -> tuple[str, str, bool, bool, bool, bool]:
        """All that it asks for, apart from its table, keys and bags."""
        return (
            self.missing,
            self.projection,
            self.with_found,
            self.omit_rows,
            self.mean,
            self.allows_places,
        )

    @property
    def reply_bytes_per_row(self) -> int:
        return max(8, 8 * self.dim + 1) if self.plain else self.bytes_per_row

    @property
    def reply_bytes(self) -> int:
        return self.row_count * self.reply_bytes_per_row

    @property
    def row_bytes(self) -> int:
        """Of all rows of the result."""
        return self.row_count * self.dim * self.dtype.itemsize

    @property
    def counted_bytes(self) -> int:
        """Against `max_reply_bytes`."""
        return max(self.touched_bytes, self.reply_bytes) if self.plain else self.touched_bytes

    def empty_result(self) -> "Result":
        """A result for the parts of a split read to be copied into or, with bags, added to."""
        rows = (np.empty if self.bags is None else np.zeros)((self.row_count, self.dim), self.dtype)
        found = np.empty(len(self.keys), np.bool_) if self.needs_found else None
        return Result(rows, found, self.projection_version)

    def between(self, rows: slice) -> "Read":
        """The read of some rows of the result. Missing keys and means are left to the whole."""
        if rows == slice(0, self.row_count) and self.missing != "error" and not self.mean:
            return self
        bags, keys = (None, rows) if self.bags is None else self.bags.between(rows)
        return self._share(self.keys[keys], bags)

    def take(self, positions: Positions) -> tuple["Read", Positions]:
        """The read of some keys, and the rows of the result that it gives, or adds to."""
        bags, rows = (None, positions) if self.bags is None else self.bags.take(positions)
        return self._share(self.keys[positions], bags), rows

    def divide_sums(self, rows: Array) -> None:
        if self.mean and self.bags is not None:
            rows /= self.bags.divisors(self.keys, self.table.padding_key)[:, None]

    def _share(self, keys: Keys, bags: Bags | None) -> "Read":
        missing: Missing = "zeros" if self.missing == "error" else self.missing
        flags = self.needs_found, self.omit_rows
        return Read(self.table, keys, missing, self.projection, *flags, bags, allows_places=True)

    def check_found(self, found: Mask | None) -> None:
        if self.missing != "error" or found is None or found.all():
            return
        if (missed := self.missed(~found)).any():
            position = int(missed.argmax())
            key = self.keys[position]
            raise MissingKey(f"{self.table}: keys[{position}] is {key}, which has no row")

    def missed(self, absent: Mask) -> Mask:
        """Which absent keys count as misses: all except the padding key."""
        padding_key = self.table.padding_key
        return absent if padding_key is None else absent & (self.keys != padding_key)


@dataclass(slots=True)
class Result:
    """`rows` is (n, dim) in the read's type; `found` is (n,), where the read needs it.

    With `places`, which is (n,), `rows` has no repeats, and key i's is `rows[places[i]]`.
    """

    rows: Array
    found: Mask | None = None
    projection_version: int = 0
    places: Array | None = None

    def expanded(self) -> "Result":
        return self if self.places is None else self.copy()

    def copy(self, part: slice = slice(None)) -> "Result":
        """Some of its rows, in new arrays, without `places`."""
        places = self.places
        rows = self.rows[part].copy() if places is None else self.rows.take(places[part], axis=0)
        found = None if self.found is None else self.found[part].copy()
        return Result(rows, found, self.projection_version)

    def between(self, part: slice) -> "Result":
        """The same, as views where that can be."""
        if self.places is not None:
            return self.copy(part)
        found = None if self.found is None else self.found[part]
        return Result(self.rows[part], found, self.projection_version)


def reply_sized(
    reads: Sequence[Read], row_bytes: Sequence[int]
) -> Iterator[list[tuple[int, slice]]]:
    """Cut reads into pieces, (read, rows), and group these to fill one streamed reply each."""
    pieces: list[tuple[int, slice]] = []
    room = STREAMED_REPLY_BYTES
    for index, (read, cost) in enumerate(zip(reads, row_bytes, strict=True)):
        start = 0
        while True:
            if room < cost or len(pieces) == MAX_BATCHES_PER_MESSAGE:
                yield pieces
                pieces, room = [], STREAMED_REPLY_BYTES
            end = min(read.row_count, start + room // cost)
            pieces.append((index, slice(start, end)))
            room -= (end - start) * cost
            start = end
            if end == read.row_count:
                break
    if pieces:
        yield pieces
