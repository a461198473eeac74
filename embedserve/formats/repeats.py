"""Finds the keys that come more than once, without keeping them all in memory."""

from contextlib import ExitStack
from tempfile import SpooledTemporaryFile
from typing import NamedTuple

import numpy as np
from xxhash import xxh64_intdigest

from embedserve.core.dtypes import Keys
from embedserve.core.limits import KIB

_BUCKETS = 128  # only one is ever whole in memory
_SPOOLED_BYTES = 8 * KIB


class Repeats(NamedTuple):
    rows: int  # that a later row with their key replaces
    has_zero: bool  # whether 0 is among their keys
    collision: int | None  # a key that two different ids have


class RepeatFinder(ExitStack):
    """Keeps 16 bytes a row in temporary files: its key, and another hash of the id's text."""

    def __init__(self) -> None:
        super().__init__()
        self._files = [
            self.enter_context(SpooledTemporaryFile(_SPOOLED_BYTES))  # noqa: SIM115
            for _ in range(_BUCKETS)
        ]

    def add(self, keys: Keys, texts: list[str] | None = None) -> None:
        """An id without a text is its key, plainly written."""
        pairs = np.column_stack([keys, np.zeros_like(keys)])
        if texts:
            pairs[:, 1] = [xxh64_intdigest(text.encode()) >> 1 if text else 0 for text in texts]
        # By a prime, since ids may all be multiples of a power of two.
        buckets = keys % 65521 % _BUCKETS
        for bucket in np.unique(buckets):
            self._files[bucket].write(pairs[buckets == bucket].tobytes())

    def repeats(self) -> Repeats:
        rows, has_zero = 0, False
        for file in self._files:
            file.seek(0)
            pairs = np.frombuffer(file.read(), np.int64).reshape(-1, 2)
            keys, checks = pairs[pairs[:, 0].argsort()].T
            again = keys[1:] == keys[:-1]
            if (clashes := again & (checks[1:] != checks[:-1])).any():
                return Repeats(rows, has_zero, int(keys[clashes.argmax()]))
            rows, has_zero = rows + int(again.sum()), has_zero or 0 in keys[1:][again]
        return Repeats(rows, has_zero, None)
