"""Rows as lines of text: CSV in its many spellings, and word2vec's and GloVe's text."""

import gzip
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from embedserve import InvalidArgument
from embedserve.core.limits import MIB
from embedserve.formats.cells import PADDING
from embedserve.formats.names import is_id_name
from embedserve.formats.source import Block, Field, Pages, Reading, Source, Target
from embedserve.formats.text_layout import Layout, find_layout, is_comment
from embedserve.formats.text_records import (
    SPACES,
    Dialect,
    Record,
    open_bytes,
    read_lines,
    read_records,
)

_SPACED_SUFFIXES = (".txt", ".vec", ".emb", ".w2v")
_COUNTED_SUFFIXES = (".vec", ".w2v")  # these start with word2vec's count line
_SAMPLE_CHARACTERS = MIB // 4
_SAMPLE_LINES = 8  # at least, however long they are
_BLOCK_CHARACTERS = 2 * MIB
_IDS = [Field("id", "text", "text")]


def read(path: Path, reading: Reading) -> Source:
    lines, size = [], 0
    with open_bytes(path) as (file, _):
        for line in read_lines(file):
            lines.append(line)
            size += len(line)
            # NumPy wraps a long vector over many lines, all in one pair of quotes.
            if size > _SAMPLE_CHARACTERS and len(lines) >= _SAMPLE_LINES:
                break
    layout = find_layout(lines, reading, is_word2vec=_plain_name(path).endswith(_COUNTED_SUFFIXES))
    blocks = partial(_blocks, path, layout, reading)
    is_empty = layout.first_line is None and not layout.promised_rows
    is_glove = layout.dialect.separator == SPACES and layout.header is None
    return Source(layout.fields, blocks, True, is_empty, None, layout.notes, is_glove)


def read_ids(path: Path, reading: Reading) -> Source:
    """A file of one id a line. A text id cannot be told from a header, so that takes `--header`."""
    is_csv = _plain_name(path).endswith(".csv")
    dialect = Dialect("," if is_csv else "\t", has_quotes=is_csv, is_strict=True)
    with open_bytes(path) as (file, _):
        is_named = is_id_name(next(read_lines(file), "")) and not reading.hash_keys
    first_line = 2 if (is_named if reading.header is None else reading.header) else 1
    layout = Layout(dialect, _IDS, 1, first_line, None, None, [])
    return Source(layout.fields, partial(_blocks, path, layout, None), True)


def write(target: Target, pages: Pages) -> None:
    """Each float has the fewest digits that give the same float32, which holds either half type."""
    name, table = _plain_name(target.path), target.definition
    separator = "\t" if name.endswith(".tsv") else " " if name.endswith(_SPACED_SUFFIXES) else ","
    names = ["key", *(f"v{i}" for i in range(table.dim))]
    names += [f"state_{i}" for i in range(table.state_dim if target.with_state else 0)]
    header = f"{separator.join(names)}\n".encode()
    options = csv.WriteOptions(include_header=False, delimiter=separator)

    def write_rows(file: IO[bytes] | gzip.GzipFile) -> int:
        count = 0
        for keys, *matrices in pages:
            columns = [keys]
            for matrix in matrices:
                wide = np.int32 if matrix.dtype.kind == "i" else np.float32
                columns += list(matrix.T.astype(wide, order="C"))
            csv.write_csv(pa.table(columns, names), file, options)
            count += len(keys)
        return count

    packing = name != target.path.name.lower()
    with gzip.open(target.file, "wb", 1) if packing else nullcontext(target.file) as file:
        if name.endswith(_COUNTED_SUFFIXES) and not target.with_state:
            # The count comes first, and is known only after the scan.
            with tempfile.TemporaryFile(dir=target.path.parent) as body:
                file.write(f"{write_rows(body)} {table.dim}\n".encode())
                body.seek(0)
                shutil.copyfileobj(body, file)
        # GloVe's readers expect no header, but only one can set state apart, or show a bare dim.
        elif separator != " " or target.with_state or table.dim == 1:
            file.write(header)
            write_rows(file)
        elif not write_rows(file):
            file.write(header)


def _plain_name(path: Path) -> str:
    return path.name.lower().removesuffix(".gz")


def _blocks(
    path: Path, layout: Layout, reading: Reading | None, wanted: list[int]
) -> Iterator[Block]:
    """Without a `reading`, no line is a comment."""
    size_bytes, width = path.stat().st_size, len(layout.fields)
    records: list[Record] = []
    size = count = comments = 0

    def block(done: float) -> Block:
        separator = layout.dialect.separator
        if any(record.cells for record in records):
            rows = pa.array([each.cells[:width] or each.text.split(separator) for each in records])
        else:
            rows = pc.split_pattern(pa.array([record.text for record in records]), separator)
        cells = rows.values.take(np.add.outer(wanted, width * np.arange(len(records))).ravel())
        columns = [cells.slice(at, len(records)) for at in range(0, len(cells), len(records))]
        return Block(columns, done, [record.line for record in records])

    with open_bytes(path) as (file, raw):
        for record in read_records(read_lines(file), layout.dialect, width):
            if record.line < (layout.first_line or np.inf) or record.text.rstrip() == layout.header:
                continue
            if reading and layout.promised_rows is None and is_comment(record, reading):
                comments += 1
                continue
            if len(record.cells) not in (0, width):
                _check_width(record, layout)
            records.append(record)
            size, count = size + len(record.text) + 8 * width + 64, count + 1
            if size >= _BLOCK_CHARACTERS:
                yield block(raw.tell() / size_bytes)
                records, size = [], 0
    if records:
        yield block(1)
    if layout.promised_rows not in (None, count):
        raise InvalidArgument(
            f"the first line promises {layout.promised_rows:,} rows, but there are {count:,}"
        )
    note = f"lines among the rows that were taken for comments: {comments:,}"
    if comments and note not in layout.notes:
        layout.notes.append(note)


def _check_width(record: Record, layout: Layout) -> None:
    """Empty cells beyond the last column are only trailing separators."""
    width = len(layout.fields)
    if len(record.cells) < width or "".join(record.cells[width:]).strip(PADDING):
        found = f"found {len(record.cells)} in {record.text!r:.60}"
        if layout.fields == _IDS:
            raise InvalidArgument(
                f"line {record.line}: expected one id, but {found}; save a file of ids with no "
                "other column, sorted in the order of the rows"
            )
        raise InvalidArgument(
            f"line {record.line}: expected {width} cells as on line {layout.width_line}, "
            f"but {found}"
        )
