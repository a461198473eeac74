"""The files of one import, read as one stream of checked batches."""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import TypeAlias

import numpy as np

from embedserve import InvalidArgument, TableDefinition
from embedserve.core.dtypes import Array, Keys
from embedserve.core.updates import Operation, checked_update
from embedserve.formats.doubts import check_for_other_ids, check_repeats, key_may_name_groups
from embedserve.formats.files import Chunk, File, KeyFile, keep_rows
from embedserve.formats.non_finite import finite_stand_ins
from embedserve.formats.parts import find_parts, natural_order
from embedserve.formats.repeats import RepeatFinder
from embedserve.formats.source import Reading, listed, naming
from embedserve.formats.summary import FileSummary, including, summarize

Batch: TypeAlias = tuple[Keys, Array, Array | None]  # (n,) keys, (n, dim) rows, and their state


class Inputs:
    """Opens the files, and settles where the keys of each come from."""

    def __init__(self, paths: list[Path], reading: Reading) -> None:
        self._reading = reading
        key_path = Path(reading.keys) if reading.keys and Path(reading.keys).is_file() else None
        opened: list[File] = []
        self._empty: list[Path] = []
        for part in find_parts(paths):
            # Spark writes a part for each task, also for one that had no rows.
            if part.name.startswith("part-") and part.is_file() and not part.stat().st_size:
                self._empty.append(part)
            elif key_path is None or part.resolve() != key_path.resolve():
                opened.append(File(part, reading))
        if not opened:
            raise InvalidArgument("there is no file with rows to import")
        if key_path and any(field.name == reading.keys for field in opened[0].source.fields):
            key_path = None
        self._key_file = KeyFile(key_path, reading) if key_path else None
        self.files = [file for file in opened if not file.source.is_empty] or opened[:1]
        self._empty += [f.path for f in opened if f.source.is_empty and f is not self.files[0]]
        for file in opened:
            _refuse_lone_ids(file, len(opened))
        for file in self.files:
            file.choose(has_key_file=key_path is not None)
        self._check_keyless(is_listed=not any(path.is_dir() for path in paths))

    def check(self, table: TableDefinition, advance: Callable[[float], None]) -> list[FileSummary]:
        """Read everything once, and say what an import would take from each file."""
        for file in self.files:
            file.check_fits(table)
        key_path = self._key_file.path if self._key_file else None
        summaries = {file: summarize(file, table, key_path) for file in self.files}
        # Keys that are stored as integers, and beyond doubt, need no room for this search.
        holders = [self._key_file] if self._key_file else self.files
        is_searched = any(each.has_text_keys for each in holders)
        is_searched = is_searched or self._reading.hash_keys or key_may_name_groups(self.files[0])
        with RepeatFinder() as finder:
            for file, chunk, keys in self._read(table, advance):
                if not summaries[file].rows:
                    with naming(file.path):
                        file.source.notes.extend(check_for_other_ids(file, chunk))
                summaries[file] = including(summaries[file], table, chunk._replace(keys=keys))
                if is_searched:
                    finder.add(keys, chunk.ids)
            repeats = finder.repeats()
        if repeats.collision is not None:
            raise self._collision(table, repeats.collision)
        check_repeats(self.files, repeats)
        if repeats.rows:
            note = f"rows that a later row with their key replaces, in all: {repeats.rows:,}"
            self.files[-1].source.notes.append(note)
        return [
            # A reader may add to its notes as it reads.
            *(replace(s, notes=(*file.source.notes, *s.notes)) for file, s in summaries.items()),
            *(FileSummary(str(path), 0) for path in self._empty),
        ]

    def batches(self, table: TableDefinition, advance: Callable[[float], None]) -> Iterator[Batch]:
        return ((keys, chunk.rows, chunk.state) for _, chunk, keys in self._read(table, advance))

    def _read(
        self, table: TableDefinition, advance: Callable[[float], None]
    ) -> Iterator[tuple[File, Chunk, Keys]]:
        """Rows without keys are numbered from 0, and on from one file to the next."""
        total_bytes, done_bytes, next_key = sum(file.size_bytes for file in self.files), 0, 0
        given = _GivenKeys(self._key_file) if self._key_file else None
        for file in self.files:
            for chunk in file.chunks(table.dtype):
                if given:
                    chunk = given.attach(chunk)
                elif chunk.keys is None:
                    chunk = chunk._replace(keys=np.arange(len(chunk.rows)) + next_key)
                    next_key += len(chunk.rows)
                with naming(file.path):
                    keys = _checked_keys(table, chunk, file)
                yield file, chunk, keys
                advance((done_bytes + chunk.done * file.size_bytes) / total_bytes)
            done_bytes += file.size_bytes
        if given:
            given.check_used_up()
        for each in filter(None, [*self.files, self._key_file]):
            each.check_unchanged()

    def _check_keyless(self, *, is_listed: bool) -> None:
        """Where keys go by position, the order of the files decides which row gets which."""
        paths = [file.path for file in self.files if file.selection.key is None]
        if paths and self._reading.hash_keys and not self._key_file:
            raise InvalidArgument(f"{paths[0]}: it has no ids to hash; name their file with --keys")
        if len(paths) < 2 or self._reading.no_keys:
            return
        in_order = sorted(paths, key=natural_order)
        is_series = len({re.sub(r"\d+", "0", str(path)) for path in paths}) == 1
        if is_listed and is_series and paths != in_order and paths == sorted(paths):
            raise InvalidArgument(
                "the rows are keyed by position, and the files are in a shell's order, not in that "
                f"of their numbers; list them as {listed(map(str, in_order))}, or give --no-keys "
                "to number the rows in the order given"
            )
        if not is_listed and not self._key_file:
            raise InvalidArgument(
                "the parts have no keys; give --no-keys to number their rows from 0, "
                f"in the order {listed(path.name for path in paths)}"
            )

    def _collision(self, table: TableDefinition, key: int) -> InvalidArgument:
        ids = dict.fromkeys(
            (chunk.ids and chunk.ids[row]) or str(key)
            for _, chunk, keys in self._read(table, lambda _: None)
            for row in np.flatnonzero(keys == key)
        )
        if self._reading.hash_keys:
            return InvalidArgument(f"the ids {listed(ids)} hash to the same key, {key}; rename one")
        return InvalidArgument(
            f"the ids {listed(ids)} are the same integer; give --hash-keys to keep them apart, "
            "or write them alike if they are one id"
        )


class _GivenKeys:
    """Hands a key file's ids out to chunks of any size."""

    def __init__(self, file: KeyFile) -> None:
        self._file, self._used = file, 0
        self._entries = file.ids()

    def attach(self, chunk: Chunk) -> Chunk:
        entries = list(islice(self._entries, len(chunk.places)))
        self._used += len(entries)
        if len(entries) < len(chunk.places):
            raise InvalidArgument(
                f"{self._file.path}: it has {self._used:,} ids, and there are more rows"
            )
        keys = np.array([key for key, _ in entries if key is not None], np.int64)
        ids = [text for key, text in entries if key is not None]
        kept = np.array([key is not None for key, _ in entries])
        return keep_rows(chunk._replace(keys=keys, ids=ids), kept)

    def check_used_up(self) -> None:
        if extra := sum(1 for _ in self._entries):
            file = self._file
            may_be_headed = extra == 1 and file.format == "csv" and not file.reading.header
            raise InvalidArgument(
                f"{file.path}: it has {self._used + extra:,} ids for {self._used:,} rows"
                + ("; if its first line is a header, give --header" if may_be_headed else "")
            )


def _refuse_lone_ids(file: File, file_count: int) -> None:
    fields = file.source.fields
    if file_count > 1 and len(fields) == 1 and not fields[0].shape and fields[0].kind != "float":
        raise InvalidArgument(
            f"{file.path}: it has no rows; if it has the ids of the others, give --keys {file.path}"
        )


def _checked_keys(table: TableDefinition, chunk: Chunk, file: File) -> Keys:
    """The client's own checks, with a refusal traced to its line or row."""
    assert chunk.keys is not None
    keys, rows, state = chunk.keys, chunk.rows, chunk.state
    stand_ins = finite_stand_ins(rows) if file.reading.allow_non_finite else rows

    def check(part: slice | int) -> Keys:
        update = checked_update(table, Operation.SET, keys[part], stand_ins[part])
        if state is not None:
            checked_update(table, Operation.SET_STATE, keys[part], state[part])
        return update.keys

    def fault(part: slice | int) -> str:
        try:
            check(part)
        except InvalidArgument as error:
            return str(error).removeprefix(f"{table}: ").replace("keys is", "the key is")
        return ""

    try:
        return check(slice(None))
    except InvalidArgument:
        row = bisect_left(range(len(rows)), True, key=lambda last: bool(fault(slice(last + 1))))
    cause = fault(row)
    if cause.startswith("state values"):
        cause += "; give --no-state to import the rows without it"
    elif cause.startswith("values[") and not np.isfinite(stand_ins[row]).all():
        cause += "; give --allow-non-finite to import such rows as they are"
    raise InvalidArgument(f"{file.unit} {chunk.places[row]}: {cause}")
