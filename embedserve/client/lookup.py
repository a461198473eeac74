"""Users' keys, as a read that can be made anew when its table changes."""

from typing import Any

from embedserve.core.bags import as_bags
from embedserve.core.definition import TableDefinition
from embedserve.core.inputs import as_keys
from embedserve.core.reads import Read, Result
from embedserve.core.scalars import as_name


class Lookup:
    """Reads keys of any shape, and gives the result that shape again."""

    def __init__(self, keys: Any, projection: str | None = None, **options: Any) -> None:
        self._keys, self._options = keys, options
        self._projection = "" if projection is None else as_name(projection, "a projection's name")
        self._shape: tuple[int, ...] = ()

    def read(self, table: TableDefinition) -> Read:
        keys = as_keys(table, self._keys)
        self._shape = keys.shape
        return Read(table, keys.reshape(-1), projection=self._projection, **self._options)

    def shaped(self, result: Result) -> Result:
        return Result(
            result.rows.reshape(*self._shape, result.rows.shape[1]),
            None if result.found is None else result.found.reshape(self._shape),
            result.projection_version,
        )


class Pooling(Lookup):
    """Reads one row a bag."""

    def __init__(
        self,
        keys: Any,
        offsets: Any = None,
        weights: Any = None,
        *,
        mode: str,
        include_last_offset: bool,
        **options: Any,
    ) -> None:
        super().__init__(keys, **options)
        self._offsets, self._weights = offsets, weights
        self._mode, self._include_last_offset = mode, include_last_offset

    def read(self, table: TableDefinition) -> Read:
        read = super().read(table)
        bags = as_bags(
            table,
            self._shape,
            self._offsets,
            self._weights,
            mode=self._mode,
            include_last_offset=self._include_last_offset,
        )
        return read.pooled(bags, mean=self._mode == "mean")

    def shaped(self, result: Result) -> Result:
        return result
