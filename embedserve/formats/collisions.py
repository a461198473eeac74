"""Finds two text ids that hash to one key, without keeping the ids in memory."""

import tempfile
from contextlib import ExitStack

import numpy as np
from xxhash import xxh64_intdigest

from embedserve.core.dtypes import Keys

_BUCKETS = 128  # only one is ever in memory


class CollisionFinder(ExitStack):
    """Keeps 16 bytes an id in temporary files: its key, and a second, unrelated hash."""

    def __init__(self) -> None:
        super().__init__()
        self._files = [self.enter_context(tempfile.TemporaryFile()) for _ in range(_BUCKETS)]  # noqa: SIM115

    def add(self, keys: Keys, texts: list[str]) -> None:
        checks = np.fromiter((xxh64_intdigest(text.encode()) for text in texts), np.uint64)
        pairs, buckets = np.column_stack([keys, checks.view(np.int64)]), keys % _BUCKETS
        for bucket in np.unique(buckets):
            self._files[bucket].write(pairs[buckets == bucket].tobytes())

    def shared_key(self) -> int | None:
        """A key that different ids have. The same id twice is no collision."""
        for file in self._files:
            file.seek(0)
            pairs = np.frombuffer(file.read(), np.int64).reshape(-1, 2)
            keys, checks = pairs[pairs[:, 0].argsort()].T
            clashes = (keys[1:] == keys[:-1]) & (checks[1:] != checks[:-1])
            if clashes.any():
                return int(keys[clashes.argmax()])
        return None
