"""Decides which fields of a file are the keys, the rows and the state, for every format.

With one reading, it takes that. With several, it refuses, lists them and names the flag.
"""

import re
import shlex
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from embedserve import InvalidArgument
from embedserve.formats.key_choice import fits, key_among_elements, key_of_vector, several_keys
from embedserve.formats.names import (
    POSITIONAL,
    family,
    in_order,
    is_attribute,
    is_id_name,
    names_of,
    position_of,
    rows_flag,
)
from embedserve.formats.source import Field, Reading, Source, listed

_STATE = re.compile(r"state_\d+", re.IGNORECASE)


class Selection(NamedTuple):
    """Positions among a file's fields."""

    key: int | None
    rows: list[int]
    state: list[int]
    spare: list[int]  # left out, though they have one value a row, as ids do


def select(source: Source, reading: Reading) -> Selection:
    fields = source.fields
    key = None if reading.keys is None else position_of(reading.keys, fields)
    is_open = key is None and not reading.no_keys
    free = [i for i in range(len(fields)) if i != key]
    state = [i for i in free if source.is_table and _STATE.fullmatch(fields[i].name)]
    free = sorted({*free} - {*state})
    rows = _vector(source, free) if reading.rows is None else _asked(reading.rows, source, free)
    if len(rows) == 1 and fields[rows[0]].shape:
        # Only in our own layout is a field called "state" an optimizer's.
        is_ours = fields[rows[0]].name in ("row", "rows")
        state = [i for i in free if is_ours and fields[i].name == "state" and fields[i].shape]
        if is_open:
            key = key_of_vector(source, rows[0], [i for i in free if i not in (*rows, *state)])
    else:
        scalars = [i for i in free if not fields[i].shape]
        plain = [i for i in scalars if not fields[i].role]
        numbered = family(fields, rows or plain)
        if is_open:
            key = key_among_elements(source, scalars, set(numbered or rows))
        rows = [i for i in rows if i != key] if rows else _elements(fields, key, plain, numbered)
    _check(fields, key, rows, state)
    spare = [i for i in sorted({*free} - {key, *rows, *state}) if fits(fields[i], fields[rows[0]])]
    if is_open and key is not None and reading.hash_keys and not source.is_empty:
        _check_hashed_key(fields, key, spare)
    return Selection(key, rows, [] if reading.no_state else in_order(fields, state), spare)


def advice_on_text(fields: Sequence[Field], rows: list[int], column: int) -> str:
    """For a bad cell in a column that may hold titles, and was never meant as numbers."""
    numeric, name = [i for i in rows if fields[i].kind != "text"], fields[column].name
    is_element = column in family(fields, rows) and not POSITIONAL.fullmatch(name)
    if column in numeric or not numeric or is_element:
        return ""
    return f"; to leave out the columns that hold no numbers, give {rows_flag(fields, numeric)}"


def _asked(wanted: str, source: Source, free: list[int]) -> list[int]:
    """What `--rows` means: one name, or else patterns and ranges with commas between them."""
    fields = source.fields
    names = [field.name for field in fields]
    if wanted in names or not source.is_table:
        return [position_of(wanted, fields)]
    found: list[int] = []
    for part in wanted.split(","):
        first, dots, last = part.partition("..")
        if dots:
            span = range(position_of(first, fields), position_of(last, fields) + 1)
            matches = [i for i in free if i in span]
        else:
            matches = [i for i in free if fnmatchcase(names[i], part) and not fields[i].role]
        found += in_order(fields, matches) or [position_of(part, fields)]
    return list(dict.fromkeys(found))


def _vector(source: Source, free: list[int]) -> list[int]:
    """The one field that holds whole rows, or none if each element has a column."""
    fields = source.fields
    vectors = [i for i in free if len(fields[i].shape) == 1 and fields[i].kind != "text"]
    vectors = (
        [i for i in vectors if fields[i].name in ("row", "rows")]
        or [i for i in vectors if not is_id_name(fields[i].name) or fields[i].kind == "float"]
        or vectors
    )
    if len(vectors) > 1:
        raise InvalidArgument(f"the rows could be {names_of(fields, vectors)}; choose with --rows")
    if not source.is_table and not vectors:
        shapes = listed(f"{field.name} {_shape(field)} of {field.element}" for field in fields)
        raise InvalidArgument(
            f"no array has the shape (rows, dim) and holds numbers; there are {shapes}; "
            "stack the vectors into one such array, and save their ids as another"
        )
    if source.is_table and vectors:
        vector = fields[vectors[0]]
        floats = [i for i in free if not fields[i].shape and fields[i].kind == "float"]
        is_doubtful = vector.kind != "float" or POSITIONAL.fullmatch(vector.name)
        if rivals := (floats if is_doubtful else family(fields, floats)):
            raise InvalidArgument(
                f"the rows could be {vector.name!r}, or the columns {names_of(fields, rivals)}; "
                f"give {rows_flag(fields, vectors)}, {rows_flag(fields, rivals)}, or for both "
                f"{rows_flag(fields, sorted(vectors + rivals))}"
            )
    return vectors


def _elements(
    fields: Sequence[Field], key: int | None, columns: list[int], numbered: list[int]
) -> list[int]:
    """The columns other than the key, if they are all of a kind."""
    rows = [i for i in columns if i != key]
    numbers = sorted(int(fields[i].name) for i in rows if fields[i].name.isdecimal())
    is_keyless = key is None or fields[key].role == "row numbers"
    if is_keyless and numbers[1:] and (numbers[0] > 1 or numbers[-1] - numbers[0] > len(numbers)):
        raise InvalidArgument(
            f"the columns {names_of(fields, rows)} may be ids, each over its vector; if so, save "
            f"the frame transposed, and else give {rows_flag(fields, rows)}"
        )
    strays = {i for i in rows if is_id_name(fields[i].name)} | ({*rows} - {*(numbered or rows)})
    attributes = {i for i in rows if is_attribute(fields[i])}
    if any(fields[i].kind == "float" for i in rows if i not in attributes):
        # Integers before the keys may be pandas' index, unless a header numbers them as elements.
        is_index = key and (not numbered or POSITIONAL.fullmatch(fields[key].name))
        doubtful = attributes | {i for i in rows if is_index and i < (key or 0)}
        strays |= {i for i in doubtful if fields[i].kind == "integer"}
    # Text under a name that sets it apart cannot be an element. Other text may be damaged numbers.
    words = {i for i in strays | attributes if fields[i].kind in ("text", "other")}
    rows = [i for i in rows if i not in words]
    if not rows:
        held = listed(f"{field.name} ({field.element})" for field in fields)
        raise InvalidArgument(f"no column holds the rows' elements; there are {held}")
    if (strays := strays - words) and len(strays) < len(rows):
        rest = [i for i in rows if i not in strays]
        raise InvalidArgument(
            f"the column {names_of(fields, sorted(strays))} is not named like the others; give "
            f"{rows_flag(fields, rest)} to leave it out, or {rows_flag(fields, rows)} to take it"
        )
    return in_order(fields, rows)


def _check(fields: Sequence[Field], key: int | None, rows: list[int], state: list[int]) -> None:
    if not rows:
        raise InvalidArgument("the same column cannot be both the keys and the rows")
    first = fields[rows[0]]
    for field in (fields[i] for i in rows + state):
        if field.length is not None and (len(field.shape) != 1 or field.length != first.length):
            count = "rows" if field is first else first.length
            raise InvalidArgument(
                f"{field.name!r} has shape {_shape(field)}; expected ({count}, dim)"
            )
        if field.kind == "other" or len(field.shape) > 1 or (field.kind == "text" and field.shape):
            raise InvalidArgument(
                f"{field.name!r} must be floats of 16 to 64 bits, or integers; got {field.element}"
            )
    if key is None:
        return
    ids = fields[key]
    if ids.kind == "other":
        raise InvalidArgument(
            f"the keys, {ids.name!r}, must be integers or text; got {ids.element}"
        )
    if not fits(ids, first):
        raise InvalidArgument(
            f"the keys, {ids.name!r}, have shape {_shape(ids)}, and {first.name!r} has "
            f"{_shape(first)}; save one id a row, or give --no-keys to number the rows from 0"
        )


def _check_hashed_key(fields: Sequence[Field], key: int, spare: list[int]) -> None:
    """With `--hash-keys` the ids are text, so refuse a numeric key if a text column could be."""
    name = fields[key].name
    if fields[key].kind == "float" or (fields[key].role == "row numbers" and not spare):
        raise InvalidArgument(
            f"{name!r} holds {fields[key].role or 'decimals'}; "
            f"if those are the ids, give --keys {shlex.quote(name)}"
        )
    texts = [i for i in spare if fields[i].kind == "text"]
    rivals = [i for i in texts if not (is_id_name(name) and is_attribute(fields[i]))]
    if fields[key].kind == "integer" and rivals:
        raise several_keys(fields[i].name for i in sorted([key, *rivals]))


def _shape(field: Field) -> tuple[int, ...]:
    return field.shape if field.length is None else (field.length, *field.shape)
