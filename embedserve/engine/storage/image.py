"""An image: a shard at one moment. Checkpoints, named snapshots and restores are all images."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any

from embedserve.core.catalog import CHANGEABLE_SETTINGS, FIXED_SETTINGS, Catalog, Matrices
from embedserve.core.definition import HIDDEN, Projection, TableDefinition, define_table
from embedserve.core.dtypes import Array, Keys, Mask
from embedserve.core.limits import MIB
from embedserve.engine.index.stamps import shifted_stamps
from embedserve.engine.ordering.dedup import Position
from embedserve.engine.ordering.groups import Group, GroupKey
from embedserve.engine.storage.disk import Disk
from embedserve.engine.storage.encoding import stored
from embedserve.engine.storage.entries import Matrix, RankTaken, RestorePrepared, by_projection
from embedserve.engine.storage.records import FileRef, RecordReader, RecordWriter, reporting_damage

# The log's syncs wait behind any unsynced data, so an image is synced as it is written.
_SYNC_EVERY_BYTES = 16 * MIB
# Encoding holds the GIL, so records are kept small.
_WRITERS_PER_RECORD = 2_048


@stored("Head")
@dataclass(frozen=True)
class Head:
    """`row_counts` follows `catalog.tables`, and is empty where they were not known ahead.

    `time_ms` is by the wall clock. The rows' times are by one that was `clock_offset_ms` ahead.
    """

    time_ms: int
    catalog: Catalog
    row_counts: tuple[int, ...] = ()
    forgotten_ms: int = 0
    restore: RestorePrepared | None = None
    clock_offset_ms: int = 0


@stored("Writers")
@dataclass(frozen=True)
class Writers:
    """Each is the writer in hex, and then the fields of its `Position`. The oldest is first."""

    positions: list[tuple[Any, ...]]


@stored("Forgotten")
@dataclass(frozen=True)
class Forgotten:
    """The `used_cells` of `ForgottenWriters`."""

    cells: Array
    sent_ms: Array


@stored("Epochs")
@dataclass(frozen=True)
class Epochs:
    """Each is (client, epoch), oldest first."""

    epochs: list[tuple[int, int]]


@stored("OpenGroup")
@dataclass(frozen=True)
class OpenGroup:
    table: int
    name: str
    first_step: int
    next_steps: list[int]
    left: list[int]
    torn: bool


@stored("Feed")
@dataclass(frozen=True)
class SavedFeed:
    """A table's `History`. Each of `epochs` is (epoch, the count at its start)."""

    table: int
    epochs: list[tuple[int, int]]
    position: int
    deletion_count: int
    deleted: Keys


@stored("Rows")
@dataclass(frozen=True)
class Rows:
    table: int
    keys: Keys
    arrays: dict[str, Array]

    def take(self, kept: Mask) -> "Rows":
        arrays = {name: array[kept] for name, array in self.arrays.items()}
        return Rows(self.table, self.keys[kept], arrays)

    def later_by(self, shift_ms: int) -> "Rows":
        """The same rows, with their write times moved forward by `shift_ms`."""
        if not shift_ms or "written" not in self.arrays:
            return self
        written = shifted_stamps(self.arrays["written"], shift_ms)
        return replace(self, arrays=self.arrays | {"written": written})


@dataclass
class Summary:
    """All of an image but its rows."""

    head: Head
    matrices: Matrices = field(default_factory=dict)
    positions: list[tuple[bytes, Position]] = field(default_factory=list)
    groups: dict[GroupKey, Group] = field(default_factory=dict)
    forgotten: Forgotten | None = None
    epochs: list[tuple[int, int]] = field(default_factory=list)
    feeds: list[SavedFeed] = field(default_factory=list)


def write_image(
    disk: Disk, path: Path, number: int, summary: Summary, rows: Iterable[Rows]
) -> FileRef:
    """Write and sync the file, or leave none."""
    writer, unsynced_bytes = RecordWriter(disk, path, b"IMAG"), 0
    try:
        for record, value in enumerate(chain(_values_of(summary), rows), 1):
            unsynced_bytes += writer.append(value, record)
            if unsynced_bytes >= _SYNC_EVERY_BYTES:
                writer.file.sync()
                unsynced_bytes = 0
        writer.file.sync()
    except BaseException:
        writer.discard()
        raise
    writer.close()
    return FileRef(number, writer.mark, writer.size_bytes)


class ImageReader:
    """Reads `summary` at once. `rows` reads the rest, once."""

    def __init__(self, disk: Disk, path: Path, ref: FileRef) -> None:
        self.file = RecordReader(disk, path, b"IMAG", ref)
        self.rows: Iterator[Rows] = iter(())
        try:
            with reporting_damage(path):
                self.summary = self._read_summary()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self.file.close()

    def _read_summary(self) -> Summary:
        values = self.file.values()
        head = next(values, None)
        if not isinstance(head, Head):
            raise self.file.damaged("it has no head")
        for table in head.catalog.tables:
            _check_definition(table)
        summary = Summary(head)
        for value in values:
            match value:
                case Matrix():
                    summary.matrices |= by_projection([value])
                case Writers():
                    summary.positions += [_position_of(*kept) for kept in value.positions]
                case Forgotten():
                    summary.forgotten = value
                case Epochs():
                    summary.epochs += value.epochs
                case SavedFeed():
                    summary.feeds.append(value)
                case OpenGroup():
                    summary.groups[GroupKey(value.table, value.name)] = Group(
                        value.first_step, list(value.next_steps), set(value.left), value.torn
                    )
                case RankTaken():
                    group = summary.groups[GroupKey(value.table, value.name)]
                    group.holders[value.rank] = value.holder
                case _:
                    self.rows = chain([value], values)
                    break
        return summary


def _position_of(writer: str, *fields: Any) -> tuple[bytes, Position]:
    position = Position(*fields)
    gaps = tuple((a, b, c, d) for a, b, c, d in position.gaps)  # JSON has made lists of them
    return bytes.fromhex(writer), position._replace(gaps=gaps)


def _check_definition(table: TableDefinition) -> None:
    """A snapshot may come from anywhere, and its definitions go into a live catalog."""
    settings = {name: getattr(table, name) for name in (*FIXED_SETTINGS, *CHANGEABLE_SETTINGS)}
    define_table(table.name.removeprefix(HIDDEN), deterministic=table.deterministic, **settings)
    if not all(isinstance(projection, Projection) for projection in table.projections):
        raise ValueError(f"{table} has something other than a projection")


def _values_of(summary: Summary) -> Iterator[object]:
    yield summary.head
    for (table, projection), matrix in summary.matrices.items():
        yield Matrix(table, projection, matrix)
    for start in range(0, len(summary.positions), _WRITERS_PER_RECORD):
        some = summary.positions[start : start + _WRITERS_PER_RECORD]
        yield Writers([(writer.hex(), *position) for writer, position in some])
    if summary.forgotten and len(summary.forgotten.cells):
        yield summary.forgotten
    if summary.epochs:
        yield Epochs(summary.epochs)
    yield from summary.feeds
    for key, group in summary.groups.items():
        yield OpenGroup(*key, group.first_step, group.next_steps, sorted(group.left), group.torn)
        for rank, holder in group.holders.items():
            yield RankTaken.of(key, rank, holder)
