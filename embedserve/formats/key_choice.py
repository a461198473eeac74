"""Chooses the keys among a file's fields, by their names, types and order."""

import re
from collections.abc import Iterable, Sequence

from embedserve import InvalidArgument
from embedserve.formats.names import (
    ITEMS,
    POSITIONAL,
    USERS,
    is_attribute,
    is_id_name,
    is_measure,
    is_plain_id,
    position_of,
    stem,
)
from embedserve.formats.source import Field, Source, listed

# A checkpoint's ids of something other than rows.
_UNRELATED = {"device", "gpu", "position"}
_VOCABULARY = re.compile(r"(2|_to_)(id|idx|index)$|(vocab|vocabulary|mapping)$")


def key_of_vector(source: Source, rows: int, others: list[int]) -> int | None:
    """The key field, in a file where one field holds whole rows."""
    fields, vector = source.fields, source.fields[rows]
    if vector.keys is not None:
        return position_of(vector.keys, fields)
    if not source.is_table:
        others = [i for i in others if not stem(fields[i].name.split(".")[-1]) & _UNRELATED]
    matrices = [fields[i] for i in others if len(fields[i].shape) == 1]
    own = [i for i in others if not _belongs_to_other_rows(fields[i], vector, matrices)]
    fitting = [i for i in others if fits(fields[i], vector)]
    candidates = _candidates(fields, fitting, vector)
    if not candidates and source.is_table and fitting:
        raise several_keys(fields[i].name for i in fitting)  # ids may have gone through a float
    if not candidates:
        # Ids of the wrong shape are a fault, not a reason to number the rows.
        misfits = (i for i in own if not source.is_table and _is_meant_for(fields[i], vector))
        return next(misfits, None)
    key = _pick_key(source, [i for i in candidates if i in own], vector.name)
    if key is None:
        raise several_keys(fields[i].name for i in candidates)
    return key


def key_among_elements(source: Source, columns: list[int], elements: set[int]) -> int | None:
    """Where each element has a column. `elements` are those that names or `--rows` set apart."""
    fields = source.fields
    if not columns:
        return None
    first = next((i for i in columns if not fields[i].role), columns[0])
    is_positional = bool(POSITIONAL.fullmatch(fields[first].name))
    is_element = first in elements and not is_positional and fields[first].name != "0"
    # Unless something sets it apart, a later column of integers is an element.
    apart = [
        i
        for i in columns
        if _is_marked(fields[i])
        or (i not in elements and (elements or i == first or fields[i].kind == "text"))
    ]
    if first in elements and (is_positional or not apart):
        apart = sorted({first, *apart})
    candidates = _candidates(fields, apart, fields[first])
    if not candidates:
        # In text, a first column of decimals may be damaged keys, unless it is named as an element.
        may_be_damaged = fields[first].element == "text" and (
            is_positional or first not in elements
        )
        return first if may_be_damaged else None
    key = _pick_key(source, candidates, "")
    if key is None or (key == first and is_element and fields[key].kind != "text"):
        raise several_keys(fields[i].name for i in candidates)
    return key


def fits(key: Field, rows: Field) -> bool:
    return key.length == rows.length and (not key.shape or (key.shape == (1,) and bool(key.length)))


def several_keys(names: Iterable[str]) -> InvalidArgument:
    return InvalidArgument(
        f"the keys could be {listed(names)}; choose with --keys, "
        "or give --no-keys to number the rows from 0"
    )


def _candidates(fields: Sequence[Field], columns: list[int], rows: Field) -> list[int]:
    """Without a header, text that follows a first column of integers is a title."""
    has_titles = POSITIONAL.fullmatch(rows.name) and fields[0].kind == "integer"
    kinds = ("integer",) if has_titles else ("integer", "text")
    return [
        i
        for i in columns
        if fields[i].kind in kinds
        or fields[i].element.startswith("pickled")
        or _is_marked(fields[i])
    ]


def _pick_key(source: Source, candidates: list[int], rows_name: str) -> int | None:
    """Pick the key by the rules in docs/import-export.md. `doubts` then checks its values."""
    fields = source.fields
    ids = [i for i in candidates if is_id_name(fields[i].name) or fields[i].role == "index"]
    serious = [i for i in ids if not is_attribute(fields[i])]
    indexes = [i for i in serious if fields[i].role == "index"]
    plain = [i for i in ids if is_plain_id(fields[i].name)]
    if best := plain or [i for i in ids if stem(fields[i].name) & stem(rows_name)]:
        left = list({*best, *indexes})
    elif serious:
        # What follows `track_id` describes the track, and pandas saves even an index of no meaning.
        before = [i for i in candidates if i < serious[0] and not indexes and not fields[i].role]
        left = serious + [i for i in before if not is_attribute(fields[i])]
    else:
        is_indexed = any(fields[i].role == "unnamed index" for i in candidates)
        others = [
            i for i in candidates if fields[i].role != "row numbers" or not (ids or is_indexed)
        ]
        left = [i for i in others if not is_measure(fields[i])] or others
        if is_indexed:
            left = [i for i in left if i in ids or not is_attribute(fields[i])]
    if len(left) != 1:
        return None
    is_alone = len(candidates) == 1 and source.is_table and (left == [0] or fields[left[0]].role)
    return (
        left[0] if left[0] in ids or fields[left[0]].role == "unnamed index" or is_alone else None
    )


def _is_marked(field: Field) -> bool:
    return is_id_name(field.name) or bool(field.role)


def _belongs_to_other_rows(key: Field, rows: Field, matrices: list[Field]) -> bool:
    """Whether names pair the ids with other rows, as `user_ids` and `item_factors` do."""
    ours, theirs = stem(rows.name), stem(key.name)
    if ours & theirs or not theirs or not (is_id_name(key.name) or _VOCABULARY.search(key.name)):
        return False
    is_crossed = bool((ours & USERS and theirs & ITEMS) or (ours & ITEMS and theirs & USERS))
    return is_crossed or any(theirs & stem(each.name) for each in matrices if each != key)


def _is_meant_for(key: Field, rows: Field) -> bool:
    """Whether ids that do not fit are still the rows' own, and not a checkpoint's `label2id`."""
    name = key.name.split(".")[-1]
    if key.kind == "float" or is_attribute(key._replace(name=_VOCABULARY.sub("", name))):
        return False
    is_near = 2 * (key.length or 0) >= (rows.length or 0)  # as where padding rows were added
    if is_id_name(name) and stem(name) <= USERS | ITEMS | stem(rows.name):
        return True
    return is_near and (is_id_name(name) or bool(_VOCABULARY.search(name)))
