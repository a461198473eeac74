"""Users' keys, as a read that can be made anew when its table changes."""

from dataclasses import dataclass
from typing import Any

from embedserve.core.bags import as_bags
from embedserve.core.definition import TableDefinition
from embedserve.core.inputs import as_keys
from embedserve.core.reads import Missing, Read, Result
from embedserve.core.scalars import as_name


@dataclass(slots=True)
class Lookup:
    """Reads keys of any shape, and gives the result that shape again."""

    keys: Any
    missing: Missing = "initial"
    projection: str | None = None
    with_found: bool = False
    omit_rows: bool = False
    table: TableDefinition | None = None  # of the last attempt, which all shards were asked for
    _shape: tuple[int, ...] | None = None  # unless it is flat

    def read(self, table: TableDefinition) -> Read:
        keys, self.table = as_keys(table, self.keys), table
        if keys.ndim != 1:
            self._shape, keys = keys.shape, keys.reshape(-1)
        projection = "" if self.projection is None else as_projection_name(self.projection)
        missing, with_found, omit_rows = self.missing, self.with_found, self.omit_rows
        return Read(table, keys, missing, projection, with_found, omit_rows, allows_places=True)

    def finish(self, result: Result) -> Result:
        """In arrays of the caller's own, and in the shape of the keys."""
        if result.places is not None:
            result = result.copy()
        if self._shape is not None:
            result.rows = result.rows.reshape(*self._shape, result.rows.shape[1])
            result.found = None if result.found is None else result.found.reshape(self._shape)
        return result


@dataclass(slots=True)
class Pooling(Lookup):
    """Reads one row a bag."""

    offsets: Any = None
    weights: Any = None
    mode: str = "sum"
    include_last_offset: bool = False

    def read(self, table: TableDefinition) -> Read:
        keys, self.table = as_keys(table, self.keys), table
        bags = as_bags(
            table,
            keys.shape,
            self.offsets,
            self.weights,
            mode=self.mode,
            include_last_offset=self.include_last_offset,
        )
        projection = "" if self.projection is None else as_projection_name(self.projection)
        mean = self.mode == "mean"
        return Read(table, keys.reshape(-1), self.missing, projection, bags=bags, mean=mean)


def as_projection_name(given: object) -> str:
    return as_name(given, "a projection's name")
