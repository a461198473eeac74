"""Parquet: a column of keys, and either a column of lists or a column for each element."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from embedserve import InvalidArgument
from embedserve.core.dtypes import BFLOAT16, Array
from embedserve.core.limits import MIB
from embedserve.formats.metadata import METADATA_KEY, decode_definition, encode_definition
from embedserve.formats.names import Columns, choose_columns, key_name, listed
from embedserve.formats.numerals import BadCell, parse_keys
from embedserve.formats.source import (
    Chunk,
    Pages,
    Reading,
    Source,
    Target,
    rows_per_chunk,
    table_dtype,
)

_NAMES = ("key", "row", "state")
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


def read(path: Path, reading: Reading) -> Source:
    with _opened(path) as file:
        schema, count = file.schema_arrow, file.metadata.num_rows
        key, *chosen = _choose(schema, reading)
        rows, state = ([schema.field(i) for i in columns] for columns in chosen)
        dim, state_dim = (sum(_width(file, field) for field in each) for each in (rows, state))
    keys = [] if key is None else [schema.field(key)]
    definition = decode_definition((schema.metadata or {}).get(METADATA_KEY.encode()))
    dtypes = {table_dtype(_element(field)) for field in rows}
    dtype = dtypes.pop() if len(dtypes) == 1 else "float32"
    if definition and (definition.dtype, dtype) == ("bfloat16", "float32"):
        dtype = "bfloat16"

    def chunks(_dtype: str) -> Iterator[Chunk]:
        start, names = 0, [field.name for field in keys + rows + state]
        with _opened(path) as file:
            for batch in _batches(file, rows_per_chunk(dim + state_dim), names):
                try:
                    yield Chunk(
                        _keys(batch[keys[0].name]) if keys else None,
                        _matrix(batch, rows, dim),
                        _matrix(batch, state, state_dim) if state else None,
                        (start + len(batch)) / count,
                    )
                except BadCell as bad:
                    raise InvalidArgument(f"row {start + bad.position}: {bad}") from None
                start += len(batch)

    return Source(dim, dtype, state_dim, chunks, definition)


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


def _batches(file: pq.ParquetFile, step: int, names: list[str]) -> Iterator[pa.RecordBatch]:
    for group in range(file.num_row_groups):
        yield from file.iter_batches(step, [group], names, use_threads=False)


def _choose(schema: pa.Schema, reading: Reading) -> Columns:
    names = schema.names
    lists = [field.name for field in schema if isinstance(field.type, _LISTS)]
    if not lists or (reading.rows is not None and reading.rows not in lists):
        first_is_key = not pa.types.is_floating(schema.field(0).type)
        return choose_columns(names, reading, first_is_key=first_is_key)
    rows = reading.rows or ("row" if "row" in lists else lists[0] if len(lists) == 1 else None)
    if rows is None:
        raise InvalidArgument(f"the rows could be {listed(lists)}; choose with --rows")
    others = [name for name in names if name not in lists]
    key = key_name(others, reading)
    if key is None and others and not reading.no_keys:
        raise InvalidArgument(f"the keys could be {listed(others)}; give --keys or --no-keys")
    has_state = rows == "row" and "state" in lists and not reading.no_state
    return Columns(
        None if key is None else names.index(key),
        [names.index(rows)],
        [names.index("state")] if has_state else [],
    )


def _width(file: pq.ParquetFile, field: pa.Field) -> int:
    if isinstance(field.type, pa.FixedSizeListType):
        return int(field.type.list_size)
    if not isinstance(field.type, _LISTS):
        return 1
    first = next(_batches(file, 1, [field.name]), None)
    if first is None or not first[0][0].as_py():
        raise InvalidArgument(f"row 0: {field.name!r} has no list to show the rows' dim")
    return len(first[0][0])


def _element(field: pa.Field) -> str:
    kind = field.type.value_type if isinstance(field.type, _LISTS) else field.type
    if not (pa.types.is_integer(kind) or pa.types.is_floating(kind)):
        raise InvalidArgument(f"the column {field.name!r} holds {kind}; choose numbers with --rows")
    return str(np.asarray(pa.array([], kind)).dtype)


def _keys(column: pa.Array) -> Array:
    if isinstance(column, pa.DictionaryArray):
        column = column.dictionary_decode()
    _refuse(column.is_null(), lambda _: "the key is missing")
    if pa.types.is_integer(column.type):
        return np.asarray(column)
    if pa.types.is_floating(column.type):
        raise InvalidArgument(f"keys must be integers; got {column.type}, which loses digits")
    return parse_keys(column.cast(pa.string()))


def _matrix(batch: pa.RecordBatch, fields: list[pa.Field], width: int) -> Array:
    parts = [_elements(batch[field.name], field.name, width // len(fields)) for field in fields]
    return parts[0] if len(parts) == 1 else np.hstack(parts)


def _elements(column: pa.Array, name: str, width: int) -> Array:
    _refuse(column.is_null(), lambda _: f"{name!r} is null")
    if isinstance(column.type, _LISTS):
        lengths = np.asarray(pc.list_value_length(column))
        _refuse(lengths != width, lambda i: f"{name!r} has {lengths[i]} elements, not {width}")
        column = column.flatten()
        if column.null_count:
            nulls = np.asarray(column.is_null()).reshape(-1, width)
            _refuse(nulls.any(axis=1), lambda _: f"{name!r} has a null element")
    return np.asarray(column).reshape(-1, width)


def _refuse(bad_rows: Any, cause: Callable[[int], str]) -> None:
    if (mask := np.asarray(bad_rows)).any():
        position = int(mask.argmax())
        raise BadCell(position, cause(position))
