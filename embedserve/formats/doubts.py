"""Checks the keys and rows that were chosen by name and type against the file's values."""

import shlex
from collections.abc import Sequence

import ml_dtypes
import numpy as np

from embedserve import InvalidArgument, hash_keys
from embedserve.core.dtypes import Array
from embedserve.formats.files import Chunk, File
from embedserve.formats.key_choice import several_keys
from embedserve.formats.names import is_attribute, is_id_name, is_measure, is_plain_id
from embedserve.formats.repeats import RepeatFinder, Repeats
from embedserve.formats.source import naming

# Times the largest element. Past the second, even repeats count: floats round large ids together.
_OUT_OF_SCALE, _FAR_OUT_OF_SCALE = 2, 100
_EXACT_IN_TEXT_UP_TO = 1e6  # `%g` prints six digits


def check_for_other_ids(file: File, chunk: Chunk) -> list[str]:
    """Look in the file's first `chunk` for floats that may really be the ids.

    It raises if such a column stands out from the elements. If it merely holds whole numbers, it
    returns a note.
    """
    fields, key, rows = file.source.fields, file.selection.key, chunk.rows.astype(np.float64)
    is_named = key is not None and (is_id_name(fields[key].name) or fields[key].role == "index")
    if is_named or not file.is_key_guessed or len(rows) < 2:
        return []
    taken = [] if key is None else [fields[key].name]
    is_whole = (np.trunc(rows) == rows).all(axis=0)
    for i in file.selection.spare:
        if fields[i].element in ("float32", "float64") and not is_attribute(fields[i]):
            values = np.asarray(next(file.source.blocks([i])).columns[0], np.float64)
            if _are_ids(values) and (not is_whole.all() or _are_out_of_scale(values, rows)):
                raise several_keys([*taken, fields[i].name])

    # pandas writes its row numbers before the ids, also without a header.
    is_counted = key is not None and bool(np.all(chunk.keys == np.arange(len(rows))))
    notes = []
    for end, name in _ends(file).items():
        if is_whole.all() or file.dim == 1:
            continue
        column, others = rows[:, end], np.delete(rows, end, axis=1)
        is_far_out = is_whole[end] and np.isfinite(column).all()
        is_far_out = is_far_out and _are_out_of_scale(column, others, _FAR_OUT_OF_SCALE)
        are_ids = _are_ids(column)
        if not (is_far_out or are_ids):
            continue
        stands_out = _are_out_of_scale(column, others)
        stands_out |= is_counted and end == 0 and is_whole.sum() == 1
        stands_out &= are_ids or _may_be_rounded(chunk.rows[:, end])
        if stands_out and file.dim > 2 and not file.source.is_keyed_first:
            raise several_keys([*taken, name])
        notes.append(
            f"{name!r} holds whole numbers; if those are the ids, give --keys {shlex.quote(name)}"
        )
    return notes


def key_may_name_groups(file: File) -> bool:
    """Whether the guessed key column may name groups of rows, as `shop_id` does."""
    key = file.selection.key
    if key is None or not file.is_key_guessed or is_plain_id(file.source.fields[key].name):
        return False
    field = file.source.fields[key]
    return bool(_rivals(file) or is_attribute(field) or field.role not in ("", "index"))


def check_repeats(files: Sequence[File], repeats: Repeats) -> None:
    """Keys may repeat, as in a log of updates, unless that shows them not to be the keys."""
    file = files[0]
    if not repeats.rows or file.selection.key is None or not key_may_name_groups(file):
        return
    key = file.source.fields[file.selection.key]
    distinct = [name for name in _rivals(file) if _is_distinct(files, name)]
    if key.role in ("row numbers", "unnamed index") and repeats.has_zero:
        cause = "starts at 0 again, as the index of joined frames does"
    elif distinct or is_attribute(key):
        cause = "repeats, as a group's id does"
    else:
        return
    raise InvalidArgument(
        f"{file.path}: {key.name!r} {cause}; {several_keys([key.name, *distinct])}"
    )


def check_not_quantized(file: File) -> None:
    """Quantized rows are bytes that mean nothing without their scales."""
    rows = file.row_fields[0]
    if rows.element not in ("int8", "uint8") or file.source.is_empty:
        return
    has_scales = any("scale" in field.name.lower() for field in file.source.fields)
    is_packed = rows.element == "uint8" and ("weight" in rows.name or _ends_in_scales(file))
    if has_scales or is_packed:
        raise InvalidArgument(
            f"{file.path}: {rows.name!r} holds {rows.element}, as quantized rows do, and their "
            "bytes are not their values; save the rows from before quantization, or give "
            "--dtype int32 to take each byte as a number"
        )


def _ends_in_scales(file: File) -> bool:
    """torch packs a float32 scale and offset after each row's bytes, which span 0 to 255."""
    for chunk in file.chunks("int32") if file.dim > 9 and len(file.row_fields) == 1 else ():
        scales = np.ascontiguousarray(chunk.rows[:, -8:-4]).view("<f4")
        is_spanning = chunk.rows[:, :-8].min(axis=1) == 0
        return bool(is_spanning.all() and (scales >= 0).all() and 1e-8 < scales.max() < 1e2)
    return False


def _ends(file: File) -> dict[int, str]:
    """The elements that `numpy.column_stack` may have made of ids, as `--keys` names them."""
    ends = (0, file.dim - 1)
    if not file.source.is_table:
        return {end: f"column {end + 1}" for end in ends}
    is_wide = len(file.row_fields) == file.dim
    return {end: file.row_fields[end].name for end in ends if is_wide}


def _are_ids(values: Array) -> bool:
    known = values[np.isfinite(values)]  # a missing id is what turns integers into floats
    return len(np.unique(known)) == len(known) > 1 and not (known % 1).any()


def _may_be_rounded(values: Array) -> bool:
    """Whether they are too large for their type, or for printed floats, to keep every digit."""
    if values.dtype.kind in "iub":
        return False
    exact_up_to = min(2.0 ** (ml_dtypes.finfo(values.dtype).nmant + 1), _EXACT_IN_TEXT_UP_TO)
    return bool(exact_up_to <= abs(values.astype(np.float64)).max())


def _are_out_of_scale(values: Array, rows: Array, factor: float = _OUT_OF_SCALE) -> bool:
    return bool(np.nanmax(abs(values)) > factor * abs(rows).max())


def _rivals(file: File) -> list[str]:
    spare = (file.source.fields[i] for i in file.selection.spare)
    return [
        field.name
        for field in spare
        if field.role != "row numbers" and not is_measure(field) and field.kind != "other"
    ]


def _is_distinct(files: Sequence[File], name: str) -> bool:
    with RepeatFinder() as finder:
        for file in files:
            wanted = [i for i, field in enumerate(file.source.fields) if field.name == name]
            with naming(file.path):
                for block in file.source.blocks(wanted[:1]) if wanted else ():
                    values = np.asarray(block.columns[0]).ravel()
                    keys = hash_keys(map(str, values))
                    is_float = file.source.fields[wanted[0]].kind == "float"
                    may_be_ids = not is_float or (values.dtype.kind == "f" and _are_ids(values))
                    if not may_be_ids or len(np.unique(keys)) < len(keys):
                        return False
                    finder.add(keys)
        return not finder.repeats().rows
