"""Keys for text ids. The hash is part of the API: it never changes."""

from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from embedserve.core.dtypes import Keys
from embedserve.core.errors import InvalidArgument


def hash_keys(ids: Any) -> Keys:
    """XXH3 (64 bits, seed 0) of each id's UTF-8, as int64 keys in the shape of `ids`.

    `ids` is a string, or a list, array or other iterable of them. Case, spaces and Unicode forms
    are kept apart.
    """
    texts = np.asarray(ids, object)
    if (
        texts.ndim == 0
        and hasattr(ids, "__iter__")
        and not isinstance(ids, str | bytes | np.ndarray)
    ):
        texts = np.asarray(list(ids), object)
    return np.fromiter(map(_hash, texts.flat), np.uint64).view(np.int64).reshape(texts.shape)


def _hash(text: object) -> int:
    if not isinstance(text, str):
        raise InvalidArgument(f"an id to hash must be a string; got {text!r:.80}")
    try:
        return xxh3_64_intdigest(text.encode())
    except UnicodeEncodeError:
        raise InvalidArgument(f"the id {text!r:.80} is not valid Unicode") from None
