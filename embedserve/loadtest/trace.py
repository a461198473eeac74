"""Recorded requests from Parquet: one row per request, and one column per table."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds

from embedserve import InvalidArgument
from embedserve.core.dtypes import Keys, Positions
from embedserve.loadtest.batches import Batches
from embedserve.loadtest.shape import MAX_BATCH, Shape, TableShape
from embedserve.loadtest.traffic import Recorded

_MOST_KEYS = 2**25  # in all tables, where a request counts as one more
_ROWS_AT_ONCE = 1_024


@dataclass(frozen=True)
class Trace:
    """`notes` say what of the file is not used."""

    tables: dict[str, Recorded]
    notes: list[str]


def read_trace(path: str, shape: Shape) -> Trace:
    """`path` is a file, or a folder of files."""
    try:
        return _read(ds.dataset(Path(path).resolve(strict=True), format="parquet"), shape)
    except OSError as error:
        raise InvalidArgument(f"cannot read the trace {path}: {error.strerror or error}") from None
    except pa.ArrowException as error:
        raise InvalidArgument(f"cannot read the trace {path} as Parquet: {error}") from None
    except InvalidArgument as error:
        raise InvalidArgument(f"{path}: {error}") from None


def _read(dataset: ds.Dataset, shape: Shape) -> Trace:
    names, columns = [table.name for table in shape.tables], dataset.schema.names
    if lacking := [name for name in names if name not in columns]:
        raise InvalidArgument(f"no column is named {lacking[0]!r}; it has {columns!r:.300}")
    _check_files_agree(dataset, names)
    notes = []
    if unused := [name for name in columns if name not in names]:
        notes.append(f"The shape has no table for the trace's columns {unused!r:.300}.")
    parts: list[list[_Cells]] = []
    key_count = request_count = 0
    # By field, since a dot in a name would otherwise be taken for a path into a struct.
    chosen = {name: pc.field(name) for name in names}
    for rows in dataset.to_batches(columns=chosen, batch_size=_ROWS_AT_ONCE, use_threads=False):
        if key_count >= _MOST_KEYS:
            notes.append(f"Only the first {request_count:,} requests of the trace are replayed.")
            break
        parts.append([_cells(rows[table.name], table) for table in shape.tables])
        request_count += len(rows)
        key_count += sum(len(cells.keys) + len(rows) for cells in parts[-1])
    if not request_count:
        raise InvalidArgument("the trace has no requests")
    by_table = zip(names, zip(*parts, strict=True), strict=True)
    return Trace({name: _joined(name, cells) for name, cells in by_table}, notes)


def _check_files_agree(dataset: ds.Dataset, names: list[str]) -> None:
    """Arrow would read a column that a later file lacks as nulls, and cast one of another type."""
    for file in dataset.get_fragments():
        kinds = {field.name: field.type for field in file.physical_schema}
        for name in names:
            if (kind := kinds.get(name, "absent")) != (first := dataset.schema.field(name).type):
                raise InvalidArgument(
                    f"column {name!r} is {kind} in {Path(file.path).name}, "
                    f"and {first} in the first file"
                )


@dataclass(frozen=True)
class _Cells:
    """Some rows of a column. `counts` is by row: of its keys, or else of its bags."""

    keys: Keys
    counts: Positions
    bag_sizes: Positions | None


def _cells(column: pa.Array, table: TableShape) -> _Cells:
    """A cell is a key, a list of keys, or a list of bags. A null cell has no keys."""
    kind, bag_sizes = column.type, None
    if _is_list(kind):
        counts, values = _unnested(column)
        if _is_list(values.type):
            bag_sizes, values = _unnested(values)
    else:
        counts, values = column.is_valid().to_numpy(zero_copy_only=False), column.drop_null()
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    if not pa.types.is_integer(values.type):
        raise InvalidArgument(
            f"column {table.name!r} has the type {kind}; expected integer keys, or lists of them. "
            "For text ids, record what embedserve.hash_keys gives"
        )
    if values.null_count:
        raise InvalidArgument(f"column {table.name!r} has a null inside a list of keys")
    if bag_sizes is not None and not table.bag_size:
        raise InvalidArgument(f"column {table.name!r} holds bags, so its table needs a bag_size")
    return _Cells(values.to_numpy().astype(np.int64), counts.astype(np.int64), bag_sizes)


def _joined(name: str, parts: tuple[_Cells, ...]) -> Recorded:
    flat = np.concatenate([part.keys for part in parts])
    counts = np.concatenate([part.counts for part in parts])
    if not len(flat):
        raise InvalidArgument(f"column {name!r} has no keys")
    if bag_sizes := [part.bag_sizes for part in parts if part.bag_sizes is not None]:
        starts = Batches.of_sizes(flat, np.concatenate(bag_sizes)).bounds
        bags = Batches.of_sizes(starts[:-1], counts)
        keys = Batches(flat, starts[bags.bounds])
        recorded = Recorded(keys, Batches(bags.flat - keys.bounds[bags.owners], bags.bounds))
    else:
        recorded = Recorded(Batches.of_sizes(flat, counts))
    if (longest := recorded.keys.sizes.max()) > MAX_BATCH:
        raise InvalidArgument(f"a cell of {name!r} has {longest} keys; the limit is {MAX_BATCH}")
    return recorded


def _is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _unnested(lists: pa.Array) -> tuple[Positions, pa.Array]:
    return pc.list_value_length(lists).fill_null(0).to_numpy(), lists.flatten()
