"""Works out a text file's separator, header and columns from its first lines."""

import csv
import re
from dataclasses import dataclass

from embedserve import InvalidArgument
from embedserve.formats.names import Columns, choose_columns, key_name
from embedserve.formats.numerals import NUMBER, PADDING
from embedserve.formats.source import Reading
from embedserve.formats.text_lines import Lines

SPACES = " "  # any run of blanks
# pandas saves a column of vectors as lists: 7,"[0.5, 1.5]".
LIST_PUNCTUATION = r'[\s,;|"\[\]]+'

_SEPARATORS = ("\t", ";", "|", ",", SPACES)
_LOST_CELL = re.compile(r"#N/A|#NAME\?|#[A-Z/0]+!")  # a spreadsheet's errors
_SAMPLE_LINES = 32
_SAMPLE_CHARACTERS = 2000  # of each, to choose the separator


@dataclass(frozen=True)
class Layout:
    separator: str
    has_lists: bool
    width: int
    width_line: int  # the line that set it
    columns: Columns
    first_line: int  # of rows
    header: str | None  # comes again where files were joined
    promised_rows: int | None  # by word2vec's count line


def find_layout(lines: Lines, reading: Reading) -> Layout:
    texts: list[str] = lines.text[:_SAMPLE_LINES].to_pylist()
    numbers: list[int] = lines.numbers[:_SAMPLE_LINES].tolist()
    separator = max(_SEPARATORS, key=lambda each: _fit(texts, each))
    has_lists = any(re.search(r'\[.*\d.*\]"?$', text) for text in texts[-1:])
    table = [_cells(text, separator) for text in texts]
    if has_lists:
        table = [re.sub(LIST_PUNCTUATION, " ", text).split() for text in texts]

    promised = None if has_lists else _promised_rows(table, separator, numbers[0], reading)
    first = 1 if promised is not None else _first_row(table, numbers, reading)
    above = range(0 if promised is None else 1, first)
    width = len(table[first]) if first < len(table) else None
    # Titles come before the header, and perhaps units after it.
    heading = max(above, key=lambda i: (len(table[i]) == width, len(table[i])), default=None)
    names = None
    if heading is not None and has_lists and width:
        names = _list_names(texts[heading], width)
    elif heading is not None and len(table[heading]) > 1:
        names = table[heading]
        names = ["", *names] if len(names) + 1 == width else names  # R leaves row names unnamed
    if width is None and not (names and key_name(names, reading)):
        raise InvalidArgument(f"line {numbers[0]}: found no rows of numbers in {texts[0]!r:.80}")

    width_line = numbers[heading if names and heading is not None else first]
    names = names or [f"column {i + 1}" for i in range(width or 0)]
    try:
        columns = choose_columns(names, reading, first_is_key=True)
    except InvalidArgument as error:
        raise InvalidArgument(f"line {width_line}: {error}") from None
    first_line = numbers[first] if width else numbers[-1] + 1
    header = None if heading is None or _is_row(table[heading]) else texts[heading]
    separator = SPACES if has_lists else separator
    return Layout(
        separator, has_lists, len(names), width_line, columns, first_line, header, promised
    )


def _cells(text: str, separator: str) -> list[str]:
    if separator == SPACES:
        text = " ".join(text.split())
    cells = next(csv.reader([text.rstrip(separator + " ")], delimiter=separator), [])
    return [cell.strip(PADDING) for cell in cells]


def _fit(texts: list[str], separator: str) -> tuple[int, int]:
    """The right separator lays the most numbers bare. Without any, it makes the most cells."""
    cells = [cell for text in texts for cell in _cells(text[:_SAMPLE_CHARACTERS], separator)]
    numbers = sum(bool(NUMBER.fullmatch(cell)) for cell in cells)
    return numbers, 0 if numbers else len(cells)


def _promised_rows(
    table: list[list[str]], separator: str, line: int, reading: Reading
) -> int | None:
    """word2vec starts with the number of rows and their dim."""
    if separator not in (SPACES, "\t") or reading.header is False or len(table) < 2:
        return None
    if len(table[0]) != 2 or not all(cell.isdecimal() for cell in table[0]):
        return None
    count, dim = map(int, table[0])
    if len(table[1]) != dim + 1:
        return None
    if dim == 1 and reading.header is None:
        raise _ambiguous(line, "word2vec's count line")
    return count


def _first_row(table: list[list[str]], numbers: list[int], reading: Reading) -> int:
    if reading.header is not None:
        return int(reading.header)
    first = next((i for i, cells in enumerate(table) if _is_row(cells)), len(table))
    for i in range(1, first):
        # Under a header, ",0,1" is a row without its key, not a second header.
        is_headed = any(len(above) == len(table[i]) > 1 for above in table[:i])
        if is_headed and all(NUMBER.fullmatch(cell) for cell in table[i][1:]):
            return i
    is_count = len(table) > 1 and len(table[0]) > 2 and _counts_from(0, table[0])
    if is_count and not all(cell.lstrip("-").isdecimal() for cell in table[1]):
        raise _ambiguous(numbers[0], "the numbers of the columns")
    return first


def _is_row(cells: list[str]) -> bool:
    """A damaged row must count too, or it would be passed over as a title."""
    if not cells or NUMBER.fullmatch(cells[0]) or _LOST_CELL.fullmatch(cells[0]):
        return bool(cells)
    numbers = [cell for cell in cells if NUMBER.fullmatch(cell)]
    if numbers and (_counts_from(0, numbers) or (len(numbers) > 1 and _counts_from(1, numbers))):
        return False  # "id,0,1,2"
    return 2 * len(numbers) >= len(cells)


def _counts_from(start: int, cells: list[str]) -> bool:
    return cells == [str(number) for number in range(start, start + len(cells))]


def _list_names(header: str, width: int) -> list[str]:
    """The last column is the list: each of its elements gets a name."""
    *names, last = max((_cells(header, separator) for separator in _SEPARATORS), key=len)
    return [*names, *(f"{last}{i}" for i in range(width - len(names)))]


def _ambiguous(line: int, other: str) -> InvalidArgument:
    return InvalidArgument(f"line {line} could be a row or {other}; give --header or --no-header")
