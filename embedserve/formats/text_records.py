"""A text file as records of cells. The `csv` module splits them, also where one spans lines."""

import csv
import gzip
import io
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple

from embedserve import InvalidArgument
from embedserve.core.limits import MIB

SPACES = " "  # as a separator: any run of spaces and tabs
LONGEST_RECORD = 4 * MIB  # characters: 85 a cell at the widest, with Adam's state

_GZIP_MAGIC = b"\x1f\x8b"
_BINARY_MAGIC = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1", b"\x93NUMPY", b"ARROW1", b"\x80")
# A spreadsheet saves an empty row as its separators. Ctrl-Z ended files in DOS.
_BLANK = re.compile('[ \t,;|"\x1a\n\N{NO-BREAK SPACE}]*')


class Dialect(NamedTuple):
    separator: str
    has_quotes: bool = True  # in word2vec's text, a quote is a word like any other
    is_padded: bool = False  # spaces come between a separator and a quote
    is_strict: bool = False  # nothing may follow a closing quote
    has_bare_lists: bool = False  # a list's brackets stand in for quotes


class Record(NamedTuple):
    line: int  # where it starts
    cells: list[str]
    text: str


@contextmanager
def open_bytes(path: Path) -> Iterator[tuple[io.BufferedReader | gzip.GzipFile, IO[bytes]]]:
    """The file's content, unpacked if need be, and the file itself, which tells the progress."""
    with path.open("rb") as raw:
        yield gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(_GZIP_MAGIC) else raw, raw


def read_lines(file: io.BufferedReader | gzip.GzipFile) -> Iterator[str]:
    start = file.peek(8)
    if start.startswith(_BINARY_MAGIC):
        raise InvalidArgument("this is not text; save a spreadsheet as CSV, or give --format")
    # A byte that is not UTF-8 does no harm in a title, and is refused in a number or an id.
    with io.TextIOWrapper(file, json.detect_encoding(start), errors="replace") as stream:
        while line := stream.readline(LONGEST_RECORD):
            if len(line) == LONGEST_RECORD:
                raise InvalidArgument(f"a line is too long to be a row: {line!r:.60}")
            yield line.removeprefix("\N{ZERO WIDTH NO-BREAK SPACE}")  # where files were joined


def read_records(lines: Iterable[str], dialect: Dialect, width: int = 0) -> Iterator[Record]:
    """Blank lines are left out. One that starts with "#" may be a comment, so it never runs on.

    A line that is just `width` cells between single separators comes without its cells, since
    Arrow splits many of those much faster.
    """
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_RECORD))
    numbered = enumerate(lines, 1)
    ending = " \n" if dialect.separator == SPACES else "\n"
    for number, line in numbered:
        if line.isspace() or (dialect.has_quotes and _BLANK.fullmatch(line)):
            continue
        if width and _is_plain(text := line.rstrip(ending), dialect, width):
            yield Record(number, [], text)
            continue
        if dialect.has_quotes and '"' in line:
            rest = iter(["\n", '"'] if line[0] == "#" else (more for _, more in numbered))
            cells, line = _quoted(line, rest, number, dialect)
        elif dialect.separator == SPACES:
            cells = list(filter(None, line.rstrip("\n").replace("\t", " ").split(" ")))
        else:
            cells = line.rstrip("\n").split(dialect.separator)
        if dialect.has_bare_lists:
            cells = _joined_lists(cells, dialect.separator)
        yield Record(number, cells, line.rstrip("\n"))


def _is_plain(text: str, dialect: Dialect, width: int) -> bool:
    if '"' in text or "[" in text or text.startswith(("#", " ")):
        return False
    if dialect.separator == SPACES and ("\t" in text or "  " in text):
        return False
    return text.count(dialect.separator) == width - 1


def _quoted(
    first: str, rest: Iterator[str], number: int, dialect: Dialect
) -> tuple[list[str], str]:
    """The cells and the text of the record that starts on this line. It takes from `rest`."""
    separator, taken = dialect.separator, [first]
    is_spaced = separator == SPACES

    def lines() -> Iterator[str]:
        yield first.replace("\t", " ").strip(" \n") + "\n" if is_spaced else first
        for line in rest:
            taken.append(line)
            yield line
        raise csv.Error

    def split(some: Iterable[str], is_strict: bool) -> list[str]:
        skip = dialect.is_padded or is_spaced
        return next(csv.reader(some, delimiter=separator, skipinitialspace=skip, strict=is_strict))

    try:
        cells = split(lines(), dialect.is_strict and first[0] != "#")
        if len(taken) > 1 and first[0] != "#":
            # A stray quote would swallow the rows up to the next one.
            split(taken, True)
            if first.count(separator) == taken[-1].count(separator) == len(cells) - 1 > 0:
                raise csv.Error
    except csv.Error:
        raise InvalidArgument(
            f"line {number}: a quote is not closed at the end of its cell, in "
            f"{first.rstrip()!r:.60}; put the cell in quotes, and double those inside it"
        ) from None
    return cells, first if first[0] == "#" else "".join(taken)


def _joined_lists(cells: list[str], separator: str) -> list[str]:
    groups: list[list[str]] = []
    is_open = False
    for cell in cells:
        if is_open:
            groups[-1].append(cell)
        else:
            groups.append([cell])
        is_open = (is_open or cell.lstrip().startswith("[")) and "]" not in cell
    return [separator.join(group) for group in groups]
