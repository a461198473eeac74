"""The files of one import, read as one stream of checked batches."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from embedserve import InvalidArgument, TableDefinition
from embedserve.core.dtypes import Array, Keys
from embedserve.core.updates import Operation, checked_update
from embedserve.formats.source import Chunk, Reading, Source, codec, format_of, naming


class Batch(NamedTuple):
    keys: Keys
    rows: Array | None
    state: Array | None


class File:
    def __init__(self, path: Path, reading: Reading) -> None:
        self.path = path
        with naming(path):
            self.size_bytes, self._changed_ns = self._stamp()
            if not path.is_file():
                raise InvalidArgument("expected a regular file, since it is read twice")
            if not self.size_bytes:
                raise InvalidArgument("the file is empty")
            self.source: Source = codec(format_of(path, reading.format)).read(path, reading)

    def check_fits(self, table: TableDefinition) -> None:
        source = self.source
        with naming(self.path):
            if source.dim != table.dim:
                raise InvalidArgument(f"rows have {source.dim} elements; {table} has {table.dim}")
            if not source.state_dim:
                return
            if not table.state_dim:
                raise InvalidArgument(
                    f"it has optimizer state, and {table} would have none; give --no-state, or "
                    "create the table with its optimizer and give --mode replace"
                )
            saved = source.definition.optimizer if source.definition else table.optimizer
            if source.state_dim != table.state_dim or type(saved) is not type(table.optimizer):
                raise InvalidArgument(
                    f"its state is not that of {table.optimizer}, which {table} has; "
                    "give --no-state"
                )

    def check_unchanged(self) -> None:
        with naming(self.path):
            if self._stamp() != (self.size_bytes, self._changed_ns):
                raise InvalidArgument("the file changed while it was being imported")

    def _stamp(self) -> tuple[int, int]:
        status = self.path.stat()
        return status.st_size, status.st_mtime_ns


def batches(
    files: Sequence[File], table: TableDefinition, advance: Callable[[float], None]
) -> Iterator[Batch]:
    """Rows without keys are numbered from 0, and on from one file to the next."""
    total_bytes, done_bytes, next_key = sum(file.size_bytes for file in files), 0, 0
    for file in files:
        for chunk, batch in _checked_chunks(file, table, next_key):
            yield batch
            next_key += len(batch.keys) if chunk.keys is None else 0
            advance((done_bytes + chunk.done * file.size_bytes) / total_bytes)
        done_bytes += file.size_bytes
    for file in files:
        file.check_unchanged()


def _checked_chunks(
    file: File, table: TableDefinition, first_key: int
) -> Iterator[tuple[Chunk, Batch]]:
    start = 0
    with naming(file.path):
        for chunk in file.source.chunks(table.dtype):
            count = len(chunk.rows)
            keys = np.arange(count) + first_key + start if chunk.keys is None else chunk.keys
            yield chunk, _checked(table, chunk._replace(keys=keys), start)
            start += count


def _checked(table: TableDefinition, chunk: Chunk, start: int) -> Batch:
    """The client's own checks, with a refusal traced to its line or row."""

    def batch(part: slice | int) -> Batch:
        keys = chunk.keys[part]
        update = checked_update(table, Operation.SET, keys, chunk.rows[part])
        if chunk.state is None:
            return Batch(update.keys, update.values, None)
        state = checked_update(table, Operation.SET_STATE, keys, chunk.state[part])
        return Batch(update.keys, update.values, state.values)

    def fault(part: slice | int) -> str:
        try:
            batch(part)
        except InvalidArgument as error:
            return str(error).removeprefix(f"{table}: ").replace("keys is", "the key is")
        return ""

    try:
        return batch(slice(None))
    except InvalidArgument:
        rows = range(len(chunk.rows))
        row = bisect_left(rows, True, key=lambda last: bool(fault(slice(last + 1))))
        place = f"row {start + row}" if chunk.lines is None else f"line {chunk.lines[row]}"
        raise InvalidArgument(f"{place}: {fault(row)}") from None
