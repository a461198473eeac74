"""What a table is, apart from its rows."""

from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

import ml_dtypes

from embedserve.core.dtypes import DTYPES, DType, dtype_name
from embedserve.core.errors import InvalidArgument, NotFound
from embedserve.core.initializers import Initializer, seed_from_name
from embedserve.core.limits import MAX_DIM
from embedserve.core.optimizers import Optimizer
from embedserve.core.scalars import as_flag, as_integer, as_name, as_number

Rounding: TypeAlias = Literal["nearest", "stochastic"]

# Begins the name of a hidden table. Users' names are printable, so none of them can.
HIDDEN = "\0"
_POLICIES = ("ttl_s", "max_rows", "min_count")
_NOT_REPRODUCIBLE = {
    "ttl_s": "what expires depends on the clock",
    "max_rows": "what is evicted depends on the number of shards",
}
_LONGEST_TTL_S = 10**10


class TableRef(NamedTuple):
    """How a request names a table: by id if it has one, and at one version if it has one."""

    name: str = ""
    id: int = 0
    version: int = 0


@dataclass(frozen=True)
class Projection:
    """A named (table dim, `dim`) matrix. `version` rises each time the matrix is replaced."""

    name: str
    dim: int
    version: int


@dataclass(frozen=True)
class Kept:
    """Marks the rows that table `table_id` had until `model` was published as `replaced_by`.

    That publish replaced `count` tables, this one under `name`. The first of their marks also has
    the ids of the tables that it `created`.
    """

    table_id: int
    model: str
    replaced_by: int
    name: str
    count: int
    created: tuple[int, ...] = ()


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
    optimizer: Optimizer | None = None
    ttl_s: float | None = None
    max_rows: int | None = None
    min_count: int | None = None
    # The table whose rows this one took over at `restored_version`, if not from a snapshot.
    adopted_id: int = 0
    padding_key: int | None = None  # signed, as keys are
    rounding: Rounding | None = None  # of optimizer steps; None is nearest, but not by choice
    # Rises each time the optimizer's state starts anew. Only the server knows these three.
    state_epoch: int = field(default=0, compare=False)
    former_ids: tuple[int, ...] = field(default=(), compare=False, repr=False)  # see `lineage`
    created_as: "TableDefinition | None" = field(default=None, compare=False, repr=False)
    # The publish that these rows came from, if one did.
    model: str = ""
    published_version: int = 0
    kept: Kept | None = None

    def __str__(self) -> str:
        return f"hidden table {self.id}" if self.is_hidden else f"table {self.name!r}"

    @property
    def is_hidden(self) -> bool:
        """Whether it is the server's own: a kept version, or a follower's copy in the making."""
        return self.name.startswith(HIDDEN)

    @cached_property
    def ref(self) -> TableRef:
        """Names this version of this table."""
        return TableRef(self.name, self.id, self.version)

    @cached_property
    def non_defaults(self) -> dict[str, Any]:
        """The fields that are stored. Cached, since every image lists every table."""
        given = ((each, getattr(self, each.name)) for each in fields(self))
        return {each.name: value for each, value in given if value != each.default}

    @cached_property
    def numpy_dtype(self) -> DType:
        return DTYPES[self.dtype]

    @cached_property
    def mode(self) -> str:
        return "deterministic" if self.deterministic else "fast"

    @cached_property
    def state_dim(self) -> int:
        """Stochastic rounding keeps each row's count of steps after the optimizer's own state."""
        return self.optimizer.state_dim(self.dim) + self.is_stochastic if self.optimizer else 0

    @cached_property
    def is_stochastic(self) -> bool:
        return self.rounding == "stochastic"

    @cached_property
    def evicts(self) -> bool:
        return self.ttl_s is not None or self.max_rows is not None

    def check_has_optimizer(self) -> Optimizer:
        if self.optimizer is None:
            raise InvalidArgument(f"{self} was created without an optimizer; alter it to have one")
        return self.optimizer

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
    padding_key: int | None = None,
    **changeable: Any,
) -> TableDefinition:
    """Check the settings, and fix the initializer's seed."""
    name = as_name(name, "a table's name")
    dim = as_integer(dim, f"table {name!r}: dim", 1, MAX_DIM)
    dtype = dtype_name(dtype)
    if key_limit is not None:
        key_limit = as_integer(key_limit, f"table {name!r}: key_limit", 1, 2**63)
    if initializer is not None:
        _check_initializer(name, dtype, initializer)
        if initializer.seed is None:
            initializer = replace(initializer, seed=seed_from_name(name))
    if padding_key is not None:
        low, high = (-(2**63), 2**64 - 1) if key_limit is None else (0, key_limit - 1)
        padding_key = as_integer(padding_key, f"table {name!r}: padding_key", low, high)
        padding_key -= 2**64 * (padding_key >= 2**63)
    fixed = name, dim, dtype, key_limit, initializer
    return _checked(TableDefinition(*fixed, padding_key=padding_key, **changeable))


def altered(table: TableDefinition, **changes: Any) -> TableDefinition:
    """The definition with `changes`, among which `lr` and `weight_decay` are the optimizer's.

    Those two keep its state. An `optimizer` other than the present one starts from zeros.
    """
    has_optimizer = "optimizer" in changes
    if rates := {key: changes.pop(key) for key in ("lr", "weight_decay") if key in changes}:
        if has_optimizer:
            raise InvalidArgument(f"{table}: give {' and '.join(rates)} in the new optimizer")
        changes["optimizer"] = replace(table.check_has_optimizer(), **rates)
    for policy in _POLICIES:
        if policy in changes and getattr(table, policy) is None:
            raise InvalidArgument(f"{table} was created without {policy}, and cannot gain it")
    later = _checked(replace(table, **changes, created_as=table.created_as or table))
    if later.is_stochastic != table.is_stochastic:
        if not has_optimizer and table.state_dim > table.is_stochastic:
            raise InvalidArgument(
                f"{table}: another rounding starts the optimizer's state anew; "
                "if that is meant, give the optimizer too"
            )
    elif not has_optimizer or later.optimizer == table.optimizer:
        return later
    return replace(later, state_epoch=table.state_epoch + 1)


def _checked(table: TableDefinition) -> TableDefinition:
    if table.optimizer is not None:
        if not isinstance(table.optimizer, Optimizer):
            raise InvalidArgument(
                f"{table}: optimizer must be SGD, Adagrad, RowwiseAdagrad or Adam; "
                f"got {table.optimizer!r}"
            )
        if table.dtype == "int32":
            raise InvalidArgument(f"{table}: an int32 table cannot have an optimizer")
    _check_rounding(table)
    numbers: dict[str, Any] = {"deterministic": as_flag(table.deterministic, "deterministic")}
    for policy in ("max_rows", "min_count"):
        if (count := getattr(table, policy)) is not None:
            numbers[policy] = as_integer(count, f"{table}: {policy}", 1, 2**60)
    if table.ttl_s is not None:
        numbers["ttl_s"] = as_number(table.ttl_s, f"{table}: ttl_s")
        if not 0 < table.ttl_s <= _LONGEST_TTL_S:
            raise InvalidArgument(
                f"{table}: ttl_s must be in (0, {_LONGEST_TTL_S}]; got {table.ttl_s}"
            )
    for policy, reason in _NOT_REPRODUCIBLE.items():
        if table.deterministic and getattr(table, policy) is not None:
            raise InvalidArgument(f"{table} cannot be deterministic with {policy}: {reason}")
    return replace(table, **numbers)


def _check_rounding(table: TableDefinition) -> None:
    rounding = table.rounding
    if rounding is not None and not (isinstance(rounding, str) and rounding in get_args(Rounding)):
        raise InvalidArgument(f"{table}: rounding must be nearest or stochastic; got {rounding!r}")
    if table.is_stochastic and not (table.numpy_dtype.itemsize == 2 and table.optimizer):
        raise InvalidArgument(
            f"{table}: stochastic rounding is for the steps of an optimizer on rows of float16 "
            "or bfloat16"
        )


def _check_initializer(name: str, dtype: str, initializer: object) -> None:
    if not isinstance(initializer, Initializer):
        raise InvalidArgument(
            f"table {name!r}: initializer must be Normal, Uniform or None; got {initializer!r}"
        )
    if dtype == "int32":
        raise InvalidArgument(f"table {name!r}: an int32 table starts from zeros only")
    if initializer.largest > float(ml_dtypes.finfo(DTYPES[dtype]).max):
        raise InvalidArgument(f"table {name!r}: {initializer} gives values too large for {dtype}")
