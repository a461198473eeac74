"""Tells keys, rows and state apart by the names of a file's columns or tensors."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from embedserve import InvalidArgument
from embedserve.formats.source import Reading

_PLAIN_KEY = re.compile(r"(key|id)s?", re.IGNORECASE)
_COMPOUND_KEY = re.compile(r".*([-_. ](?i:key|id)|[a-z](Key|Id|ID))s?")
_INDEX = re.compile(r"|Unnamed: 0|__index_level_0__")  # what pandas calls its row numbers
_STATE = re.compile(r"state_\d+", re.IGNORECASE)
_NUMBERED = re.compile(r"(.*?)(\d{1,9})")
_NAMES_SHOWN = 12


class Columns(NamedTuple):
    """Positions among a file's columns."""

    key: int | None
    rows: list[int]
    state: list[int]


def listed(names: Iterable[str]) -> str:
    shown = [f"{name!r:.80}" for name in names]
    more = f" and {len(shown) - _NAMES_SHOWN} more" if len(shown) > _NAMES_SHOWN else ""
    return ", ".join(shown[:_NAMES_SHOWN]) + more or "none"


def named(wanted: str, names: Sequence[str]) -> str:
    if wanted not in names:
        raise InvalidArgument(f"nothing is named {wanted!r}; there are {listed(names)}")
    return wanted


def key_name(names: Sequence[str], reading: Reading) -> str | None:
    """The name that was asked for, else the one that reads like `key`, `ids` or `item_id`."""
    if reading.keys is not None:
        return named(reading.keys, names)
    for pattern in () if reading.no_keys else (_PLAIN_KEY, _COMPOUND_KEY):
        if found := [name for name in names if pattern.fullmatch(name)]:
            if len(found) > 1:
                raise InvalidArgument(f"the keys could be {listed(found)}; choose with --keys")
            return found[0]
    return None


def choose_columns(names: Sequence[str], reading: Reading, *, first_is_key: bool) -> Columns:
    """Where each element has a column. `first_is_key` holds only if no name says otherwise."""
    indexes = [i for i, name in enumerate(names) if _INDEX.fullmatch(name)]
    key = None
    if (name := key_name(names, reading)) is not None:
        key = names.index(name)
    elif not reading.no_keys and (indexes or first_is_key):
        key = indexes[0] if indexes and (indexes[0] == 0 or names[indexes[0]]) else 0
    state = [i for i, name in enumerate(names) if _STATE.fullmatch(name)]
    others = {key, *state, *(i for i in indexes if i == 0 or names[i])}
    rows = [i for i in range(len(names)) if i not in others]
    if reading.rows is not None:
        rows = [i for i in rows if fnmatchcase(names[i], reading.rows)]
    else:
        _refuse_strays([names[i] for i in rows])
    if not rows:
        raise InvalidArgument(f"no column holds the rows' elements; there are {listed(names)}")
    return Columns(key, _in_order(rows, names), [] if reading.no_state else _in_order(state, names))


def _refuse_strays(names: list[str]) -> None:
    """A `count` beside v0, v1, v2 would otherwise become one more element of each row."""
    stems = [match[1] if (match := _NUMBERED.fullmatch(name)) else None for name in names]
    for stem, count in Counter(stems).most_common(1):
        if stem is not None and len(names) / 2 < count < len(names):
            strays = [name for name, own in zip(names, stems, strict=True) if own != stem]
            raise InvalidArgument(
                f"the column {listed(strays)} is not named like the others; "
                f"give --rows '{stem}[0-9]*' to leave it out, or --rows '*' to take it"
            )


def _in_order(columns: list[int], names: Sequence[str]) -> list[int]:
    """Numbered columns go by their numbers, since sorting by name puts v10 before v2."""
    matches = {i: match for i in columns if (match := _NUMBERED.fullmatch(names[i]))}
    if len(matches) < len(columns) or len({match[1] for match in matches.values()}) > 1:
        return columns
    return sorted(columns, key=lambda i: int(matches[i][2]))
