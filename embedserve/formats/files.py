"""One file of an import: opened, its keys and rows chosen, and read as chunks of numbers."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import repeat
from pathlib import Path
from typing import NamedTuple

import numpy as np

from embedserve import InvalidArgument, TableDefinition
from embedserve.core.dtypes import DTYPES, Array, Keys, Positions
from embedserve.formats import csv_file, word2vec_file
from embedserve.formats.columns import NO_KEYS_ADVICE, BadCell, Ids, Values, read_keys
from embedserve.formats.selection import advice_on_text, select
from embedserve.formats.source import (
    Block,
    Field,
    Reading,
    Source,
    codec,
    format_of,
    listed,
    naming,
)

# Advice for file types that cannot be imported, by a pattern for the end of the name.
_REMEDIES = {
    r"\.(kv|model|wordvectors)": "with gensim, write it by save_word2vec_format('vectors.vec')",
    r"\.(pkl|pickle|(nd)?jsonl?|feather|arrow|orc|xlsx|h5)": (
        "load it with pandas, and save it by to_parquet('vectors.parquet')"
    ),
    r"\.(zip|bz2|xz|zst|(np[yz]|pth?|safetensors)\.gz)": "unpack it first",
}
_FASTTEXT_MAGIC = (793712314).to_bytes(4, "little")


class Chunk(NamedTuple):
    """A few MiB of a file as numbers, not yet checked against a table."""

    keys: Keys | None  # None where the file has none
    ids: list[str] | None  # as `Ids.texts`
    rows: Array
    state: Array | None
    places: Positions  # each row's line, or its number in the file
    skipped: int
    done: float  # the share of the file read so far


class OpenedFile:
    def __init__(self, path: Path, reading: Reading, *, only_ids: bool = False) -> None:
        self.path, self.reading = path, reading
        with naming(path):
            self.size_bytes, self._changed_ns = self._stamp()
            if not path.is_file():
                raise InvalidArgument("expected a regular file, since it is read twice")
            if not self.size_bytes:
                raise InvalidArgument("the file is empty")
            self.format, self.source = _open(path, reading, only_ids)
        self.unit = "line" if self.format == "csv" else "row"

    def check_unchanged(self) -> None:
        with naming(self.path):
            if self._stamp() != (self.size_bytes, self._changed_ns):
                raise InvalidArgument("the file changed while it was being imported")

    def _stamp(self) -> tuple[int, int]:
        status = self.path.stat()
        return status.st_size, status.st_mtime_ns

    def _blocks(self, wanted: list[int]) -> Iterator[tuple[Block, Positions]]:
        start = 0
        for block in self.source.blocks(wanted):
            end = start + len(block.columns[0])
            yield block, np.arange(start, end) if block.lines is None else np.array(block.lines)
            start = end

    def _ids(self, block: Block, places: Positions, key: int) -> Ids:
        with self._tracing(places, [key]):
            is_untyped = self.format in ("csv", "word2vec")
            return read_keys(block.columns[0], self.reading, is_padded=is_untyped)

    @contextmanager
    def _tracing(self, places: Positions, columns: list[int]) -> Iterator[None]:
        """Say where a bad cell is."""
        try:
            yield
        except BadCell as bad:
            place, column = f"{self.unit} {places[bad.row]}", columns[bad.column]
            place += f", column {column + 1}" if self.format == "csv" else ""
            advice = advice_on_text(self.source.fields, columns, column)
            if str(bad).endswith(NO_KEYS_ADVICE):
                whole = [each.name for each in self.source.fields if each.kind == "integer"]
                advice = f"; the keys could be {listed(whole)}" if whole else ""
            raise InvalidArgument(f"{place}: {bad}{advice}") from None


class KeyFile(OpenedFile):
    """A file of nothing but ids, one for each row of the other files in turn."""

    def __init__(self, path: Path, reading: Reading) -> None:
        super().__init__(path, replace(reading, format=None, keys=None), only_ids=True)
        fields = self.source.fields
        if len(fields) != 1 or fields[0].shape not in ((), (1,)):
            names = listed(field.name for field in fields)
            raise InvalidArgument(f"{path}: expected one column or array of ids; there are {names}")
        self.has_text_keys = fields[0].element == "text"

    def ids(self) -> Iterator[tuple[int | None, str]]:
        """Each row's key, or None if the row is skipped, and its text as in `Ids`."""
        with naming(self.path):
            for block, places in self._blocks([0]):
                keys, texts, kept = self._ids(block, places, 0)
                entries = zip(keys.astype(np.int64).tolist(), texts or repeat(""), strict=False)
                for row in range(len(places)):
                    yield next(entries) if kept is None or kept[row] else (None, "")


class File(OpenedFile):
    """Call `choose` before anything but `source` is used."""

    def choose(self, *, has_key_file: bool = False) -> None:
        reading, fields = self.reading, self.source.fields
        if has_key_file:
            reading = replace(
                reading, keys=None, no_keys=True, hash_keys=False, skip_text_keys=False
            )
        with naming(self.path):
            self.selection = select(self.source, reading)
        self.is_key_guessed = reading.keys is None and not reading.no_keys
        key = self.selection.key
        self.has_text_keys = key is not None and fields[key].element == "text"
        self.row_fields = [fields[i] for i in self.selection.rows]
        self.dim = sum(field.width for field in self.row_fields)
        self.state_dim = sum(fields[i].width for i in self.selection.state)
        dtypes = {_table_dtype(field) for field in self.row_fields}
        self.dtype = dtypes.pop() if len(dtypes) == 1 else "float32"
        definition = self.source.definition
        if definition and (definition.dtype, self.dtype) == ("bfloat16", "float32"):
            self.dtype = "bfloat16"  # Parquet has none, so our export widened it

    def check_fits(self, table: TableDefinition) -> None:
        with naming(self.path):
            if self.source.is_empty:  # a header does not show how long a list would be
                return
            if self.dim != table.dim:
                raise InvalidArgument(f"rows have {self.dim} elements; {table} has {table.dim}")
            if not self.state_dim:
                return
            if not table.state_dim:
                raise InvalidArgument(
                    f"it has optimizer state, and {table} would have none; give --no-state, or "
                    "create the table with its optimizer and give --mode replace"
                )
            saved = self.source.definition.optimizer if self.source.definition else table.optimizer
            if self.state_dim != table.state_dim or type(saved) is not type(table.optimizer):
                raise InvalidArgument(
                    f"its state is not that of {table.optimizer}, which {table} has with "
                    f"{table.rounding or 'nearest'} rounding; give --no-state"
                )

    def chunks(self, dtype: str) -> Iterator[Chunk]:
        """Reads the file anew. Numbers in text are read for a table of `dtype`."""
        key, rows, state, _ = self.selection
        keyed = [] if key is None else [key]
        values = Values(self.reading.decimal_comma)
        fields = self.source.fields

        def matrix(block: Block, places: Positions, at: int, some: list[int], dtype: str) -> Array:
            with self._tracing(places, some):
                columns = block.columns[at : at + len(some)]
                return values.matrix(columns, [fields[i] for i in some], dtype)

        with naming(self.path):
            for block, places in self._blocks(keyed + rows + state):
                keys, ids, kept = (None,) * 3 if key is None else self._ids(block, places, key)
                chunk = Chunk(
                    keys,
                    ids,
                    matrix(block, places, len(keyed), rows, dtype),
                    matrix(block, places, len(keyed + rows), state, "float32") if state else None,
                    places,
                    0,
                    block.done,
                )
                yield chunk if kept is None else keep_rows(chunk, kept)


def keep_rows(chunk: Chunk, kept: Array) -> Chunk:
    """The chunk without the rows that were skipped. Its keys are already without them."""
    state = None if chunk.state is None else chunk.state[kept]
    rows, places = chunk.rows[kept], chunk.places[kept]
    return chunk._replace(rows=rows, state=state, places=places, skipped=int((~kept).sum()))


def _open(path: Path, reading: Reading, only_ids: bool) -> tuple[str, Source]:
    name = path.name.lower()
    for ending, remedy in _REMEDIES.items() if reading.format is None else ():
        if found := re.search(f"{ending}$", name):
            raise InvalidArgument(f"{found[0]} files are not imported; {remedy}")
    format = format_of(path, reading.format or ("csv" if name.endswith(".bin.gz") else None))
    if format == "csv" and only_ids:
        return format, csv_file.read_ids(path, reading)
    if format in ("csv", "torch") and (form := word2vec_file.form_of(path)):
        if form == "binary":
            return "word2vec", word2vec_file.read(path)
        format = "csv"
    with path.open("rb") as file:
        if format == "torch" and file.read(4) == _FASTTEXT_MAGIC:
            raise InvalidArgument(
                "this is a fastText model; import the .vec file that goes with it"
            )
    return format, codec(format).read(path, reading)


def _table_dtype(field: Field) -> str:
    if field.element in DTYPES:
        return field.element
    return "int32" if field.kind == "integer" and field.element != "text" else "float32"
