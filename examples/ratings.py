"""Reads MovieLens ratings: GroupLens's u.data, ratings.dat or ratings.csv, or RecBole's .inter."""

import codecs
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

RATING = np.dtype([("user", np.int64), ("film", np.int64), ("stars", np.float32)])
Ratings = NDArray[np.void]

_SEPARATORS = ("::", "\t", ";", "|", ",")  # the comma last, since it may be a decimal one
_HEADINGS = ("user", "movie|item|film", "rating")
_MOST_STARS = 5


def read_ratings(path: Path) -> Ratings:
    """The columns are user, film and stars, unless a header gives another order."""
    ratings = np.fromiter(_parse(path), RATING)
    if not len(ratings):
        raise ValueError(f"{path} holds no ratings")
    return ratings


def _parse(path: Path) -> Iterator[tuple[np.int64, np.int64, float]]:
    columns, width = [0, 1, 2], 0
    for number, line in enumerate(_lines(path), 1):
        separator = next((each for each in _SEPARATORS if each in line), None)
        fields = [field.strip().strip('"') for field in line.split(separator)]
        if not any(fields):
            continue
        if not width and (named := _named_columns(fields)):
            columns, width = named, len(fields)
            continue
        width = width or len(fields)
        try:
            if len(fields) != width or width < len(columns):
                raise ValueError(f"it has {len(fields)} fields, not {max(width, len(columns))}")
            user, film, stars = (fields[column] for column in columns)
            yield np.int64(user), np.int64(film), _as_stars(stars)
        except (ValueError, OverflowError) as error:
            raise ValueError(
                f"{path}, line {number}: expected a user's id, a film's id and a rating, "
                f"got {line.strip()[:60]!r}: {error}"
            ) from None


def _lines(path: Path) -> Iterator[str]:
    with path.open("rb") as file:
        is_wide = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    with path.open(encoding="utf-16" if is_wide else "utf-8-sig", errors="replace") as file:
        yield from file


def _named_columns(fields: list[str]) -> list[int] | None:
    """Where a header puts user, film and stars; None if this is no header."""
    found = [
        [column for column, field in enumerate(fields) if re.match(heading, field.lower())]
        for heading in _HEADINGS
    ]
    return [columns[0] for columns in found] if all(found) else None


def _as_stars(text: str) -> float:
    stars = float(text.replace(",", "."))
    if not 0 <= stars <= _MOST_STARS:
        raise ValueError(f"a rating is from 0 to {_MOST_STARS}")
    return stars
