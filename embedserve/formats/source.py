"""What the formats have in common. Each is a module with a `read` and, but for torch, a `write`.

A reader only lists a file's fields and reads those asked for. `selection` decides which are the
keys and the rows, `columns` turns them into numbers, and `doubts` tests the choice against those.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, BinaryIO, Literal, NamedTuple, TypeAlias

import numpy as np

from embedserve import Error, InvalidArgument, TableDefinition
from embedserve.core.dtypes import Array
from embedserve.core.limits import PART_BYTES

Format: TypeAlias = Literal["safetensors", "parquet", "npz", "npy", "csv", "torch"]
Progress: TypeAlias = Callable[[str, float], None]  # is told a phase, and what share of it is done
Pages: TypeAlias = Iterable[tuple[Array, ...]]  # as a scan gives them
Kind: TypeAlias = Literal["integer", "float", "text", "other"]
Role: TypeAlias = Literal["", "index", "unnamed index", "row numbers", "partition"]

# What pandas calls an index that has no name, once it is a column.
PANDAS_INDEX = re.compile(r"Unnamed: 0(\.\d+)?|index|level_0|__index_level_\d+__")

_RECBOLE_SUFFIXES = (".itememb", ".useremb", ".item", ".user", ".ent", ".rel")
_SUFFIXES: dict[Format, tuple[str, ...]] = {
    "safetensors": (".safetensors",),
    "parquet": (".parquet", ".pq", ".parquet.gzip"),
    "npz": (".npz",),
    "npy": (".npy",),
    "csv": (".csv", ".tsv", ".txt", ".vec", ".emb", ".w2v", *_RECBOLE_SUFFIXES),
    "torch": (".pt", ".pth", ".ckpt", ".bin"),
}
_NAMES_SHOWN = 12


@dataclass(frozen=True, kw_only=True)
class Reading:
    """Options for reading a file. Those left out are detected, or refused as ambiguous."""

    format: Format | None = None
    rows: str | None = None  # a tensor or a column; or columns, as "v*", "v0..v9" or "x,y"
    keys: str | None = None  # a tensor or a column, or else a file of ids
    no_keys: bool = False  # rows are numbered from 0
    no_state: bool = False  # optimizer state is passed over
    header: bool | None = None  # whether a text file's first line is something other than a row
    decimal_comma: bool = False
    hash_keys: bool = False  # ids are text, and go through `embedserve.hash_keys`
    skip_text_keys: bool = False  # rows whose id is a word are left out, and counted
    allow_non_finite: bool = False  # rows may hold infinities and NaN
    trust_file: bool = False  # a torch file is loaded even where torch cannot do that safely

    def __post_init__(self) -> None:
        if self.keys is not None and self.no_keys:
            raise InvalidArgument("give --keys or --no-keys, not both")
        if self.hash_keys + self.skip_text_keys + self.no_keys > 1:
            raise InvalidArgument("give only one of --hash-keys, --skip-text-keys and --no-keys")


class Field(NamedTuple):
    """A column or an array of a file."""

    name: str
    kind: Kind  # of its values; a column of text is judged by its first cells
    element: str  # how they are stored: NumPy's name, "text", or a description
    shape: tuple[int, ...] = ()  # of one row's share: () for a scalar, (dim,) for a vector
    length: int | None = None  # of an array; a table's columns are all equally long
    role: Role = ""
    keys: str | None = None  # the field that the file itself pairs with these rows

    @property
    def width(self) -> int:
        return self.shape[0] if self.shape else 1


class Block(NamedTuple):
    """A few MiB of the fields asked for, as Arrow or NumPy arrays."""

    columns: list[Any]
    done: float  # the share of the file read so far
    lines: Sequence[int] | None = None  # each row's, in a text file


@dataclass(frozen=True)
class Source:
    """An opened file. Each call of `blocks` reads it anew, for the fields at those positions."""

    fields: list[Field]
    blocks: Callable[[list[int]], Iterator[Block]]
    is_table: bool  # its fields are columns in an order, and not separate arrays
    is_empty: bool = False
    definition: TableDefinition | None = None
    notes: list[str] = field(default_factory=list)  # what the reader passed over or assumed
    is_keyed_first: bool = False  # by the format's own rule, as in GloVe's text


@dataclass(frozen=True)
class Target:
    """An open file, and the columns of the pages that it will get."""

    file: BinaryIO
    path: Path  # where it will end up
    definition: TableDefinition
    with_state: bool

    @property
    def empty_page(self) -> dict[str, Array]:
        table = self.definition
        page = {"keys": np.empty(0, np.int64), "rows": np.empty((0, table.dim), table.numpy_dtype)}
        state = {"state": np.empty((0, table.state_dim), np.float32)}
        return page | state if self.with_state else page


def format_of(path: Path, given: Format | None) -> Format:
    if given is not None and given not in _SUFFIXES:
        raise InvalidArgument(f"the format must be one of {', '.join(_SUFFIXES)}; got {given!r}")
    name = path.name.lower()
    for format, suffixes in _SUFFIXES.items():
        if (name.removesuffix(".gz") if format == "csv" else name).endswith(suffixes):
            return given or format
    if given is None:
        raise InvalidArgument(f"the name shows no format; give --format {'|'.join(_SUFFIXES)}")
    return given


def codec(format: Format) -> ModuleType:
    """Imported on demand: Arrow and torch are slow to load."""
    return import_module(f"embedserve.formats.{format}_file")


def kind_of(element: str) -> Kind:
    if element.startswith(("int", "uint")):
        return "integer"
    if element in ("bfloat16", "float16", "float32", "float64"):
        return "float"
    return "text" if element == "text" else "other"


def rows_per_block(fields: Iterable[Field]) -> int:
    return max(1, PART_BYTES // (8 + 4 * sum(field.width for field in fields)))


def listed(names: Iterable[str]) -> str:
    shown = [f"{name!r:.200}" for name in names]
    more = f" and {len(shown) - _NAMES_SHOWN} more" if len(shown) > _NAMES_SHOWN else ""
    return ", ".join(shown[:_NAMES_SHOWN]) + more or "none"


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Put the file's name before whatever is found wrong with it."""
    try:
        yield
    except InvalidArgument as error:
        raise InvalidArgument(f"{path}: {error}") from None
    except (Error, MemoryError):
        raise
    except Exception as error:  # the libraries raise all kinds on a damaged file
        cause = error.strerror if isinstance(error, OSError) else None
        raise InvalidArgument(f"{path}: cannot be read: {cause or error!s:.300}") from error
