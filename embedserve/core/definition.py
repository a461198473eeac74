"""What a table is, apart from its rows."""

from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes

from embedserve.core.dtypes import DTYPES, DType, dtype_name
from embedserve.core.errors import InvalidArgument, NotFound
from embedserve.core.initializers import Initializer, seed_from_name
from embedserve.core.limits import MAX_DIM
from embedserve.core.scalars import as_integer, as_name


@dataclass(frozen=True)
class Projection:
    """A named (table dim, `dim`) matrix. `version` rises each time the matrix is replaced."""

    name: str
    dim: int
    version: int


@dataclass(frozen=True)
class TableDefinition:
    """A table's settings. The server never gives out an `id` twice; a change raises `version`."""

    name: str
    dim: int
    dtype: str = "float32"
    key_limit: int | None = None
    initializer: Initializer | None = None
    deterministic: bool = False
    id: int = 0
    version: int = 0
    projections: tuple[Projection, ...] = ()
    restored_version: int = 0

    def __str__(self) -> str:
        return f"table {self.name!r}"

    @property
    def numpy_dtype(self) -> DType:
        return DTYPES[self.dtype]

    @property
    def mode(self) -> str:
        return "deterministic" if self.deterministic else "fast"

    def projection(self, name: str) -> Projection:
        for projection in self.projections:
            if projection.name == name:
                return projection
        raise NotFound(f"{self} has no projection {name!r}")


def define_table(
    name: str,
    dim: int,
    dtype: Any = "float32",
    key_limit: int | None = None,
    initializer: Initializer | None = None,
) -> TableDefinition:
    """Check the settings that never change, and fix the initializer's seed."""
    name = as_name(name, "a table's name")
    dim = as_integer(dim, f"table {name!r}: dim", 1, MAX_DIM)
    dtype = dtype_name(dtype)
    if key_limit is not None:
        key_limit = as_integer(key_limit, f"table {name!r}: key_limit", 1, 2**63)
    if initializer is not None:
        _check_initializer(name, dtype, initializer)
        if initializer.seed is None:
            initializer = replace(initializer, seed=seed_from_name(name))
    return TableDefinition(name, dim, dtype, key_limit, initializer)


def _check_initializer(name: str, dtype: str, initializer: object) -> None:
    if not isinstance(initializer, Initializer):
        raise InvalidArgument(
            f"table {name!r}: initializer must be Normal, Uniform or None; got {initializer!r}"
        )
    if dtype == "int32":
        raise InvalidArgument(f"table {name!r}: an int32 table starts from zeros only")
    if initializer.largest > float(ml_dtypes.finfo(DTYPES[dtype]).max):
        raise InvalidArgument(f"table {name!r}: {initializer} gives values too large for {dtype}")
