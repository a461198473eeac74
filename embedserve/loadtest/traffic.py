"""Batches made before the clock starts, whose sums are exact in any order and in every type.

Three things keep every row a small integer, however long the test runs:

- All batches share one matrix of values: the differences of successive rows of random bits. A
  batch's keys are dealt to those rows in sorted order, so the values of a repeated key telescope,
  and one batch moves an element by at most 1.
- A batch is added until it is in the table `peak` times, then subtracted until it is in once, and
  so on. It is never taken out altogether, so its loss would show.
- `peak` times the number of batches that hold any one key is within the type's exact integers.

Gradients are those values with the other sign, since the table's optimizer is SGD at rate 1.
"""

from collections.abc import Iterator
from itertools import chain, cycle, repeat

import numpy as np

from embedserve.core.dtypes import DTYPES, FLOAT32, Array, Keys, Positions
from embedserve.loadtest.settings import Settings

_DRAWS_PER_KEY = 2  # uniform draws then reach 86% of the keys
_MOST_DRAWS = 2**23
_FIRST_ROW_KINDS = 251
_SCATTERING_PRIME = 2_654_435_761
_EXACT_UP_TO = {"bfloat16": 2**8, "float16": 2**11}
# Half of what float32 holds exactly: the rest is for a batch's partial sums.
_EXACT_IN_A_SUM = 2**23


class Traffic:
    """`keys` is (batches, batch) and `values` is (batch, dim). `times_added` is by batch."""

    def __init__(self, settings: Settings, *, in_bags: bool = False) -> None:
        random = np.random.default_rng(settings.seed)
        self.dtype = DTYPES[settings.dtype]
        # Projections and bags add elements up, and the first rows take 1 of the room.
        terms = max(settings.dim, settings.bag_size)
        room = min(_EXACT_UP_TO.get(settings.dtype, np.inf), _EXACT_IN_A_SUM // terms) - 1
        keys = np.sort(_draw_keys(settings, random))
        while (holders := _most_holders(keys)) > room // 2:
            keys = keys[: max(settings.concurrency, int(len(keys) * (room // 2) // holders))]
        self.peak = int(room // holders)

        bits = random.integers(0, 2, (settings.batch + 1, settings.dim), np.int8)
        shuffled = random.permutation(settings.batch)
        self.keys: Keys = np.ascontiguousarray(keys[:, shuffled])
        self.values: Array = np.diff(bits, axis=0)[shuffled].astype(self.dtype)
        self.offsets: Positions = np.arange(0, settings.batch, settings.bag_size)
        self.weights: Array | None = None
        pushed = self.values
        if in_bags:
            self.values, pushed, self.weights = _bag_values(settings, shuffled, random)
        self.gradients: dict[int, Array] = {1: -pushed, -1: pushed}  # by the alpha that they act as
        self.times_added = np.zeros(len(keys), np.int32)

        kinds = random.integers(-1, 2, (_FIRST_ROW_KINDS, settings.dim), np.int8)
        self._first_rows: Array = kinds.astype(self.dtype)
        self._workers = settings.concurrency

    def first_rows(self, keys: Keys) -> Array:
        """What the rows hold before the first push."""
        return self._first_rows.take(keys % _FIRST_ROW_KINDS, axis=0)

    def pushes(self, worker: int) -> Iterator[tuple[Keys, int]]:
        """One worker's (keys, alpha), without end. Whatever is taken counts as sent."""
        swing = self.peak - 1
        runs = chain([(1, 1)], cycle([(1, swing), (-1, swing)]))
        for alpha in chain.from_iterable(repeat(*run) for run in runs):
            for batch in range(worker, len(self.keys), self._workers):
                self.times_added[batch] += alpha
                yield self.keys[batch], alpha

    def reads(self, worker: int) -> Iterator[Keys]:
        """One worker's keys, without end. They run backwards, not just behind its pushes."""
        while True:
            yield from self.keys[worker :: self._workers][::-1]

    def expected_rows(self, key_count: int, step: int) -> Iterator[tuple[Keys, Array]]:
        """All keys, `step` at a time, with the int32 rows that the pushes so far must have left."""
        batch, dim = self.values.shape
        sent = np.flatnonzero(self.times_added)
        drawn = self.keys[sent].ravel()
        by_key = np.argsort(drawn)
        drawn, values, columns = drawn[by_key], self.values.astype(np.int32), np.arange(dim)
        for start in range(0, key_count, step):
            keys = np.arange(start, min(start + step, key_count))
            rows = self.first_rows(keys).astype(np.int32)
            first, end = np.searchsorted(drawn, [start, start + step])
            for at in range(first, end, step):
                part = slice(at, min(at + step, end))
                batches, positions = np.divmod(by_key[part], batch)
                added = values[positions] * self.times_added[sent[batches], None]
                elements = (drawn[part, None] - start) * dim + columns
                np.add.at(rows.ravel(), elements.ravel(), added.ravel())
            yield keys, rows


def _draw_keys(settings: Settings, random: np.random.Generator) -> Keys:
    draws = min(_DRAWS_PER_KEY * settings.keys, _MOST_DRAWS)
    shape = (max(settings.concurrency, draws // settings.batch), settings.batch)
    if settings.distribution == "uniform":
        return random.integers(0, settings.keys, shape)
    # NumPy's own Zipf has no upper bound, and no exponent of 1 or less.
    cumulative = np.cumsum(np.arange(1.0, settings.keys + 1) ** -settings.zipf_exponent)
    ranks = np.searchsorted(cumulative, random.random(shape) * cumulative[-1])
    keys: Keys = ranks * _SCATTERING_PRIME % settings.keys  # hot rows lie apart in memory
    return keys


def _bag_values(
    settings: Settings, sorted_places: Positions, random: np.random.Generator
) -> tuple[Array, Array, Array]:
    """Values by key, and the values by bag and weights by key whose products they are.

    The keys of a bag share one row, so to telescope, all rows are one pattern with either sign.
    Signs alternate over the sorted keys, and are random over the bags.
    """
    bag_of_key = np.arange(settings.batch) // settings.bag_size
    pattern = random.choice(np.array([-1, 1], np.int8), settings.dim)
    bag_signs = random.choice([-1, 1], bag_of_key[-1] + 1)
    key_signs = 1 - 2 * (sorted_places % 2)
    by_key, by_bag = (
        np.outer(signs.astype(np.int8), pattern).astype(DTYPES[settings.dtype])
        for signs in (key_signs, bag_signs)
    )
    return by_key, by_bag, (key_signs * bag_signs[bag_of_key]).astype(FLOAT32)


def _most_holders(sorted_batches: Keys) -> int:
    """The largest number of batches that hold one key."""
    distinct = sorted_batches[np.diff(sorted_batches, prepend=-1) != 0]
    return int(np.unique(distinct, return_counts=True)[1].max())
