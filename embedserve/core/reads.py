"""A checked lookup in one table, and its result."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias, get_args

from embedserve.core.definition import TableDefinition
from embedserve.core.dtypes import Array, Keys, Mask, Positions
from embedserve.core.errors import InvalidArgument, MissingKey
from embedserve.core.limits import MAX_BATCHES_A_MESSAGE, STREAMED_REPLY_BYTES

Missing: TypeAlias = Literal["initial", "zeros", "error"]
_MISSING_CHOICES = get_args(Missing)


@dataclass(slots=True)
class Read:
    """`keys` is (n,). An empty `projection` means the rows themselves."""

    table: TableDefinition
    keys: Keys
    missing: Missing = "initial"
    projection: str = ""
    with_found: bool = False
    omit_rows: bool = False

    def __post_init__(self) -> None:
        if self.missing not in _MISSING_CHOICES:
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
    def bytes_a_key(self) -> int:
        """What one key costs at most, in the request or in the reply."""
        return max(8, self.dim * self.table.numpy_dtype.itemsize + 1)

    def share(self, positions: Positions | slice) -> "Read":
        """The read of some of the keys. It leaves missing keys for the whole read to report."""
        missing: Missing = "zeros" if self.missing == "error" else self.missing
        keys = self.keys[positions]
        return Read(self.table, keys, missing, self.projection, self.needs_found, self.omit_rows)

    def check_found(self, found: Mask | None) -> None:
        if self.missing == "error" and found is not None and not found.all():
            position = int(found.argmin())
            key = self.keys[position]
            raise MissingKey(f"{self.table}: keys[{position}] is {key}, which has no row")


@dataclass(slots=True)
class Result:
    """`rows` is (n, dim) in the table's type; `found` is (n,), where the read needs it."""

    rows: Array
    found: Mask | None = None
    projection_version: int = 0


def reply_sized(
    reads: Sequence[Read], key_bytes: Sequence[int]
) -> Iterator[list[tuple[int, slice]]]:
    """Cut reads into pieces, (read, keys), and group these to fill one streamed reply each."""
    pieces: list[tuple[int, slice]] = []
    room = STREAMED_REPLY_BYTES
    for index, (read, cost) in enumerate(zip(reads, key_bytes, strict=True)):
        start = 0
        while True:
            if room < cost or len(pieces) == MAX_BATCHES_A_MESSAGE:
                yield pieces
                pieces, room = [], STREAMED_REPLY_BYTES
            end = min(len(read.keys), start + room // cost)
            pieces.append((index, slice(start, end)))
            room -= (end - start) * cost
            start = end
            if end == len(read.keys):
                break
    yield pieces
