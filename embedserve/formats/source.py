"""What the formats have in common. Each is a module with a `read` and, but for torch, a `write`."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, BinaryIO, Literal, NamedTuple, Protocol, TypeAlias, cast

import numpy as np

from embedserve import Error, InvalidArgument, TableDefinition
from embedserve.core.dtypes import DTYPES, Array, Positions
from embedserve.core.limits import PART_BYTES

Format: TypeAlias = Literal["safetensors", "parquet", "npz", "npy", "csv", "torch"]
Progress: TypeAlias = Callable[[str, float], None]  # is told a phase, and what share of it is done
Pages: TypeAlias = Iterable[tuple[Array, ...]]  # as a scan gives them

_SUFFIXES: dict[Format, tuple[str, ...]] = {
    "safetensors": (".safetensors",),
    "parquet": (".parquet", ".pq"),
    "npz": (".npz",),
    "npy": (".npy",),
    "csv": (".csv", ".tsv", ".txt", ".vec", ".emb"),
    "torch": (".pt", ".pth", ".ckpt", ".bin"),
}


@dataclass(frozen=True, kw_only=True)
class Reading:
    """Settles what a file leaves open. By default it is worked out, or refused as ambiguous."""

    format: Format | None = None
    rows: str | None = None  # the name of a tensor or a list column, or a pattern for columns
    keys: str | None = None  # the name of a tensor or a column
    no_keys: bool = False  # rows are numbered from 0
    no_state: bool = False  # optimizer state is passed over
    header: bool | None = None  # whether a text file's first line is something other than a row
    decimal_comma: bool = False

    def __post_init__(self) -> None:
        if self.keys is not None and self.no_keys:
            raise InvalidArgument("give --keys or --no-keys, not both")


class Chunk(NamedTuple):
    """A few MiB of a file, not yet checked, as NumPy arrays or torch tensors."""

    keys: Any  # None where the file has none
    rows: Any
    state: Any | None
    done: float  # the share of the file read so far
    lines: Positions | None = None  # each row's, in a text file


@dataclass(frozen=True)
class Source:
    """A file whose layout is known. Each call of `chunks` reads it anew, for a table's dtype."""

    dim: int
    dtype: str
    state_dim: int
    chunks: Callable[[str], Iterator[Chunk]]
    definition: TableDefinition | None = None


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


class Codec(Protocol):
    def read(self, path: Path, reading: Reading) -> Source: ...
    def write(self, target: Target, pages: Pages) -> None: ...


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


def codec(format: Format) -> Codec:
    """Imported on demand: Arrow and torch are slow to load."""
    return cast(Codec, import_module(f"embedserve.formats.{format}_file"))


def table_dtype(element: str) -> str:
    """The type of table that suits a file's elements, which are named as NumPy names them."""
    if element in DTYPES:
        return element
    if element == "float64":
        return "float32"
    if element.startswith(("int", "uint")):
        return "int32"
    raise InvalidArgument(f"rows must be floats of 16 to 64 bits, or integers; got {element}")


def rows_per_chunk(width: int) -> int:
    return max(1, PART_BYTES // (8 + 4 * width))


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
