"""Rows as lines of text: CSV in its many spellings, and word2vec's and GloVe's text."""

import gzip
from collections.abc import Iterator
from contextlib import closing, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from embedserve import InvalidArgument
from embedserve.core.dtypes import Array
from embedserve.formats.numerals import BadCell, Values, parse_keys
from embedserve.formats.source import Chunk, Pages, Reading, Source, Target
from embedserve.formats.text_layout import LIST_PUNCTUATION, SPACES, Layout, find_layout
from embedserve.formats.text_lines import Lines, read_lines

_WORD2VEC_SUFFIXES = (".txt", ".vec", ".emb")


def read(path: Path, reading: Reading) -> Source:
    with closing(read_lines(path)) as blocks:
        if (first := next(blocks, None)) is None:
            raise InvalidArgument("the file is empty")
    layout = find_layout(first, reading)
    columns, chunks = layout.columns, partial(_chunks, path, layout, reading)
    return Source(len(columns.rows), "float32", len(columns.state), chunks)


def write(target: Target, pages: Pages) -> None:
    """Each float has the fewest digits that give the same float32, which holds either half type."""
    name = target.path.name.lower()
    plain_name = name.removesuffix(".gz")
    separator = "\t" if plain_name.endswith(".tsv") else ","
    separator = " " if plain_name.endswith(_WORD2VEC_SUFFIXES) else separator
    table = target.definition
    names = ["key", *(f"v{i}" for i in range(table.dim))]
    names += [f"state_{i}" for i in range(table.state_dim if target.with_state else 0)]
    options = csv.WriteOptions(include_header=False, delimiter=separator)
    packing = name != plain_name
    with gzip.open(target.file, "wb", 1) if packing else nullcontext(target.file) as file:
        # GloVe's readers expect no header, but only one can set state apart, or show a bare dim.
        is_headed = separator != " " or target.with_state or table.dim == 1
        header = f"{separator.join(names)}\n".encode()
        file.write(header if is_headed else b"")
        for keys, *matrices in pages:
            columns = [keys]
            for matrix in matrices:
                wide = np.int32 if matrix.dtype.kind == "i" else np.float32
                columns += list(matrix.T.astype(wide, order="C"))
            csv.write_csv(pa.table(columns, names), file, options)
            is_headed = True
        file.write(b"" if is_headed else header)


def _chunks(path: Path, layout: Layout, reading: Reading, dtype: str) -> Iterator[Chunk]:
    values, count = Values(reading.decimal_comma), 0
    for lines in read_lines(path):
        lines = lines.where(pa.array(lines.numbers >= layout.first_line))
        if layout.header is not None:
            lines = lines.where(pc.not_equal(lines.text, layout.header))
        if len(lines.text):
            yield _parse(lines, layout, values, dtype)
            count += len(lines.text)
    if layout.promised_rows not in (None, count):
        raise InvalidArgument(
            f"the first line promises {layout.promised_rows:,} rows, but there are {count:,}"
        )


def _parse(lines: Lines, layout: Layout, values: Values, dtype: str) -> Chunk:
    cells, count = _split(lines, layout), len(lines.text)

    def matrix(columns: list[int], parse: Any) -> Array:
        joined = pa.concat_arrays([chunk for i in columns for chunk in cells.column(i).chunks])
        try:
            return np.ascontiguousarray(parse(joined).reshape(-1, count).T)
        except BadCell as bad:
            column, row = divmod(bad.position, count)
            place = f"line {lines.numbers[row]}, column {columns[column] + 1}"
            raise InvalidArgument(f"{place}: {bad}") from None

    key, rows, state = layout.columns
    return Chunk(
        None if key is None else matrix([key], parse_keys).ravel(),
        matrix(rows, partial(values.parse, dtype=dtype)),
        matrix(state, partial(values.parse, dtype="float32")) if state else None,
        lines.done,
        lines.numbers,
    )


def _split(lines: Lines, layout: Layout) -> pa.Table:
    """The cells as text. Each line gives one row, so that a fault can be traced to its line."""
    text = lines.text
    unclosed = np.asarray(pc.count_substring(text, '"')) % 2
    if unclosed.any():
        raise InvalidArgument(f"line {lines.numbers[unclosed.argmax()]}: a quote is not closed")
    if layout.has_lists:
        text = pc.utf8_ltrim(pc.replace_substring_regex(text, LIST_PUNCTUATION, " "), " ")
    elif layout.separator == SPACES and pc.match_substring_regex(text, r"\t|  ").true_count:
        text = pc.utf8_ltrim(pc.replace_substring_regex(text, r"[ \t]+", " "), " ")
    text = pc.utf8_rtrim(text, layout.separator + " \t")
    cells, misfits = _read_cells(text, layout)
    if misfits:
        cells, _ = _read_cells(_with_empty_ends(text, misfits, lines, layout), layout)
    if len(cells) != len(text):
        raise InvalidArgument(f"a quoted cell runs over two lines, after line {lines.numbers[0]}")
    return cells


def _read_cells(text: pa.Array, layout: Layout) -> tuple[pa.Table, dict[int, int]]:
    """Lines of another width are left out, and given by position with their number of cells."""
    block = pc.binary_join(pa.ListArray.from_arrays([0, len(text)], text), "\n")[0].as_buffer()
    names = [str(i) for i in range(layout.width)]
    misfits: dict[int, int] = {}

    def note(row: Any) -> str:
        misfits[row.number - 1] = row.actual_columns
        return "skip"

    cells = csv.read_csv(
        pa.BufferReader(block),
        csv.ReadOptions(use_threads=False, column_names=names, block_size=block.size + 1),
        csv.ParseOptions(
            delimiter=layout.separator, invalid_row_handler=note, ignore_empty_lines=False
        ),
        csv.ConvertOptions(check_utf8=False, column_types=dict.fromkeys(names, pa.string())),
    )
    return cells, misfits


def _with_empty_ends(
    text: pa.Array, misfits: dict[int, int], lines: Lines, layout: Layout
) -> pa.Array:
    """Gives back the empty cells that went with a line's trailing separators."""
    texts, separator = text.to_pylist(), layout.separator
    for row, found in misfits.items():
        whole = lines.text[row].as_py()
        trailing = whole[len(whole.rstrip(separator + " \t")) :].count(separator)
        if not found < layout.width <= found + trailing:
            raise InvalidArgument(
                f"line {lines.numbers[row]}: expected {layout.width} cells as on line "
                f"{layout.width_line}, but found {found} in {whole!r:.60}"
            )
        texts[row] += separator * (layout.width - found)
    return pa.array(texts)
