"""word2vec's binary form: a count line, then each word, a space, and its float32 elements."""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Literal

import numpy as np
import pyarrow as pa

from embedserve import InvalidArgument
from embedserve.core.limits import KIB, MAX_DIM
from embedserve.formats.source import Block, Field, Source, rows_per_block
from embedserve.formats.text_records import open_bytes

_COUNT_LINE = re.compile(rb"(\d{1,18}) (\d{1,5}) *\r?\n")
_CONTROL_BYTE = re.compile(rb"[\x00-\x08\x0e-\x19]")
_TEXT_ROW = re.compile(rb"\S+[ \t]+[-+\d.,eEnaif \t]+(\r?\n|$)")
_LONGEST_WORD = 4 * KIB


def form_of(path: Path) -> Literal["binary", "text"] | None:
    """Both forms go by any name, and ".bin" is torch's too, so only the content can tell."""
    with open_bytes(path) as (file, _):
        start = file.read(64 * KIB)
    if not (count_line := _COUNT_LINE.match(start)):
        return None
    rest = start[count_line.end() :]
    row = _TEXT_ROW.match(rest)
    if row and (row.end() == len(rest) or len(row[0].split()) == int(count_line[2]) + 1):
        return "text"
    # Under a name for text, a damaged first row must not be read as floats.
    is_named_binary = path.name.lower().endswith((".bin", ".bin.gz"))
    return "binary" if is_named_binary or _CONTROL_BYTE.search(rest) else "text"


def read(path: Path) -> Source:
    with open_bytes(path) as (file, _):
        count, dim = map(int, file.readline().split())
    if not 0 < dim <= MAX_DIM:
        raise InvalidArgument(f"the first line gives a dim of {dim}; expected 1 to {MAX_DIM}")
    fields = [Field("word", "text", "text"), Field("vector", "float", "float32", (dim,))]

    def blocks(wanted: list[int]) -> Iterator[Block]:
        step, start = rows_per_block(fields), 0
        entries = _entries(path, count, 4 * dim)
        while some := list(islice(entries, step)):
            words = pa.array([word.decode(errors="replace") for word, _ in some], pa.string())
            rows = np.frombuffer(b"".join(row for _, row in some), "<f4").reshape(-1, dim)
            start += len(some)
            yield Block([(words, rows)[i] for i in wanted], start / count)

    return Source(fields, blocks, True, not count, notes=["it is word2vec's binary form"])


def _entries(path: Path, count: int, row_bytes: int) -> Iterator[tuple[bytes, bytes]]:
    with open_bytes(path) as (file, _):
        file.readline()
        buffer, at, longest = b"", 0, _LONGEST_WORD + row_bytes
        for number in range(count):
            if len(buffer) - at < longest:
                buffer, at = buffer[at:] + file.read(16 * longest), 0
            space = buffer.find(b" ", at, at + _LONGEST_WORD)
            if space < 0 or space + row_bytes >= len(buffer):
                raise InvalidArgument(f"the file is cut short: it has {number:,} of {count:,} rows")
            # The original program ends each row with a newline, and gensim does not.
            yield buffer[at:space].lstrip(b"\n"), buffer[space + 1 : space + 1 + row_bytes]
            at = space + 1 + row_bytes
        if (buffer[at:] + file.read(2)).strip(b"\n"):
            raise InvalidArgument(f"the first line promises {count:,} rows, but more bytes follow")
