"""A block's columns as keys and matrices. A cell is never guessed at: it is exact, or refused."""

import re
from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedserve import hash_keys
from embedserve.core.dtypes import Array, Keys, Mask
from embedserve.formats.cells import GROUPED, LOST_CELL, NUMBER, PADDING, elements
from embedserve.formats.source import Field, Reading

NO_KEYS_ADVICE = "; name the ids with --keys, or give --no-keys if there are none"

# Integers that went through a float and kept every digit: pandas' "7.0", and numpy.savetxt's.
_WHOLE_FLOAT = r"^-?(\d+[.,]0+|\d\.\d{16,}e\+\d+)$"
_MAYBE_THOUSANDS = r"^[-+]?[1-9]\d{0,2}(,\d{3})+$"
_SPREADSHEET_FLOAT = re.compile(r"[-+]?(\d([.,]\d+)?e\+?\d+|\d{16,}[.,]0+)", re.IGNORECASE)
_UNGROUP = "save it without thousands separators, or in brackets if it is a vector"
_EXACT_BELOW = 2**53


class BadCell(Exception):
    """A fault in one row of a block. `column` counts among the columns that were passed."""

    def __init__(self, row: int, cause: str, column: int = 0) -> None:
        super().__init__(cause)
        self.row, self.column = row, column


class Ids(NamedTuple):
    keys: Keys  # of the rows that are kept
    texts: list[str] | None = None  # as written, where hashed or padded with zeros; else ""
    kept: Mask | None = None  # None where all are


def read_keys(column: Any, reading: Reading, *, is_padded: bool = False) -> Ids:
    """`is_padded` says that the format cannot tell an id's own outer spaces from padding."""
    cells = _as_arrow(column)
    refuse_rows(cells.is_null(), lambda _: "the key is missing")
    if pa.types.is_floating(cells.type):
        cells = pa.array(_whole(np.asarray(cells)))
    if pa.types.is_integer(cells.type) and not reading.hash_keys:
        return Ids(np.asarray(cells))
    cells = cells.cast(pa.string())
    if reading.hash_keys:
        texts = cells.to_pylist()
        for row, text in enumerate(texts):
            if fault := _id_fault(text, is_padded):
                raise BadCell(row, fault)
        return Ids(hash_keys(texts), texts)
    kept = None
    if reading.skip_text_keys:
        kept = np.array([not _is_word(cell) for cell in cells.to_pylist()], bool)
        cells = pc.if_else(kept, cells, "0")
    keys = _parse(cells, _as_integers, lambda cell: _key_fault(cell, cells))
    if kept is not None:
        keys, cells = keys[kept], cells.filter(kept)
    # "007" and "7" are two ids with one key.
    is_zero_led = pc.match_substring_regex(cells, r"^\W*0\d")
    texts = pc.if_else(is_zero_led, cells, "").to_pylist() if is_zero_led.true_count else None
    return Ids(keys, texts and [text.strip(PADDING) for text in texts], kept)


class Values:
    """Reads a file's elements. The first decimal mark that is beyond doubt holds for them all."""

    def __init__(self, decimal_comma: bool) -> None:
        self._mark = "," if decimal_comma else None

    def matrix(self, columns: Sequence[Any], fields: Sequence[Field], dtype: str) -> Array:
        """The columns side by side, as (rows, dim). Only text is converted towards `dtype`."""
        if len(fields) > 1 and all(each.element == "text" and not each.shape for each in fields):
            # One call for all columns, since a row may have thousands.
            count = len(columns[0])
            try:
                joined = self._parse(pa.concat_arrays(list(map(_as_text, columns))), dtype)
            except BadCell as bad:
                raise BadCell(bad.row % count, str(bad), bad.row // count) from None
            return np.ascontiguousarray(joined.reshape(-1, count).T)
        parts = []
        for position, (column, field) in enumerate(zip(columns, fields, strict=True)):
            try:
                parts.append(self._part(column, field, dtype))
            except BadCell as bad:
                raise BadCell(bad.row, str(bad), position) from None
        return parts[0] if len(parts) == 1 else np.hstack(parts)

    def _part(self, column: Any, field: Field, dtype: str) -> Array:
        width = field.width
        if field.element != "text" and not isinstance(column, pa.Array):
            return np.asarray(column).reshape(-1, width)
        column = _as_arrow(column)
        refuse_rows(column.is_null(), lambda _: f"{field.name!r} is null")
        if field.shape:
            is_text = field.element == "text"
            lengths, column = _split(column) if is_text else _flatten(column)
            refuse_rows(
                lengths != width, lambda i: f"{field.name!r} has {lengths[i]} elements, not {width}"
            )
        try:
            refuse_rows(column.is_null(), lambda _: f"{field.name!r} has a null element")
            numbers = self._parse(_as_text(column), dtype) if field.element == "text" else column
        except BadCell as bad:
            raise BadCell(bad.row // width, str(bad)) from None
        return np.asarray(numbers).reshape(-1, width)

    def _parse(self, cells: pa.Array, dtype: str) -> Array:
        if dtype == "int32":
            return _parse(cells, _as_signed, lambda cell: _value_fault(cell, "an integer"))
        self._mark = self._mark or _decimal_mark(cells)
        if self._mark != ",":
            return _parse(cells, _as_floats, lambda cell: _value_fault(cell, "a number like 1.5"))
        return _parse(cells, _as_comma_floats, lambda cell: _value_fault(cell, "a number like 1,5"))


def refuse_rows(bad_rows: Any, cause: Callable[[int], str]) -> None:
    if (mask := np.asarray(bad_rows)).any():
        row = int(mask.argmax())
        raise BadCell(row, cause(row))


def _as_arrow(column: Any) -> pa.Array:
    return column if isinstance(column, pa.Array) else pa.array(np.asarray(column).ravel())


def _as_text(column: Any) -> pa.Array:
    column = _as_arrow(column)
    column = column if column.type == pa.string() else column.cast(pa.string())
    return column.fill_null("") if column.null_count else column


def _flatten(lists: pa.Array) -> tuple[Array, pa.Array]:
    return np.asarray(pc.list_value_length(lists)), lists.flatten()


def _split(cells: pa.Array) -> tuple[Array, pa.Array]:
    # Arrow splits the two usual spellings several times as fast as `elements` does.
    for separator in (",", " "):
        numbers = rf"[-+\d.e]*\d[-+\d.e]*({separator}[-+\d.e]*\d[-+\d.e]*)+"
        tight = pc.replace_substring(cells, ", ", ",") if separator == "," else cells
        if not pc.match_substring_regex(tight, rf"^(\[{numbers}\]|{numbers})$").false_count:
            return _flatten(pc.split_pattern(pc.ascii_trim(tight, "[]"), separator))
    texts = cells.to_pylist()
    for row, text in enumerate(texts):
        if "..." in text or "tensor(" in text:
            lost = "elements" if "..." in text else "digits"
            raise BadCell(
                row, f"{text!r:.60} was printed with {lost} left out; save each vector's .tolist()"
            )
    vectors = [elements(text) for text in texts]
    flat = pa.array(list(chain.from_iterable(vectors)), pa.string())
    return np.array([len(vector) for vector in vectors]), flat


def _whole(floats: Array) -> Keys:
    """Below this bound, no other integer can have been rounded to the float."""
    bound = 2.0 ** (np.finfo(floats.dtype).nmant + 1)
    refuse_rows(np.isnan(floats), lambda _: "the key is missing")
    refuse_rows(
        abs(floats) >= bound,
        lambda i: (
            f"the key {floats[i]} is a {floats.dtype}, which loses digits at that size; "
            "save the keys from their source again, as integers"
        ),
    )
    refuse_rows(floats % 1 != 0, lambda i: f"the key {floats[i]} is not an integer{NO_KEYS_ADVICE}")
    return floats.astype(np.int64)


def _parse(
    cells: pa.Array, convert: Callable[[pa.Array], Array], fault: Callable[[str], str]
) -> Array:
    def fails(some: pa.Array) -> bool:
        try:
            convert(some)
        except ValueError:
            return True
        return False

    try:
        return convert(cells)
    except ValueError:
        tidy = pc.replace_substring(pc.utf8_trim(cells, PADDING + "\n"), "\N{MINUS SIGN}", "-")
    try:
        return convert(tidy)
    except ValueError:
        position = bisect_left(range(len(tidy)), True, key=lambda last: fails(tidy[: last + 1]))
        raise BadCell(position, fault(tidy[position].as_py())) from None


def _as_floats(cells: pa.Array) -> Array:
    return np.asarray(pc.cast(cells, pa.float32()))


def _as_comma_floats(cells: pa.Array) -> Array:
    if pc.match_substring(cells, ".").true_count:
        raise ValueError("a point among decimal commas")
    return _as_floats(pc.replace_substring(cells, ",", "."))


def _as_signed(cells: pa.Array) -> Array:
    numbers = _as_integers(cells)
    if (numbers < 0).sum() > pc.starts_with(cells, "-").true_count:
        raise ValueError("beyond int64")
    return numbers


def _as_integers(cells: pa.Array) -> Keys:
    """Signed and unsigned spellings may mix, though no one integer type holds both."""
    try:
        return np.asarray(pc.cast(cells, pa.int64()))
    except ValueError:
        cells = pc.replace_substring_regex(cells, r"^\+(\d)", r"\1")
    is_float = np.asarray(pc.match_substring_regex(cells, _WHOLE_FLOAT))
    is_signed = np.asarray(pc.starts_with(cells, "-")) & ~is_float
    is_unsigned = ~is_float & ~is_signed
    floats = np.asarray(pc.replace_substring(cells.filter(is_float), ",", ".").cast(pa.float64()))
    # "1,000" and "1.000" may well be a thousand.
    grouped = pc.match_substring_regex(cells, r"^-?[1-9]\d{0,2}[.,]000$")
    if grouped.true_count or (abs(floats) >= _EXACT_BELOW).any() or (floats % 1).any():
        raise ValueError("not an exact integer")
    numbers = np.empty(len(cells), np.int64)
    numbers[is_float] = floats
    numbers[is_signed] = cells.filter(is_signed).cast(pa.int64())
    numbers[is_unsigned] = np.asarray(cells.filter(is_unsigned).cast(pa.uint64())).view(np.int64)
    return numbers


def _decimal_mark(cells: pa.Array) -> str | None:
    commas, points = pc.match_substring(cells, ","), pc.match_substring(cells, ".")
    if commas.true_count <= points.true_count:
        return "." if points.true_count else None
    with_commas = pc.utf8_trim(cells.filter(commas), PADDING)
    if pc.match_substring_regex(with_commas, _MAYBE_THOUSANDS).false_count:
        return ","
    raise BadCell(
        pc.index(commas, True).as_py(),
        f"the comma in {with_commas[0].as_py()!r:.60} may mark decimals or thousands; "
        "give --decimal-comma, or save without thousands separators",
    )


def _is_word(cell: str) -> bool:
    """Neither a number nor what is left of one, so that skipping words loses no damaged key."""
    cell = cell.strip(PADDING)
    return bool(cell) and not any(each.fullmatch(cell) for each in (NUMBER, GROUPED, LOST_CELL))


def _id_fault(text: str, is_padded: bool) -> str:
    if not text or (is_padded and LOST_CELL.fullmatch(text)):
        return f"the key is missing{text and f': the cell holds {text}'}"
    if "\N{REPLACEMENT CHARACTER}" in text and is_padded:
        return f"the id {text!r:.60} is not valid UTF-8; save the file as UTF-8"
    if is_padded and text != text.strip(" \t"):
        return (
            f"the id {text!r:.60} has outer spaces, which may be padding; remove them, "
            "or save as Parquet to keep them"
        )
    return ""


def _key_fault(cell: str, cells: pa.Array) -> str:
    key = f"the key {cell!r:.60}"
    if not cell:
        return "the key is missing"
    if LOST_CELL.fullmatch(cell):
        return f"{key} is a spreadsheet's error; mend the cell"
    if re.fullmatch(r"[-+]?[0-9]+", cell):
        return f"{key} does not fit in 64 bits; give --hash-keys to hash every id as text"
    if _SPREADSHEET_FLOAT.fullmatch(cell):
        return (
            f"{key} went through a float, as in a spreadsheet, and may have lost digits; "
            "save the keys from their source again, as text"
        )
    is_among_integers = 2 * pc.utf8_is_decimal(cells).true_count >= len(cells)
    may_be_element = not is_among_integers and re.fullmatch(r"-?\d\.(?!000)\d+", cell)
    if GROUPED.fullmatch(cell) and not may_be_element:
        return f"{key} is not a plain integer; save it without thousands separators or decimals"
    if NUMBER.fullmatch(cell):
        return f"{key} is not an integer" + ("" if is_among_integers else NO_KEYS_ADVICE)
    if is_among_integers:
        return (
            f"{key} is text among integers; give --skip-text-keys to leave such rows out, "
            "or --hash-keys to hash every id as text"
        )
    return f"{key} is text; give --hash-keys to make 64-bit keys of the ids"


def _value_fault(cell: str, expected: str) -> str:
    if GROUPED.fullmatch(cell) and not NUMBER.fullmatch(cell):
        return f"{cell!r:.60} is not {expected}; {_UNGROUP}"
    return f"{cell!r:.60} is not {expected}" if cell else "a value is missing"
