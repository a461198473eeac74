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

from collections.abc import Iterable, Iterator
from itertools import chain, cycle, repeat
from typing import NamedTuple

import numpy as np

from embedserve.core.dtypes import DTYPES, FLOAT32, Array, Keys, Positions
from embedserve.loadtest.batches import Batches
from embedserve.loadtest.settings import Settings

_DRAWS_PER_KEY = 2  # uniform draws then reach 86% of the keys
MOST_DRAWS = 2**23
_ELEMENTS_AT_ONCE = 2**20
_FIRST_ROW_KINDS = 251
_EXACT_ZIPF_RANKS, _ZIPF_STEPS = 2**12, 2**13
_SCATTERING_PRIME = 2_654_435_761
_EXACT_UP_TO = {"bfloat16": 2**8, "float16": 2**11}
# Half of what float32 holds exactly: the rest is for a batch's partial sums.
_EXACT_IN_A_SUM = 2**23


class Recorded(NamedTuple):
    """A table's keys by request, and the `offsets` of their bags if they came in bags."""

    keys: Batches
    offsets: Batches | None = None


class Traffic:
    """The batches of one table. `keys` are those of pushes, and `times_added` is by batch of them.

    `values` is (keys of the longest batch, dim), and a shorter batch takes its first rows. With
    `recorded` keys, reads are as recorded, and pushes have each request's keys in sorted order.
    """

    def __init__(
        self,
        settings: Settings,
        *,
        in_bags: bool = False,
        recorded: Recorded | None = None,
        most_draws: int = MOST_DRAWS,
    ) -> None:
        random = np.random.default_rng(settings.seed)
        self.dtype, self.in_bags, self.recorded = DTYPES[settings.dtype], in_bags, recorded
        self._workers, self._bag_size = settings.workers, settings.bag_size
        if recorded:
            fitting = int(recorded.keys.bounds[1:].searchsorted(most_draws, "right"))
            keys = recorded.keys.first(max(self._workers, fitting)).each_sorted()
        else:
            drawn = np.sort(_draw_keys(settings, random, most_draws))
            keys = Batches.of_rows(drawn)
        # Projections and bags add elements up, and the first rows take 1 of the room.
        terms = max(settings.dim, settings.bag_size)
        room = min(_EXACT_UP_TO.get(settings.dtype, np.inf), _EXACT_IN_A_SUM // terms) - 1
        while (holders := _most_holders(keys)) > room // 2:
            keys = keys.first(max(self._workers, int(len(keys) * (room // 2) // holders)))
        self.peak = int(room // holders)

        bits = random.integers(0, 2, (settings.batch + 1, settings.dim), np.int8)
        shuffled = np.arange(settings.batch)
        if not recorded:
            random.shuffle(shuffled)
            drawn = drawn.take(shuffled, axis=1)
            keys = Batches.of_rows(drawn[: len(keys)])
        # Reads need no exact sums, so they have all batches. A few would stay in the CPU's cache.
        self.keys, self._read = keys, recorded or Recorded(Batches.of_rows(drawn))
        self.values: Array = np.diff(bits, axis=0)[shuffled].astype(self.dtype)
        self._offsets: Positions = np.arange(0, settings.batch, settings.bag_size)
        self._weights: Array = np.empty(0, FLOAT32)
        pushed = self.values
        if in_bags:
            self.values, pushed, self._weights = _bag_values(settings, shuffled, random)
        self._pushed: dict[int, Array] = {1: pushed, -1: -pushed}
        self.times_added = np.zeros(len(keys), np.int32)

        kinds = random.integers(-1, 2, (_FIRST_ROW_KINDS, settings.dim), np.int8)
        self._first_rows: Array = kinds.astype(self.dtype)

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

    def signed_batch(self, keys: Keys, sign: int) -> tuple[Array, ...]:
        """The arguments of a push of `sign` times the values: as gradients, they are subtracted."""
        if not self.in_bags:
            return keys, self._pushed[sign][: len(keys)]
        offsets = self._offsets_for(keys)
        return keys, self._pushed[sign][: len(offsets)], offsets, self._weights[: len(keys)]

    def reads(self, worker: int) -> Iterator[tuple[Keys, Positions]]:
        """One worker's keys, with their offsets as bags, without end."""
        batches, offsets = self._read
        numbers = range(worker % len(batches), len(batches), self._workers)
        while True:
            # Drawn keys are read backwards, so that reads do not come just behind their pushes.
            for number in numbers if self.recorded else reversed(numbers):
                keys = batches[number]
                yield keys, self._offsets_for(keys) if offsets is None else offsets[number]

    def expected_rows(self, parts: Iterable[Keys]) -> Iterator[tuple[Keys, Array]]:
        """Each part's keys, with the int32 rows that the pushes so far must have left.

        A part is ascending, and skips no key that has been pushed.
        """
        owners, dim = self.keys.owners, self.values.shape[1]
        sent = np.flatnonzero(self.times_added[owners])
        sent = sent[np.argsort(self.keys.flat[sent])]
        pushed, values, columns = self.keys.flat[sent], self.values.astype(np.int32), np.arange(dim)
        step = max(1, _ELEMENTS_AT_ONCE // dim)
        for keys in parts:
            rows = self.first_rows(keys).astype(np.int32)
            first, end = pushed.searchsorted(keys[0]), pushed.searchsorted(keys[-1], "right")
            for at in range(first, end, step):
                some = slice(at, min(at + step, end))
                batches = owners[sent[some]]
                positions = sent[some] - self.keys.bounds[batches]
                added = values[positions] * self.times_added[batches, None]
                elements = keys.searchsorted(pushed[some])[:, None] * dim + columns
                np.add.at(rows.ravel(), elements.ravel(), added.ravel())
            yield keys, rows

    def _offsets_for(self, keys: Keys) -> Positions:
        return self._offsets[: -(-len(keys) // self._bag_size)]


def _draw_keys(settings: Settings, random: np.random.Generator, most_draws: int) -> Keys:
    draws = min(_DRAWS_PER_KEY * settings.keys, most_draws)
    shape = (max(settings.workers, draws // settings.batch), settings.batch)
    if settings.distribution == "uniform":
        return random.integers(0, settings.keys, shape)
    ranks = _zipf_ranks(settings.keys, settings.zipf_exponent, random.random(shape))
    keys: Keys = ranks * _SCATTERING_PRIME % settings.keys  # hot rows lie apart in memory
    return keys


def _zipf_ranks(count: int, exponent: float, uniform: Array) -> Positions:
    """Ranks from 0. NumPy's own Zipf has no upper bound, and no exponent of 1 or less.

    The first ranks have their exact weights. Later ones share theirs with neighbours within 0.5%,
    so that a table of any size costs the same.
    """
    later = np.geomspace(1, count, _ZIPF_STEPS).astype(np.int64)
    edges = np.union1d(np.arange(min(count, _EXACT_ZIPF_RANKS)), later)
    widths = np.diff(edges)
    weights = widths * (edges[:-1] + (widths + 1) / 2) ** -exponent
    cumulative = np.concatenate([[0], np.cumsum(weights)])
    ranks: Positions = np.interp(uniform * cumulative[-1], cumulative, edges).astype(np.int64)
    return ranks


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


def _most_holders(sorted_batches: Batches) -> int:
    """The largest number of batches that hold one key, or 1 if they hold none."""
    keys, is_new = sorted_batches.flat, np.ones(len(sorted_batches.flat) + 1, np.bool_)
    is_new[1:-1] = keys[1:] != keys[:-1]
    is_new[sorted_batches.bounds] = True
    return int(np.unique(keys[is_new[:-1]], return_counts=True)[1].max(initial=1))
