"""What an import took from a file, for the user to check."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from embedserve import TableDefinition
from embedserve.core.dtypes import Array
from embedserve.formats.source import Field, listed

if TYPE_CHECKING:  # it loads Arrow
    from embedserve.formats.files import Chunk, File

_NOT_FINITE = {math.inf: "Infinity", -math.inf: "-Infinity"}
_TOTALS = ("Total", "TOTAL", "Grand Total", "Sum")
_ROLES = {"": "", "partition": " (the folder's name)"}


@dataclass(frozen=True)
class FileSummary:
    """`keys_from` and `rows_from` are for people. `first_key` is text, as keys are in all JSON."""

    path: str
    rows: int
    skipped_rows: int = 0
    keys_from: str = ""
    rows_from: str = ""
    first_key: str | None = None
    first_id: str | None = None  # the text that it was made from, where that differs
    first_row: tuple[int | float | str, ...] = ()
    left_out: tuple[str, ...] = ()  # the names of the columns or arrays that were not taken
    notes: tuple[str, ...] = ()


def summarize(file: "File", table: TableDefinition, key_path: Path | None) -> FileSummary:
    """What is known before any row is read."""
    fields, (key, chosen, state, _) = file.source.fields, file.selection
    if key is not None:
        keys_from = repr(fields[key].name) + _ROLES.get(fields[key].role, " (the frame's index)")
    else:
        keys_from = str(key_path or "none in the file, so rows are numbered by position")
    elements = " and ".join(sorted({field.element for field in file.row_fields}))
    rows_from = f"{_span(file.row_fields)}, {file.dim} x {elements}"
    rows_from += f" stored as {table.dtype}" if elements != table.dtype else ""
    taken = {key, *chosen, *state}
    notes = _caveats(file, table)
    notes += [f"optimizer state from {_span([fields[i] for i in state])}"] if state else []
    return FileSummary(
        str(file.path),
        rows=0,
        keys_from=keys_from + (", hashed" if file.reading.hash_keys else ""),
        rows_from=rows_from,
        left_out=tuple(field.name for i, field in enumerate(fields) if i not in taken),
        notes=tuple(notes),
    )


def including(summary: FileSummary, table: TableDefinition, chunk: "Chunk") -> FileSummary:
    """The summary once a checked chunk has been added."""
    if not summary.rows and chunk.keys is not None and len(chunk.keys):
        summary = replace(
            summary,
            first_key=str(chunk.keys[0]),
            first_id=chunk.ids[0] or None if chunk.ids else None,
            first_row=tuple(printable(chunk.rows[0].astype(table.numpy_dtype))),
        )
    if chunk.done == 1 and chunk.ids and chunk.ids[-1] in _TOTALS:
        note = f"the last id is {chunk.ids[-1]!r}; if that is a row of totals, remove it"
        summary = replace(summary, notes=(*summary.notes, note))
    if table.padding_key is not None and chunk.keys is not None and table.padding_key in chunk.keys:
        note = f"the row of key {table.padding_key} is left out: that is the table's padding key"
        summary = replace(summary, notes=tuple(dict.fromkeys([*summary.notes, note])))
    rows, skipped = summary.rows + len(chunk.rows), summary.skipped_rows + chunk.skipped
    return replace(summary, rows=rows, skipped_rows=skipped)


def printable(row: Array) -> list[int | float | str]:
    """The fewest digits that give the same float32. JSON has no numbers for what overflowed."""
    if row.dtype.kind == "i":
        return list(row.tolist())
    numbers = map(float, row.astype(np.float32).astype(str))
    return [n if math.isfinite(n) else _NOT_FINITE.get(n, "NaN") for n in numbers]


def _caveats(file: "File", table: TableDefinition) -> list[str]:
    """Where the values may not be what the file's writer meant."""
    first = file.row_fields[0]
    if first.element in ("int8", "uint8", "int16", "uint16"):
        return [f"each {first.element} is taken as a number, not as part of a packed float"]
    if first.element == "bfloat16" and file.format in ("npy", "npz"):
        return ["NumPy's two opaque bytes are taken as bfloat16"]
    if all(field.kind == "integer" for field in file.row_fields) and table.dtype != "int32":
        return [f"{table.dtype} rounds large integers; a table of --dtype int32 keeps them"]
    return []


def _span(fields: Sequence[Field]) -> str:
    names = [field.name for field in fields]
    return f"{names[0]!r} to {names[-1]!r}" if len(names) > 4 else listed(names)
