"""Numbers from text, a column at a time. A cell is never guessed at: it is exact, or refused."""

import re
from bisect import bisect_left
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedserve.core.dtypes import Array, Keys

PADDING = " \t\"'\N{NO-BREAK SPACE}\N{ZERO WIDTH SPACE}\N{ZERO WIDTH NO-BREAK SPACE}"
NUMBER = re.compile(
    r"[-+\N{MINUS SIGN}]?((\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|nan|inf|infinity)", re.IGNORECASE
)

# Integers that went through a float and kept every digit: pandas' "7.0", and numpy.savetxt's.
_WHOLE_FLOAT = r"^-?(\d+[.,]0+|\d\.\d{16,}e\+\d+)$"
_MAYBE_THOUSANDS = r"^[-+]?[1-9]\d{0,2}(,\d{3})+$"
_EXACT_BELOW = 2**53


class BadCell(Exception):
    """Whoever catches this knows on which line or in which row `position` is."""

    def __init__(self, position: int, cause: str) -> None:
        super().__init__(cause)
        self.position = position


def parse_keys(cells: pa.Array) -> Keys:
    return _parse(cells, _as_integers, _key_fault)


class Values:
    """Parses a file's elements. The first decimal mark that is beyond doubt holds for them all."""

    def __init__(self, decimal_comma: bool) -> None:
        self._mark = "," if decimal_comma else None

    def parse(self, cells: pa.Array, dtype: str) -> Array:
        if dtype == "int32":
            return _parse(cells, _as_signed, lambda cell: _value_fault(cell, "an integer"))
        self._mark = self._mark or _decimal_mark(cells)
        if self._mark != ",":
            return _parse(cells, _as_floats, lambda cell: _value_fault(cell, "a number like 1.5"))
        return _parse(cells, _as_comma_floats, lambda cell: _value_fault(cell, "a number like 1,5"))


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
        tidy = pc.replace_substring(pc.utf8_trim(cells, PADDING), "\N{MINUS SIGN}", "-")
    try:
        return convert(tidy)
    except ValueError:
        position = bisect_left(range(len(tidy)), True, key=lambda last: fails(tidy[: last + 1]))
        raise BadCell(position, fault(tidy[position].as_py())) from None


def _as_floats(cells: pa.Array) -> Array:
    return np.asarray(pc.cast(cells, pa.float32()))


def _as_comma_floats(cells: pa.Array) -> Array:
    if _any(pc.match_substring(cells, ".")):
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
    if _any(grouped) or (abs(floats) >= _EXACT_BELOW).any() or (floats % 1).any():
        raise ValueError("not an exact integer")
    numbers = np.empty(len(cells), np.int64)
    numbers[is_float] = floats
    numbers[is_signed] = cells.filter(is_signed).cast(pa.int64())
    numbers[is_unsigned] = np.asarray(cells.filter(is_unsigned).cast(pa.uint64())).view(np.int64)
    return numbers


def _decimal_mark(cells: pa.Array) -> str | None:
    commas, points = pc.match_substring(cells, ","), pc.match_substring(cells, ".")
    if commas.true_count <= points.true_count:
        return "." if _any(points) else None
    with_commas = pc.utf8_trim(cells.filter(commas), PADDING)
    if pc.match_substring_regex(with_commas, _MAYBE_THOUSANDS).false_count:
        return ","
    raise BadCell(
        pc.index(commas, True).as_py(),
        f"the comma in {with_commas[0].as_py()!r:.60} may mark decimals or thousands; "
        "give --decimal-comma, or save without thousands separators",
    )


def _any(mask: pa.Array) -> bool:
    return bool(mask.true_count)


def _key_fault(cell: str) -> str:
    key = f"the key {cell!r:.60}"
    if not cell:
        return "the key is missing"
    if re.fullmatch(r"[-+]?\d+", cell):
        return f"{key} does not fit in 64 bits"
    if re.fullmatch(r"[-+]?(\d([.,]\d+)?e\+?\d+|\d{16,}[.,]0+)", cell, re.IGNORECASE):
        return (
            f"{key} went through a float, as in a spreadsheet, and may have lost digits; "
            "save the keys from their source again, as text"
        )
    if re.fullmatch(r"[-+]?[1-9]\d{0,2}([.,'\s]\d{3})+", cell):
        return f"{key} is not a plain integer; save it without thousands separators"
    if NUMBER.fullmatch(cell):
        return f"{key} is not an integer; if the file has no keys, give --no-keys"
    return f"{key} is not an integer; keys are 64-bit integers, so give words a number each first"


def _value_fault(cell: str, expected: str) -> str:
    return f"{cell!r:.60} is not {expected}" if cell else "a value is missing"
