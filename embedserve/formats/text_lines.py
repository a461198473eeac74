"""A text file as blocks of numbered lines, whatever its encoding, line ends and compression."""

import codecs
import gzip
import io
from collections.abc import Generator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedserve import InvalidArgument
from embedserve.core.dtypes import Positions
from embedserve.core.limits import MIB

_BLOCK_CHARACTERS = 4 * MIB  # also the longest line: 85 characters a cell at the widest
_GZIP_MAGIC = b"\x1f\x8b"
_BINARY_MAGIC = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1", b"\x93NUMPY")
_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),  # before UTF-16's, which one starts with
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}
# A spreadsheet saves an empty row as its separators. Ctrl-Z ended files in DOS.
_BLANK = ' \t,;|"\x1a\N{NO-BREAK SPACE}'


class Lines(NamedTuple):
    text: pa.Array
    numbers: Positions
    done: float

    def where(self, wanted: pa.Array) -> "Lines":
        return Lines(self.text.filter(wanted), self.numbers[np.asarray(wanted)], self.done)


def read_lines(path: Path) -> Generator[Lines, None, None]:
    """Blank lines and comments are left out, and no block is empty."""
    size_bytes, first = path.stat().st_size, 1
    with path.open("rb") as raw:
        file = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(_GZIP_MAGIC) else raw
        # A byte that is not UTF-8 does no harm in a heading, and is refused in a number.
        with io.TextIOWrapper(file, _encoding(file.peek(8)[:8]), errors="replace") as stream:
            while block := stream.read(_BLOCK_CHARACTERS):
                rest = stream.readline(_BLOCK_CHARACTERS)
                text = pc.split_pattern(pa.array([(block + rest).removesuffix("\n")]), "\n").values
                numbers, first = np.arange(first, first + len(text)), first + len(text)
                if len(rest) == _BLOCK_CHARACTERS:
                    raise InvalidArgument(f"line {first - 1} is too long to be a row")
                text = pc.utf8_trim(text, " \N{ZERO WIDTH NO-BREAK SPACE}")
                is_blank = pc.equal(pc.utf8_ltrim(text, _BLANK), "")
                # Not "#N/A" or "#REF!", which are keys that a spreadsheet lost.
                is_comment = pc.match_substring_regex(text, r"^#($|[^A-Z]|[A-Z][a-z])")
                lines = Lines(text, numbers, raw.tell() / size_bytes)
                lines = lines.where(pc.invert(pc.or_(is_blank, is_comment)))
                if len(lines.text):
                    yield lines


def _encoding(start: bytes) -> str:
    if start.startswith(_BINARY_MAGIC):
        raise InvalidArgument("this is not text; save a spreadsheet as CSV, or give --format")
    for encoding, marks in _MARKS.items():
        if start.startswith(marks):
            return encoding
    if 0 in start[:2]:
        return "utf-16-le" if start[0] else "utf-16-be"
    return "utf-8-sig"
