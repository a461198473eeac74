"""A table that a load test works on: made, filled, verified and dropped."""

import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import TypeAlias

import numpy as np

from embedserve import SGD, Client, Error, Table
from embedserve.core.dtypes import Array, Keys, Mask
from embedserve.loadtest.settings import Settings
from embedserve.loadtest.traffic import Traffic

Advance: TypeAlias = Callable[[float], None]  # is told what share of a phase is done

PROJECTION = "loadtest"
_ELEMENTS_PER_STEP = 2**20


def scratch_name() -> str:
    return f"loadtest-{secrets.token_hex(6)}"


@contextmanager
def scratch_table(
    client: Client, name: str, settings: Settings, *, trained: bool
) -> Iterator[Table]:
    try:
        yield client.create_table(
            name,
            settings.dim,
            settings.dtype,
            optimizer=SGD(lr=1) if trained else None,  # the one whose steps are exact in any order
            deterministic=settings.deterministic,
            rounding="nearest" if trained and settings.dtype != "float32" else None,
        )
    except BaseException as failure:
        try:
            client.drop_table(name, missing_ok=True)
        except Error:
            failure.add_note(f"the scratch table {name!r} may be left behind")
        raise
    try:
        client.drop_table(name, missing_ok=True)
    except Error as error:
        error.add_note(f"the scratch table {name!r} is left behind")
        raise


class Scratch:
    """It has a row for each key below `settings.keys`, and for each key that was recorded."""

    def __init__(self, table: Table, settings: Settings, traffic: Traffic) -> None:
        self.table, self.settings, self.traffic = table, settings, traffic
        recorded = np.unique(traffic.recorded.keys.flat if traffic.recorded else np.arange(0))
        self._below, self._above = recorded[recorded < 0], recorded[recorded >= settings.keys]
        self.row_count = len(self._below) + settings.keys + len(self._above)
        self._matrix: Array | None = None
        self._step = _ELEMENTS_PER_STEP // max(settings.dim, settings.projection_dim)

    def project(self) -> None:
        shape = (self.settings.dim, self.settings.projection_dim)
        self._matrix = np.random.default_rng(self.settings.seed).integers(-1, 2, shape, np.int8)
        self.table.set_projection(PROJECTION, self._matrix)

    def fill(self, advance: Advance) -> None:
        """Give every key a row, so that reads find rows and pushes meet a table at full size."""
        with self.table.writer() as writer:
            for keys in self._parts(advance):
                writer.set(keys, self.traffic.first_rows(keys))

    def verify(self, advance: Advance) -> list[str]:
        """Read everything back. Returns a sentence for each way in which it differs."""
        rows, projections = _Comparison("rows"), _Comparison("projected rows")
        sums = _Comparison("pooled rows", "the bag from key")
        for keys, expected in self.traffic.expected_rows(self._parts(advance)):
            rows.add(keys, expected, *self.table.get(keys, return_found=True))
            if self._matrix is not None:
                projected = self.table.get(keys, projection=PROJECTION, return_found=True)
                projections.add(keys, expected.astype(np.float32) @ self._matrix, *projected)
            if self.traffic.in_bags:
                offsets = np.arange(0, len(keys), self.settings.bag_size)
                pooled = self.table.pool(keys, offsets)
                sums.add(keys[offsets], np.add.reduceat(expected, offsets), pooled)
        differences = [str(each) for each in (rows, projections, sums) if each.wrong]
        if (count := self.table.count()) != self.row_count:
            differences.append(f"the table has {count:,} rows; expected {self.row_count:,}")
        return differences

    def _parts(self, advance: Advance) -> Iterator[Keys]:
        """All keys, ascending."""
        done, step, count = 0, self._step, self.settings.keys
        for keys in chain(
            (self._below[at : at + step] for at in range(0, len(self._below), step)),
            (np.arange(at, min(at + step, count)) for at in range(0, count, step)),
            (self._above[at : at + step] for at in range(0, len(self._above), step)),
        ):
            yield keys
            done += len(keys)
            advance(done / self.row_count)


class _Comparison:
    def __init__(self, what: str, owner: str = "key") -> None:
        self.wrong, self._what, self._owner, self._example = 0, what, owner, ""

    def add(self, keys: Keys, expected: Array, rows: Array, found: Mask | None = None) -> None:
        found = np.ones(len(keys), np.bool_) if found is None else found
        with np.errstate(over="ignore"):  # a projection is rounded once, as the server does it
            expected = expected.astype(rows.dtype)
        differs = rows != expected
        wrong = differs.any(axis=1) | ~found
        if wrong.any() and not self.wrong:
            row = wrong.argmax()
            column = differs[row].argmax()
            what = f"{rows[row, column]} in column {column}, not {expected[row, column]}"
            self._example = f"{self._owner} {keys[row]} has {what if found[row] else 'no row'}"
        self.wrong += int(wrong.sum())

    def __str__(self) -> str:
        return f"wrong {self._what}: {self.wrong:,} ({self._example})"
