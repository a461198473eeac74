"""The tables that one request touches, as a TOML file describes them."""

import tomllib
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, fields, replace
from importlib.resources import files
from pathlib import Path
from typing import Any

from embedserve import InvalidArgument
from embedserve.core.dtypes import dtype_name
from embedserve.core.limits import MAX_DIM, MAX_TABLES
from embedserve.core.scalars import as_flag, as_integer, as_name

MAX_ROWS, MAX_BATCH = 10**9, 2**20
_SHIPPED = {
    file.name.removesuffix(".toml"): file
    for file in files(__package__).joinpath("shapes").iterdir()
}
SHIPPED_SHAPES = sorted(_SHIPPED)
# A sum of `bag_size` elements must stay exact, as one of `dim` must.
_HIGHEST = {"rows": MAX_ROWS, "dim": MAX_DIM, "batch": MAX_BATCH, "bag_size": MAX_DIM}


@dataclass(frozen=True)
class TableShape:
    """`batch` is keys per request. They are below `rows`, and uniform without a `zipf_exponent`.

    A `live` table is the server's own of that name, and is only read. It need not give its `dim`.
    """

    name: str
    rows: int = 1
    dim: int | None = None
    batch: int = 1
    dtype: str | None = None
    bag_size: int | None = None
    zipf_exponent: float | None = None
    live: bool = False


@dataclass(frozen=True)
class Shape:
    name: str
    read_share: float
    tables: tuple[TableShape, ...]

    @property
    def has_scratch_tables(self) -> bool:
        return not all(table.live for table in self.tables)

    def with_at_most(self, rows: int) -> "Shape":
        """Its scratch tables cut down to so many rows each."""
        tables = (t if t.live else replace(t, rows=min(t.rows, rows)) for t in self.tables)
        return replace(self, tables=tuple(tables))


def load_shape(source: str, *, is_replayed: bool = False) -> Shape:
    """From a file, or else by the name of a shipped one. A trace stands in for rows and batch."""
    path = Path(source)
    file = path if path.is_file() else _SHIPPED.get(source, path)
    try:
        document = tomllib.loads(file.read_text(encoding="utf-8-sig"))
        return _shape(path.stem, document, is_replayed)
    except OSError as error:
        raise InvalidArgument(
            f"cannot read the shape {source}: {error.strerror}; "
            f"the shipped ones are {', '.join(SHIPPED_SHAPES)}"
        ) from None
    except UnicodeDecodeError:
        raise InvalidArgument(f"{source} is not UTF-8 text") from None
    except (tomllib.TOMLDecodeError, InvalidArgument) as error:
        raise InvalidArgument(f"{source}: {error}") from None


def _shape(name: str, document: dict[str, Any], is_replayed: bool) -> Shape:
    _check_keys(document, "the file", known=("read_share", "table"), needed=("table",))
    entries = document["table"]
    if not (isinstance(entries, list) and all(isinstance(entry, dict) for entry in entries)):
        raise InvalidArgument("each table must begin with [[table]]")
    as_integer(len(entries), "the number of tables", 1, MAX_TABLES)
    tables = tuple(_table(entry, number, is_replayed) for number, entry in enumerate(entries, 1))
    ((commonest, count),) = Counter(table.name for table in tables).most_common(1)
    if count > 1:
        raise InvalidArgument(f"table {commonest!r} is given twice")
    shape = Shape(name, _number(document.get("read_share", 1), "read_share", 1), tables)
    if shape.read_share < 1 and not shape.has_scratch_tables:
        raise InvalidArgument("read_share must be 1, since all tables are live and are only read")
    return shape


def _table(entry: dict[str, Any], number: int, is_replayed: bool) -> TableShape:
    where = f"table {entry.get('name', number)!r}"
    needed = ["name"] if is_replayed else ["name", "rows", "batch"]
    if not as_flag(entry.get("live", False), f"{where}: live"):
        needed.append("dim")
    _check_keys(entry, where, [field.name for field in fields(TableShape)], needed)
    as_name(entry["name"], f"{where}: name")
    for key in _HIGHEST.keys() & entry.keys():
        as_integer(entry[key], f"{where}: {key}", 1, _HIGHEST[key])
    if "zipf_exponent" in entry:
        _number(entry["zipf_exponent"], f"{where}: zipf_exponent", 10)
    if "dtype" in entry:
        try:
            entry["dtype"] = dtype_name(entry["dtype"])
        except InvalidArgument as error:
            raise InvalidArgument(f"{where}: {error}") from None
    if entry.get("dtype") == "int32" and "bag_size" in entry:
        raise InvalidArgument(f"{where}: bags need a float dtype; got int32")
    return TableShape(**entry)


def _check_keys(
    given: dict[str, Any], where: str, known: Collection[str], needed: Collection[str]
) -> None:
    if unknown := [key for key in given if key not in known]:
        raise InvalidArgument(f"{where} has the key {unknown[0]!r}; expected {', '.join(known)}")
    if lacking := [key for key in needed if key not in given]:
        raise InvalidArgument(f"{where} needs {' and '.join(lacking)}")


def _number(value: object, what: str, highest: float) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= highest:
        raise InvalidArgument(f"{what} must be a number from 0 to {highest}; got {value!r:.80}")
    return float(value)
