"""What the name of a column or an array says about it."""

import re
import shlex
from collections import Counter
from collections.abc import Sequence

from embedserve import InvalidArgument
from embedserve.formats.source import Field, listed

# The things that embeddings describe. A column with such a name holds ids.
USERS = {"user", "uid", "customer"}
ITEMS = {"item", "iid", "sku", "asin", "product", "movie", "word", "token"}
# What we, Spark, polars and R call the columns of a file that has no header.
POSITIONAL = re.compile(r"(column[ _]?|col_?|_?c|V|X)\d+")

_ID_WORDS = {"id", "key"}
# Attributes describe a row. A label may also identify it, and a measure never does.
_LABELS = {
    *("title", "name", "description", "text", "url", "label", "tag", "class"),
    *("category", "genre", "brand", "cluster", "group", "type", "shard"),
}
_MEASURES = {
    *("year", "date", "time", "timestamp", "at", "version", "note", "comment"),  # as `updated_at`
    *("count", "price", "rating", "score", "popularity", "frequency"),
}
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+s?(?![a-z])|\d+")
_NUMBERED = re.compile(r"(.*?)(\d{1,9})")


def is_id_name(name: str) -> bool:
    words = _words(name)
    return bool(words) and (words[-1] in _ID_WORDS or " ".join(words) in USERS | ITEMS)


def is_plain_id(name: str) -> bool:
    """`id` or `keys`, which do not say of what."""
    return is_id_name(name) and not stem(name)


def stem(name: str) -> set[str]:
    return set(_words(name)) - _ID_WORDS


def is_measure(field: Field) -> bool:
    return not _MEASURES.isdisjoint(_words(field.name)[-1:])


def is_attribute(field: Field) -> bool:
    """`category_id` is one, as `category` is."""
    words = [word for word in _words(field.name) if word not in _ID_WORDS]
    is_minor = field.role == "partition" and not is_id_name(field.name)
    return is_minor or not (_LABELS | _MEASURES).isdisjoint(words[-1:])


def position_of(name: str, fields: Sequence[Field]) -> int:
    found = [i for i, field in enumerate(fields) if field.name == name]
    if len(found) > 1:
        raise InvalidArgument(f"{len(found)} columns are named {name!r}; rename all but one")
    if not found:
        names = listed(field.name for field in fields)
        raise InvalidArgument(f"nothing is named {name!r}; there are {names}")
    return found[0]


def family(fields: Sequence[Field], columns: list[int]) -> list[int]:
    """Those named like v0, v1, v2, if they are at least half of the columns of numbers."""
    stems = {i: match[1] for i in columns if (match := _NUMBERED.fullmatch(fields[i].name))}
    numeric = [i for i in columns if fields[i].kind in ("integer", "float")]
    for common, count in Counter(stems.values()).most_common(1):
        if count > 1 and 2 * count >= len(numeric):
            return [i for i in stems if stems[i] == common]
    return []


def in_order(fields: Sequence[Field], columns: list[int]) -> list[int]:
    """Numbered columns go by their numbers, since sorting by name puts v10 before v2."""
    matches = {i: match for i in columns if (match := _NUMBERED.fullmatch(fields[i].name))}
    if len(matches) < len(columns) or len({match[1] for match in matches.values()}) > 1:
        return columns
    return sorted(columns, key=lambda i: int(matches[i][2]))


def names_of(fields: Sequence[Field], positions: list[int]) -> str:
    return listed(fields[i].name for i in positions)


def rows_flag(fields: Sequence[Field], columns: list[int]) -> str:
    """The `--rows` that takes just those columns, as it is typed in a shell."""
    names = [fields[i].name for i in in_order(fields, columns)]
    if len(columns) > 2 and columns[-1] - columns[0] == len(columns) - 1:
        names = [f"{fields[columns[0]].name}..{fields[columns[-1]].name}"]
    return f"--rows {shlex.quote(','.join(names))}"


def _words(name: str) -> list[str]:
    """In the singular: "itemIds" is item and id. RecBole puts a type after a colon."""
    words = [word.lower() for word in _WORD.findall(name.partition(":")[0])]
    return [word if word.endswith("ss") else word.removesuffix("s") for word in words]
