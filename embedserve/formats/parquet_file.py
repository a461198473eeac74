"""Parquet: a column of keys, and either a column of vectors or a column for each element."""

import re
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from embedserve import InvalidArgument
from embedserve.core.dtypes import BFLOAT16, Array
from embedserve.core.limits import MAX_DIM, MIB
from embedserve.formats.cells import text_field
from embedserve.formats.metadata import METADATA_KEY, decode_definition, encode_definition
from embedserve.formats.source import (
    PANDAS_INDEX,
    Block,
    Field,
    Pages,
    Reading,
    Role,
    Source,
    Target,
    kind_of,
    rows_per_block,
)

_NAMES = ("key", "row", "state")
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
_TEXTS = (pa.string(), pa.large_string(), pa.string_view())
_BYTES = (pa.binary(), pa.large_binary())
_PRINTABLE = re.compile(rb"[ -~]*")
_SPARK_VECTOR = ["type", "size", "indices", "values"]
_UNNAMED_INDEX = "__index_level_0__"
_STORE_INDEX = "save the frame with index=True, which stores them as a column"
_SAMPLE_ROWS = 32


def read(path: Path, reading: Reading) -> Source:
    with _opened(path) as file:
        schema, count = file.schema_arrow, file.metadata.num_rows
        sample = next(_batches(file, _SAMPLE_ROWS, None), None)
    if len(set(schema.names)) < len(schema.names):
        raise InvalidArgument("two columns have the same name; rename one")
    indexes = (schema.pandas_metadata or {}).get("index_columns", [])
    fields = []
    for each in schema:
        field = _field(each.name, sample[each.name] if sample else pa.nulls(0, each.type))
        is_index = each.name in indexes or PANDAS_INDEX.fullmatch(each.name)
        fields.append(field._replace(role=_index_role(each.name)) if is_index else field)

    # Columns that the file does not store: a run of ids, and the folder's own value.
    implied: dict[int, range | str] = {}
    for name, ids in _index_ranges(indexes, schema.names, count if _partitions(path) else None):
        implied[len(fields)] = ids
        element = "int64"
        if len(ids) != count:  # filtered or split after pandas: refused, if it is chosen
            element = f"pandas' index of {len(ids):,} ids for {count:,} rows; {_STORE_INDEX}"
        fields.append(Field(name, kind_of(element), element, role=_index_role(name)))
    for folder in _partitions(path):
        name, _, value = map(unquote, folder.name.partition("="))
        if name not in schema.names:
            implied[len(fields)] = value
            fields.append(text_field(name, [value])._replace(role="partition"))

    def blocks(wanted: list[int]) -> Iterator[Block]:
        names = [fields[i].name for i in wanted if i not in implied]
        start = 0
        with _opened(path) as file:
            for batch in _batches(file, rows_per_block(fields[i] for i in wanted), names):
                end = start + len(batch)
                columns = [
                    _implied(implied[i], start, end)
                    if i in implied
                    else _plain(batch[fields[i].name])
                    for i in wanted
                ]
                yield Block(columns, end / count)
                start = end

    definition = decode_definition((schema.metadata or {}).get(METADATA_KEY.encode()))
    return Source(fields, blocks, True, not count, definition)


def write(target: Target, pages: Pages) -> None:
    metadata = {METADATA_KEY: encode_definition(target.definition)}
    schema = _encoded(tuple(target.empty_page.values())).schema.with_metadata(metadata)
    with pq.ParquetWriter(
        target.file, schema, use_dictionary=False, write_page_checksum=True
    ) as writer:
        for page in pages:
            writer.write_table(_encoded(page))


def _encoded(page: tuple[Array, ...]) -> pa.Table:
    keys, *matrices = page
    columns = [pa.array(keys)]
    for matrix in matrices:
        # Parquet has no bfloat16, and float32 holds it exactly.
        elements = matrix.astype(np.float32) if matrix.dtype == BFLOAT16 else matrix
        columns.append(pa.FixedSizeListArray.from_arrays(elements.ravel(), matrix.shape[1]))
    return pa.table(columns, _NAMES[: len(columns)])


def _opened(path: Path) -> pq.ParquetFile:
    # Without a buffer, Arrow reads a row group's whole column at once, however large.
    return pq.ParquetFile(path, buffer_size=MIB, pre_buffer=False, page_checksum_verification=True)


def _batches(file: pq.ParquetFile, step: int, names: list[str] | None) -> Iterator[pa.RecordBatch]:
    for group in range(file.num_row_groups):
        yield from file.iter_batches(step, [group], names, use_threads=False)


def _partitions(path: Path) -> list[Path]:
    return list(takewhile(lambda each: "=" in each.name, path.absolute().parents))


def _index_ranges(
    indexes: list[Any], stored: list[str], partition_rows: int | None
) -> Iterator[tuple[str, range]]:
    """pandas keeps evenly spaced ids only in its metadata. Unnamed from 0, they are no ids.

    Unless the rows have been dealt out to partitions, which has lost their positions.
    """
    for index in (each for each in indexes if isinstance(each, dict)):
        ids = range(index["start"], index["stop"], index["step"])
        are_positions = ids == range(len(ids)) and partition_rows in (None, len(ids))
        if index["name"] in stored or (index["name"] is None and are_positions):
            continue
        yield _UNNAMED_INDEX if index["name"] is None else str(index["name"]), ids


def _index_role(name: str) -> Role:
    return "unnamed index" if PANDAS_INDEX.fullmatch(name) else "index"


def _implied(values: range | str, start: int, end: int) -> pa.Array:
    return pa.array([values] * (end - start) if isinstance(values, str) else values[start:end])


def _field(name: str, sample: pa.Array) -> Field:
    column = _plain(sample)
    kind = column.type
    shape: tuple[int, ...] = ()
    if kind in _BYTES and all(_PRINTABLE.fullmatch(each or b"") for each in column.to_pylist()):
        column, kind = column.cast(pa.string()), pa.string()  # older writers do not mark text
    if kind in _TEXTS:
        return text_field(name, filter(None, column.to_pylist()))
    if isinstance(kind, _LISTS):
        lengths = (len(each) for each in column if each.is_valid)
        dim = getattr(kind, "list_size", None) or next(filter(None, lengths), 0)
        kind, shape = kind.value_type, (dim,)
    if pa.types.is_integer(kind) or pa.types.is_floating(kind):
        element = np.asarray(pa.array([], kind)).dtype.name
    elif kind in _BYTES:
        element = "bytes of an unknown type; save them as lists of numbers, or ids as text"
    else:
        element = "text" if kind in _TEXTS else str(kind)
    return Field(name, kind_of(element), element, shape)


def _plain(column: pa.Array) -> pa.Array:
    """A column without its wrapping: scalars, or lists of them."""
    if isinstance(column, pa.ExtensionArray):
        if sum(size > 1 for size in getattr(column.type, "shape", ())) > 1:
            return pa.nulls(len(column), pa.list_(column.storage.type))  # a matrix a row
        column = column.storage
    if isinstance(column, pa.DictionaryArray):
        return column.dictionary_decode()
    if pa.types.is_decimal(column.type):  # as databases export numbers
        return column.cast(pa.string())
    if pa.types.is_struct(column.type) and [each.name for each in column.type] == _SPARK_VECTOR:
        return _dense(column)
    return column


def _dense(vectors: pa.StructArray) -> pa.Array:
    """Spark ML's vectors, of which any may be sparse (type 0)."""
    kinds, _, _, values = vectors.flatten()
    if np.asarray(kinds.fill_null(1)).all():
        return values
    rows = []
    for vector in vectors.to_pylist():
        row = vector and vector["values"]
        if vector and vector["type"] == 0:
            row = np.zeros(min(vector["size"], MAX_DIM + 1))  # a wider one is refused by its dim
            if vector["size"] <= MAX_DIM:
                row[vector["indices"]] = vector["values"]
        rows.append(row)
    return pa.array(rows, pa.list_(pa.float64()))
