"""Works out a text file's separator, header and columns from its first lines."""

import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from embedserve import InvalidArgument
from embedserve.formats.cells import LOST_CELL, PADDING, is_number, is_vector, text_field
from embedserve.formats.names import is_id_name
from embedserve.formats.source import PANDAS_INDEX, Field, Reading
from embedserve.formats.text_records import SPACES, Dialect, Record, read_records

_SEPARATORS = ("\t", ";", "|", ",", SPACES)  # the earlier wins a tie
_SAMPLE_RECORDS = 32
_SAMPLE_CELLS = 64  # of each, to choose the separator
_COUNT_LINE = re.compile(r"\d+ \d+\s*")
_DECIMAL = re.compile(r"(?<![\w.])\d+\.\d+(?![.\d])")  # unlike "v1.2" and "12.03.2024"
_MISSING = re.compile(r"|n/?a|<na>|null|none|\\N|\[\]", re.IGNORECASE)
_QUOTED_CELL = re.compile(r'(^| )"[^"]+"( |$)| "\[')


@dataclass(frozen=True)
class Layout:
    dialect: Dialect
    fields: list[Field]
    width_line: int  # the line that set the number of cells
    first_line: int | None  # of rows, if there are any
    header: str | None  # comes again where files were joined
    promised_rows: int | None  # by word2vec's count line
    notes: list[str]


def find_layout(lines: list[str], reading: Reading, *, is_word2vec: bool) -> Layout:
    """`lines` start the file. `is_word2vec` says that its name promises a count line."""
    dialect = _dialect(lines, reading)
    everything = _sample(lines, dialect)
    if not everything:
        raise InvalidArgument("the file is empty")
    promised = _promised_rows(everything, dialect, reading, is_word2vec)
    if promised is not None:
        dialect = dialect._replace(has_quotes=False)
        count_line, *rows = _sample(lines, dialect)
        fields = _fields(["key", *(f"v{i}" for i in range(int(count_line.cells[1])))], rows)
        note = f"line {count_line.line} is word2vec's count line"
        return Layout(dialect, fields, 1, rows[0].line if rows else None, None, promised, [note])

    records = [record for record in everything if not is_comment(record, reading)]
    first = _first_row(records, reading)
    above, rows = records[:first], records[first:]
    width = min(len(rows[0].cells), max(len(_filled(row)) for row in rows)) if rows else 0
    # Titles come before the header, and perhaps units after it.
    header = max(above, key=lambda record: _heads(_filled(record), width), default=None)
    if header and reading.hash_keys and len(_filled(header)) == width:
        above, rows = records[: above.index(header) + 1], records[above.index(header) + 1 :]
    if header and len(_filled(header)) == 1 < width and not (width == 2 and _is_listed(rows[0])):
        header = None
    header = header or _commented_header(everything, rows, width)
    names = _names(header, rows, width) if header else [f"column {i + 1}" for i in range(width)]
    if not rows and not any(map(is_id_name, names)):
        start = everything[0]
        raise InvalidArgument(f"line {start.line}: found no rows of numbers in {start.text!r:.80}")

    notes = [f"line {header.line} is the header"] if header else []
    notes += [f"line {r.line} was passed over: {r.text!r:.60}" for r in above if r is not header]
    fields = _fields(names, rows)
    if above and reading.header is None:
        _refuse_damaged_row(header or above[0], width, reading)
    if not header and reading.keys == "column 2" and _counts_from(0, (r.cells[0] for r in rows)):
        fields[0] = fields[0]._replace(role="row numbers")  # pandas', before the ids
    repeated = header.text.rstrip() if header and not is_number(header.cells[0]) else None
    first_line = rows[0].line if rows else None
    return Layout(dialect, fields, (header or rows[0]).line, first_line, repeated, None, notes)


def is_comment(record: Record, reading: Reading) -> bool:
    """ "#tag" before numbers is an id, and "#7" is a row that was commented out."""
    if not record.text.lstrip(" ").startswith("#"):
        return False
    first, *rest = _filled(record)
    if LOST_CELL.fullmatch(first):
        return False
    is_row = bool(rest) and (all(map(is_number, rest)) or any(map(is_vector, rest)))
    if reading.hash_keys:
        return not is_row and not (re.match(r"#\w", first) and any(map(is_number, rest)))
    return not is_row or not first.strip("#") or is_number(first.lstrip("#"))


def _sample(lines: list[str], dialect: Dialect) -> list[Record]:
    records: list[Record] = []
    # The lines may end inside a cell. A real fault is met again when the file is read.
    with suppress(InvalidArgument):
        for record in islice(read_records(lines, dialect), 8 * _SAMPLE_RECORDS):
            records.append(record)
            if sum(not each.text.startswith("#") for each in records) == _SAMPLE_RECORDS:
                break
        return records
    # A stray quote in the first row must not hide the separator.
    return records if len(records) > 1 else _sample(lines, dialect._replace(has_quotes=False))


def _dialect(lines: list[str], reading: Reading) -> Dialect:
    dialects = {each: _dialect_with(each, lines) for each in _SEPARATORS}
    samples = {each: _sample(lines, dialect) for each, dialect in dialects.items()}
    fits = {each: _fit(sample) for each, sample in samples.items()}
    # Between tabs, spaces belong to the cells, unless they also part the key from the elements.
    is_counted = bool(lines and _COUNT_LINE.fullmatch(lines[0]))
    if fits["\t"][0] and not is_counted and not is_vector(samples["\t"][-1].cells[0]):
        del fits[SPACES]
    best = max(fits, key=fits.__getitem__)
    if not fits[best][0] and any(map(_is_listed, samples[","])):  # one quoted vector a line
        best = ","
    return dialects[best]._replace(is_strict=reading.hash_keys)


def _dialect_with(separator: str, lines: list[str]) -> Dialect:
    some = lines[:_SAMPLE_RECORDS]
    quoted = [line for line in some if '"' in line and not line.startswith("#")]
    has_quotes = separator != SPACES or any(map(_QUOTED_CELL.search, quoted))
    dialect = Dialect(separator, has_quotes, any(f'{separator} "' in line for line in quoted))
    starts = (cell.strip() for record in _sample(some, dialect) for cell in record.cells)
    is_split = any(re.fullmatch(r"\[+ *[-+]?\d[-+\d.eE ,]*", cell) for cell in starts)
    is_split = is_split or any(re.search(r"\d.\[ +-?\d[^\"]*$", line) for line in some)
    return dialect._replace(has_bare_lists=is_split)


def _fit(records: list[Record]) -> tuple[float, float]:
    """The right separator gives most lines one width, and leaves the least that is not numbers.

    Where it finds no numbers, as in a header alone, it makes the most cells.
    """
    widths: Counter[int] = Counter()
    unread = 0
    for record in records:
        cells = _filled(record)
        some = [*cells[:_SAMPLE_CELLS], *cells[_SAMPLE_CELLS:][-1:]]
        # Any separator makes one vector of the start of a line that it does not belong to.
        is_read = [is_number(cell) or is_vector(cell) for cell in some]
        if some and is_read[0] and not is_number(some[0]) and some[0][-1] not in "]})":
            is_read[0] = False
        widths[len(cells)] += len(cells) > 1 and (any(is_read) or is_vector(cells[0]))
        unread += sum(len(cell) for cell, read in zip(some, is_read, strict=True) if not read)
    if not widths.total():
        return 0, sum(len(_filled(record)) for record in records)
    ((width, _),) = widths.most_common(1)
    # Shares, since records that span lines make one sample longer than another.
    fitting = sum(width in (len(_filled(each)), len(each.cells)) for each in records)
    return fitting / len(records), -unread / sum(len(each.text) for each in records)


def _promised_rows(
    records: list[Record], dialect: Dialect, reading: Reading, is_word2vec: bool
) -> int | None:
    """word2vec starts with the number of rows and their dim."""
    cells = _filled(records[0])
    if dialect.separator not in (SPACES, "\t") or reading.header is False:
        return None
    if len(cells) != 2 or not all(cell.isdecimal() for cell in cells):
        return None
    count, dim = map(int, cells)
    if len(records) == 1:
        return count if is_word2vec and dim else None
    if all(len(_filled(record)) != dim + 1 for record in records[1:3]):
        return None
    if dim == 1 and reading.header is None and not is_word2vec:
        raise _ambiguous(records[0], "word2vec's count line")
    return count


def _first_row(records: list[Record], reading: Reading) -> int:
    if reading.header is False or not records:
        return 0
    table = [_filled(record) for record in records]
    for i, cells in enumerate(table):
        is_headed = any(len(above) == len(cells) > 1 for above in table[:i])
        numbers = [cell for cell in cells if is_number(cell)]
        if not is_headed and _counts(numbers, cells) and not _is_listed(records[i]):
            if reading.header or _names_columns(records[i:], numbers, reading):
                continue
            return i
        is_numbered = len(cells) > 1 and not cells[0] and "".join(cells).isdecimal()
        if is_numbered and not is_headed and reading.header is None:  # pandas' ",70,9,31"
            raise _ambiguous(records[i], "the numbers of the columns")
        if _is_row(records[i], len(table[-1])):
            return max(i, int(bool(reading.header)))
    return len(table)


def _counts(numbers: list[str], cells: list[str]) -> bool:
    """Whether the numbers could name columns, as in "id,0,1,2"."""
    if not numbers or (is_number(cells[0]) and cells[0] != "0"):
        return False
    return _counts_from(0, numbers) or (len(numbers) > 1 and _counts_from(1, numbers))


def _names_columns(records: list[Record], numbers: list[str], reading: Reading) -> bool:
    """Whether a line such as "item,0,1" or "0,1,2" is the header. In doubt, it refuses."""
    cells, following = _filled(records[0]), records[1:2]
    if numbers != cells and is_number(cells[0]):  # "0,1,item_id", or row 0 with a title
        return is_id_name(cells[-1]) or len(numbers) > 2
    if numbers != cells:
        is_named = not cells[0] or is_id_name(cells[0])
        has_decimals = any("." in record.text for record in following)
        if is_named or not reading.hash_keys or (len(numbers) > 2 and has_decimals):
            return True
    elif not following:
        return False
    elif _is_listed(following[0]) or len(_filled(following[0])) == len(cells) + 1:
        return True
    else:
        is_keyed = not reading.no_keys and following[0].cells[0].strip(" -").isdecimal()
        # Our own export to .txt may start with "0 1 2", and has no header.
        if is_keyed and (len(cells) < 3 or records[0].text == " ".join(cells)):
            return False
    raise _ambiguous(records[0], "the numbers of the columns")


def _is_row(record: Record, width: int) -> bool:
    """A damaged row must count too, or it would be passed over as a title."""
    cells = _filled(record)
    if not cells or is_number(cells[0]) or LOST_CELL.fullmatch(cells[0]) or _is_listed(record):
        return bool(cells)
    numbers = sum(map(is_number, cells))
    return numbers > 0 and (len(cells) == width or 2 * numbers > len(cells))


def _heads(cells: list[str], width: int) -> tuple[bool, int, bool]:
    """How well a line would serve as the header."""
    return len(cells) == width, len(cells), any(map(is_id_name, cells))


def _refuse_damaged_row(record: Record, width: int, reading: Reading) -> None:
    """A first row without one sound number would pass for the header, or for a title."""
    first, *rest = [cell.strip(PADDING) for cell in record.cells]
    # With text ids, any first cell may be an id.
    is_lost = all(map(_MISSING.fullmatch, rest if reading.hash_keys else [first, *rest]))
    is_lost = is_lost and not is_id_name(first) and "sep=" not in first
    if is_lost or len(_DECIMAL.findall(record.text)) >= max(1, width // 2):
        raise InvalidArgument(
            f"line {record.line} could be a header or a damaged row: {record.text!r:.60}; "
            "mend it, or give --header"
        )


def _commented_header(records: list[Record], rows: list[Record], width: int) -> Record | None:
    """`numpy.savetxt` writes its header as a comment."""
    for record in [each for each in records if rows and each.line < rows[0].line][-1:]:
        first, *rest = _filled(record) or [""]
        names = [*filter(None, [first.lstrip("# ")]), *rest]
        is_named = any(map(is_id_name, names)) or all(name[-1:].isdecimal() for name in names)
        is_header = is_named and len(names) == width and not any(map(is_number, names))
        if first.startswith("#") and is_header:
            return record._replace(cells=names)
    return None


def _names(header: Record, rows: list[Record], width: int) -> list[str]:
    names = _filled(header)
    if len(names) + 1 != width:
        return names
    if len(header.cells) == len(rows[0].cells) == width and not header.cells[-1]:
        return [*names, ""]
    # R leaves the column of row names out of its header. Between spaces, pandas' is an indent.
    is_indented = header.text.startswith(" ") and not rows[0].text.startswith(" ")
    is_numbered = _counts_from(1, (row.cells[0] for row in rows))
    return ["", *names] if is_indented or is_numbered or not any(map(is_id_name, names)) else names


def _fields(names: list[str], rows: list[Record]) -> list[Field]:
    fields = []
    for i, name in enumerate(names):
        cells = [row.cells[i] for row in rows if i < len(row.cells)]
        name = name or f"Unnamed: {i}" + ".1" * (f"Unnamed: {i}" in names)  # as pandas calls it
        field = text_field(name, cells) if rows else Field(name, "float", "text")
        if PANDAS_INDEX.fullmatch(name):
            field = field._replace(
                role="row numbers" if _counts_from(0, cells) else "unnamed index"
            )
        fields.append(field)
    return fields


def _filled(record: Record) -> list[str]:
    """The cells without their padding, and without the empty ones at the end."""
    cells = [cell.strip(PADDING) for cell in record.cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _is_listed(record: Record) -> bool:
    return any(map(is_vector, record.cells[:_SAMPLE_CELLS]))


def _counts_from(start: int, cells: Iterable[str]) -> bool:
    return all(cell.strip(PADDING) == str(number) for number, cell in enumerate(cells, start))


def _ambiguous(record: Record, other: str) -> InvalidArgument:
    return InvalidArgument(
        f"line {record.line} could be a row or {other}; give --header or --no-header"
    )
