"""Decides which fields of a file are the keys, the rows and the state, for every format.

With one reading, it takes that. With several, it refuses, lists them and names the flag.
"""

import re
import shlex
from collections import Counter
from collections.abc import Sequence
from fnmatch import fnmatchcase
from itertools import islice
from typing import NamedTuple

from embedserve import InvalidArgument
from embedserve.formats.source import FIRST_COLUMN, Field, Reading, Source, listed

_ID_WORDS = {"id", "key"}
# What embeddings are kept for. A column of such a name holds ids.
_USERS = {"user", "uid", "customer"}
_ITEMS = {"item", "iid", "sku", "asin", "product", "movie", "word", "token"}
_ENTITIES = _USERS | _ITEMS
# What describes a row. Such a column is no rival to one that is named as an id.
_ATTRIBUTES = {
    *("title", "name", "description", "text", "note", "comment", "url", "label", "tag", "class"),
    *("category", "genre", "brand", "cluster", "group", "type", "shard", "version", "count"),
    *("year", "date", "time", "timestamp", "price", "rating", "score", "popularity", "frequency"),
    "at",  # as in `updated_at`
}
# A checkpoint's ids of something other than rows.
_UNRELATED = {"device", "gpu", "position"}
_SAMPLE_ROWS = 4096  # in which repeats are looked for
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+s?(?![a-z])|\d+")
_VOCABULARY = re.compile(r"(2|_to_)(id|idx|index)$|(vocab|vocabulary|mapping)$")
_STATE = re.compile(r"state_\d+", re.IGNORECASE)
_NUMBERED = re.compile(r"(.*?)(\d{1,9})")
# What we, Spark, polars and R call the columns of a file that has no header.
_POSITIONAL = re.compile(r"(column[ _]?|col_?|_?c|V|X)\d+")


class Selection(NamedTuple):
    """Positions among a file's fields."""

    key: int | None
    rows: list[int]
    state: list[int]


def select(source: Source, reading: Reading) -> Selection:
    fields = source.fields
    key = None if reading.keys is None else _named(reading.keys, fields)
    free = [i for i in range(len(fields)) if i != key]
    state = [i for i in free if source.is_table and _STATE.fullmatch(fields[i].name)]
    free = [i for i in free if not _STATE.fullmatch(fields[i].name) or not source.is_table]
    rows = _vector(source, free) if reading.rows is None else _asked(reading.rows, source, free)
    if len(rows) == 1 and fields[rows[0]].shape:
        # Only in our own layout is a field called "state" an optimizer's.
        is_ours = fields[rows[0]].name in ("row", "rows")
        state = [i for i in free if is_ours and fields[i].name == "state" and fields[i].shape]
        if key is None and not reading.no_keys:
            key = _key_of_vector(source, rows[0], [i for i in free if i not in (*rows, *state)])
    else:
        key, rows = _key_and_elements(source, reading, key, rows, free)
    selection = Selection(key, rows, [] if reading.no_state else _in_order(state, fields))
    _check(fields, selection)
    if key is not None and reading.keys is None:
        others = [i for i in free if i not in (key, *rows) and _fits(fields[i], fields[rows[0]])]
        if reading.hash_keys:
            _check_hashed_key(fields, key, others)
        _check_repeats(source, key, others)
    return selection


def advice_on_text(fields: Sequence[Field], rows: list[int], column: int) -> str:
    """For a bad cell in a column that may hold titles, and was never meant as numbers."""
    numeric, name = [i for i in rows if fields[i].kind != "text"], fields[column].name
    is_element = column in _family(fields, rows) and not _POSITIONAL.fullmatch(name)
    if column not in rows or column in numeric or not numeric or is_element:
        return ""
    return f"; to leave out the columns that hold no numbers, give {_rows_flag(fields, numeric)}"


def is_id_name(name: str) -> bool:
    words = _words(name)
    return bool(words) and (words[-1] in _ID_WORDS or (len(words) == 1 and words[0] in _ENTITIES))


def _named(name: str, fields: Sequence[Field]) -> int:
    found = [i for i, field in enumerate(fields) if field.name == name]
    if len(found) > 1:
        raise InvalidArgument(f"{len(found)} columns are named {name!r}; rename all but one")
    if not found:
        names = listed(field.name for field in fields)
        raise InvalidArgument(f"nothing is named {name!r}; there are {names}")
    return found[0]


# The rows


def _asked(wanted: str, source: Source, free: list[int]) -> list[int]:
    """What `--rows` means: one name, or else patterns and ranges with commas between them."""
    fields = source.fields
    names = [field.name for field in fields]
    if wanted in names or not source.is_table:
        return [_named(wanted, fields)]
    found: list[int] = []
    for part in wanted.split(","):
        first, dots, last = part.partition("..")
        if dots:
            span = range(_named(first, fields), _named(last, fields) + 1)
            matches = [i for i in free if i in span]
        else:
            matches = [i for i in free if fnmatchcase(names[i], part) and not fields[i].role]
        found += _in_order(matches, fields) or [_named(part, fields)]
    return list(dict.fromkeys(found))


def _vector(source: Source, free: list[int]) -> list[int]:
    """The one field that holds whole rows, or none if each element has a column."""
    fields = source.fields
    vectors = [i for i in free if len(fields[i].shape) == 1 and fields[i].kind != "text"]
    vectors = (
        [i for i in vectors if fields[i].name in ("row", "rows")]
        or [i for i in vectors if not is_id_name(fields[i].name) or fields[i].kind == "float"]
        or vectors
    )
    if len(vectors) > 1:
        raise InvalidArgument(f"the rows could be {_names(fields, vectors)}; choose with --rows")
    if not source.is_table and not vectors:
        shapes = listed(f"{field.name} {_shape(field)}" for field in fields)
        raise InvalidArgument(f"no array has the shape (rows, dim); there are {shapes}")
    if source.is_table and vectors:
        vector = fields[vectors[0]]
        floats = [i for i in free if not fields[i].shape and fields[i].kind == "float"]
        is_doubtful = vector.kind != "float" or _POSITIONAL.fullmatch(vector.name)
        if rivals := (floats if is_doubtful else _family(fields, floats)):
            raise InvalidArgument(
                f"the rows could be {vector.name!r}, or the columns {_names(fields, rivals)}; "
                f"give {_rows_flag(fields, vectors)}, {_rows_flag(fields, rivals)}, or for both "
                f"{_rows_flag(fields, sorted(vectors + rivals))}"
            )
    return vectors


def _key_and_elements(
    source: Source, reading: Reading, key: int | None, asked: list[int], free: list[int]
) -> tuple[int | None, list[int]]:
    """Where each element has a column, so that any column of integers might be either."""
    fields = source.fields
    scalars = [i for i in free if not fields[i].shape]
    plain = [i for i in scalars if not fields[i].role]
    family = set(asked or _family(fields, plain))
    if key is None and not reading.no_keys:
        key = _key_among_elements(source, scalars, family, is_asked=bool(asked))
    if asked:
        return key, [i for i in asked if i != key]

    rows = [i for i in plain if i != key]
    numbers = sorted(int(fields[i].name) for i in rows if fields[i].name.isdecimal())
    if len(numbers) > 1 and (numbers[0] > 1 or numbers[-1] - numbers[0] > len(numbers)):
        raise InvalidArgument(
            f"the columns {_names(fields, rows)} may be ids, each over its vector; if so, save "
            f"the frame transposed, and else give {_rows_flag(fields, rows)}"
        )
    strays = {i for i in rows if is_id_name(fields[i].name) or (family and i not in family)}
    if any(fields[i].kind == "float" for i in rows):
        integers = [i for i in rows if fields[i].kind == "integer"]
        strays |= {i for i in integers if _is_attribute(fields[i])}
        # Integers before the keys may be pandas' index, unless their name makes them elements.
        strays |= {
            i for i in integers if i < (key or 0) and (not family or fields[i].name == FIRST_COLUMN)
        }
    # Text under a name that sets it apart cannot be an element. Other text may be damaged numbers.
    apart = {i for i in rows if i in strays or _is_attribute(fields[i])}
    words = {i for i in apart if fields[i].kind in ("text", "other")}
    rows = [i for i in rows if i not in words]
    if not rows:
        held = listed(f"{field.name} ({field.element})" for field in fields)
        raise InvalidArgument(f"no column holds the rows' elements; there are {held}")
    if (strays := strays - words) and len(strays) < len(rows):
        rest = [i for i in rows if i not in strays]
        raise InvalidArgument(
            f"the column {_names(fields, sorted(strays))} is not named like the others; give "
            f"{_rows_flag(fields, rest)} to leave it out, or {_rows_flag(fields, rows)} to take it"
        )
    return key, _in_order(rows, fields)


def _family(fields: Sequence[Field], columns: list[int]) -> list[int]:
    """Those named like v0, v1, v2, if they are at least half of the columns of numbers."""
    stems = {i: match[1] for i in columns if (match := _NUMBERED.fullmatch(fields[i].name))}
    numeric = [i for i in columns if fields[i].kind in ("integer", "float")]
    for stem, count in Counter(stems.values()).most_common(1):
        if count > 1 and 2 * count >= len(numeric):
            return [i for i in stems if stems[i] == stem]
    return []


def _in_order(columns: list[int], fields: Sequence[Field]) -> list[int]:
    """Numbered columns go by their numbers, since sorting by name puts v10 before v2."""
    matches = {i: match for i in columns if (match := _NUMBERED.fullmatch(fields[i].name))}
    if len(matches) < len(columns) or len({match[1] for match in matches.values()}) > 1:
        return columns
    return sorted(columns, key=lambda i: int(matches[i][2]))


# The keys


def _key_of_vector(source: Source, rows: int, others: list[int]) -> int | None:
    fields = source.fields
    vector = fields[rows]
    if vector.keys is not None:
        return _named(vector.keys, fields)
    if not source.is_table:
        others = [i for i in others if not _stem(fields[i].name.split(".")[-1]) & _UNRELATED]
    fitting = [i for i in others if _fits(fields[i], vector)]
    candidates = [i for i in fitting if _may_be_ids(fields[i])]
    if source.is_table and not candidates:
        candidates = fitting  # ids may have gone through a float, or be of a type that we refuse
    if not candidates:
        # Ids of the wrong shape are a fault, not a reason to number the rows.
        misfits = (i for i in others if fields[i].kind != "float" and _names_ids(fields[i].name))
        return None if source.is_table else next(misfits, None)
    if _POSITIONAL.fullmatch(vector.name) and fields[0].kind == "integer" and not fields[0].role:
        candidates = [i for i in candidates if fields[i].kind != "text"]  # titles, after the ids
    rivals = [fields[i] for i in others if len(fields[i].shape) == 1]
    own = [i for i in candidates if not _is_anothers(fields[i], vector, rivals)]
    key = _clear_key(fields, own, vector.name)
    if key is None and own == candidates == [0] and source.is_table and _may_be_ids(fields[0]):
        key = 0 if fields[0].kind == "text" or not _is_attribute(fields[0]) else None
    if key is None:
        raise _several_keys(fields, candidates)
    return key


def _key_among_elements(
    source: Source, scalars: list[int], family: set[int], *, is_asked: bool
) -> int | None:
    fields = source.fields
    if not scalars:
        return None
    first = scalars[0]
    is_positional = bool(_POSITIONAL.fullmatch(fields[first].name))
    if is_positional and fields[first].role:  # as pandas writes row numbers and ids, unheaded
        raise _several_keys(fields, scalars[:2])

    second = _integer_among_floats(fields, scalars)

    def stands_apart(i: int) -> bool:
        if i in family:
            return is_id_name(fields[i].name) or (
                i in second and fields[first].role == "row numbers"
            )
        if is_positional and fields[first].kind == "integer" and fields[i].kind == "text":
            return False
        is_marked = fields[i].role or fields[i].kind == "text" or is_id_name(fields[i].name)
        return bool(family or is_marked) or i in second

    candidates = [i for i in scalars if i == first or stands_apart(i)]
    candidates = [i for i in candidates if _may_be_ids(fields[i])]
    if first in family and not is_positional and candidates[1:]:
        candidates = [i for i in candidates if i != first or stands_apart(i)]
    if not candidates:
        whole = [i for i in scalars if fields[i].kind == "integer" or fields[i].is_whole]
        is_unnumbered = len(whole) == 1 and not _NUMBERED.fullmatch(fields[whole[0]].name)
        is_last = is_positional and whole == scalars[-1:]
        if (is_unnumbered or is_last) and whole != scalars and not is_asked:
            raise _several_keys(fields, whole)
        # In text, a first column of decimals may be damaged keys, unless it is named as an element.
        is_element = first in family and (is_asked or not is_positional)
        return first if fields[first].element == "text" and not is_element else None
    key = _clear_key(fields, candidates, "")
    if key is None and candidates == [first]:
        is_pattern = is_asked and not _NUMBERED.fullmatch(fields[first].name)  # such as "*"
        if first not in family or is_positional or is_pattern or fields[first].kind == "text":
            return first
    if key is None:
        raise _several_keys(fields, candidates)
    return key


def _integer_among_floats(fields: Sequence[Field], scalars: list[int]) -> list[int]:
    """The second column, if it alone holds whole numbers, and the first is not named as the ids."""
    kinds = [fields[i].kind for i in scalars[1:]]
    is_alone = len(kinds) > 1 and kinds[0] == "integer" and set(kinds[1:]) == {"float"}
    return scalars[1:2] if is_alone and not is_id_name(fields[scalars[0]].name) else []


def _clear_key(fields: Sequence[Field], candidates: list[int], rows_name: str) -> int | None:
    """The candidate that names and roles single out, if there is one."""
    ids = [i for i in candidates if is_id_name(fields[i].name) or fields[i].role == "index"]
    plain = [i for i in ids if set(_words(fields[i].name)) <= _ID_WORDS]
    own = [i for i in ids if _stem(fields[i].name) & _stem(rows_name)]
    indexes = [i for i in ids if fields[i].role == "index"]
    if plain or own:
        best = {*(plain or own), *indexes}
        return best.pop() if len(best) == 1 else None
    is_indexed = any(fields[i].role == "unnamed index" for i in candidates)
    if ids and is_indexed and all(_is_attribute(fields[i]) for i in ids):
        return None
    if ids:  # pandas saves its index whether it means anything or not
        candidates = [i for i in candidates if i in ids or not fields[i].role]
    if leading := [i for i in ids if not _is_attribute(fields[i])]:
        # What follows `track_id` describes the track. `_check_repeats` catches a group's id.
        candidates = [i for i in candidates if i in ids or i < leading[0]]
    serious = [i for i in candidates if not _is_attribute(fields[i])] or candidates
    if len(serious) != 1:
        return None
    role = fields[serious[0]].role
    is_index = role == "unnamed index" or (role == "row numbers" and len(candidates) == 1)
    return serious[0] if serious[0] in ids or is_index else None


def _may_be_ids(field: Field) -> bool:
    is_opaque = field.element.startswith("pickled")
    is_marked = is_id_name(field.name) or bool(field.role)
    return field.kind in ("integer", "text") or is_opaque or is_marked


def _names_ids(name: str) -> bool:
    return is_id_name(name) or bool(_VOCABULARY.search(name))


def _fits(key: Field, rows: Field) -> bool:
    return key.length == rows.length and (not key.shape or (key.shape == (1,) and bool(key.length)))


def _is_anothers(key: Field, rows: Field, rivals: list[Field]) -> bool:
    """Whether names pair the ids with other rows, as `user_ids` and `item_factors` do."""
    ours, theirs = _stem(rows.name), _stem(key.name)
    if ours & theirs or not theirs or not is_id_name(key.name):
        return False
    is_crossed = bool((ours & _USERS and theirs & _ITEMS) or (ours & _ITEMS and theirs & _USERS))
    return is_crossed or any(theirs & _stem(each.name) for each in rivals if each != key)


def _is_attribute(field: Field) -> bool:
    words = [word for word in _words(field.name) if word not in _ID_WORDS]
    is_minor = field.role == "partition" and not is_id_name(field.name)
    return is_minor or (bool(words) and words[-1] in _ATTRIBUTES)


def _words(name: str) -> list[str]:
    """In the singular: "itemIds" is item and id. RecBole puts a type after a colon."""
    words = [word.lower() for word in _WORD.findall(name.partition(":")[0])]
    return [word if word.endswith("ss") else word.removesuffix("s") for word in words]


def _stem(name: str) -> set[str]:
    return set(_words(name)) - _ID_WORDS


def _several_keys(fields: Sequence[Field], candidates: list[int]) -> InvalidArgument:
    return InvalidArgument(
        f"the keys could be {_names(fields, candidates)}; choose with --keys, "
        "or give --no-keys to number the rows from 0"
    )


# What was chosen


def _check(fields: Sequence[Field], selection: Selection) -> None:
    if not selection.rows:
        raise InvalidArgument("the same column cannot be both the keys and the rows")
    rows = fields[selection.rows[0]]
    for field in (fields[i] for i in selection.rows + selection.state):
        if field.length is not None and (len(field.shape) != 1 or field.length != rows.length):
            count = "rows" if field is rows else rows.length
            raise InvalidArgument(
                f"{field.name!r} has shape {_shape(field)}; expected ({count}, dim)"
            )
        if field.kind == "other" or len(field.shape) > 1 or (field.kind == "text" and field.shape):
            raise InvalidArgument(
                f"{field.name!r} must be floats of 16 to 64 bits, or integers; got {field.element}"
            )
    if selection.key is None:
        return
    key = fields[selection.key]
    if key.kind == "other":
        raise InvalidArgument(
            f"the keys, {key.name!r}, must be integers or text; got {key.element}"
        )
    if not _fits(key, rows):
        raise InvalidArgument(
            f"the keys, {key.name!r}, have shape {_shape(key)}, and {rows.name!r} has "
            f"{_shape(rows)}; save one id a row, or give --no-keys to number the rows from 0"
        )


def _check_hashed_key(fields: Sequence[Field], key: int, others: list[int]) -> None:
    """Who asks for hashing has text ids, so a column of numbers is a doubtful choice."""
    name = fields[key].name
    if fields[key].kind == "float":
        raise InvalidArgument(
            f"{name!r} holds decimals; if those are the ids, give --keys {shlex.quote(name)}"
        )
    texts = [i for i in others if fields[i].kind == "text"]
    rivals = [i for i in texts if not (is_id_name(name) and _is_attribute(fields[i]))]
    if fields[key].kind == "integer" and rivals:
        raise _several_keys(fields, sorted([key, *rivals]))


def _check_repeats(source: Source, key: int, others: list[int]) -> None:
    """A name such as `shop_id` may only group the rows, which shows in values that repeat."""
    fields = source.fields
    if not _stem(fields[key].name) or not is_id_name(fields[key].name):
        return
    rivals = [
        i
        for i in others
        if fields[i].role != "row numbers"
        and (fields[i].kind in ("integer", "text") or fields[i].is_whole)
        and (fields[i].kind == "text" or not _is_attribute(fields[i]))
    ]
    is_attribute = _is_attribute(fields[key])
    for block in islice(source.blocks([key, *rivals]), 1) if rivals or is_attribute else ():
        samples = [column[:_SAMPLE_ROWS] for column in block.columns]
        key_repeats, *repeats = (len(set(map(str, each))) < len(each) for each in samples)
        distinct = [i for i, does in zip(rivals, repeats, strict=True) if not does]
        if key_repeats and (distinct or is_attribute):
            choice = _several_keys(fields, sorted([key, *distinct]))
            raise InvalidArgument(f"{fields[key].name!r} repeats, as a group's id does; {choice}")


def _shape(field: Field) -> tuple[int, ...]:
    return field.shape if field.length is None else (field.length, *field.shape)


def _names(fields: Sequence[Field], positions: list[int]) -> str:
    return listed(fields[i].name for i in positions)


def _rows_flag(fields: Sequence[Field], columns: list[int]) -> str:
    """The `--rows` that takes just those columns, as it is typed in a shell."""
    names = [fields[i].name for i in _in_order(columns, fields)]
    if len(columns) > 2 and columns[-1] - columns[0] == len(columns) - 1:
        names = [f"{fields[columns[0]].name}..{fields[columns[-1]].name}"]
    return f"--rows {shlex.quote(','.join(names))}"
