"""Table definitions and references to them."""

from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any, TypeAlias

from google.protobuf.message import Message

from embedserve.core.definition import (
    Projection,
    Rounding,
    TableDefinition,
    TableRef,
    define_table,
)
from embedserve.core.dtypes import FLOAT32
from embedserve.core.errors import InvalidArgument
from embedserve.core.initializers import Initializer, Normal, Uniform
from embedserve.core.optimizers import OPTIMIZERS, Optimizer
from embedserve.v1 import common_pb2, tables_pb2
from embedserve.wire.messages.payload import WIRE_DTYPES, dtype_from

Resolve: TypeAlias = Callable[[TableRef], TableDefinition]

_OPTIMIZERS = {
    getattr(tables_pb2.Optimizer, f"KIND_{name.upper()}"): kind for name, kind in OPTIMIZERS.items()
}
_ROUNDINGS: dict[int, Rounding | None] = {
    tables_pb2.ROUNDING_UNSPECIFIED: None,
    tables_pb2.ROUNDING_NEAREST: "nearest",
    tables_pb2.ROUNDING_STOCHASTIC: "stochastic",
}


def encode_table(table: TableDefinition) -> tables_pb2.Table:
    initializer = table.initializer
    return tables_pb2.Table(
        name=table.name,
        dim=table.dim,
        dtype=WIRE_DTYPES[table.numpy_dtype],
        key_limit=table.key_limit,
        padding_key=table.padding_key,
        normal=asdict(initializer) if isinstance(initializer, Normal) else None,
        uniform=asdict(initializer) if isinstance(initializer, Uniform) else None,
        deterministic=table.deterministic,
        id=table.id,
        version=table.version,
        projections=[asdict(projection) for projection in table.projections],
        restored_version=table.restored_version,
        adopted_id=table.adopted_id,
        model=table.model,
        published_version=table.published_version,
        optimizer=_encode_optimizer(table.optimizer) if table.optimizer else None,
        rounding=_encode_rounding(table.rounding),
        ttl_s=table.ttl_s,
        max_rows=table.max_rows,
        min_count=table.min_count,
    )


def decode_new_table(message: tables_pb2.Table, deterministic: bool = False) -> TableDefinition:
    """The settings that a user chooses, checked. `deterministic` is the default mode."""
    given = given_fields(message, "deterministic", "ttl_s", "max_rows", "min_count")
    return define_table(
        message.name,
        message.dim,
        dtype_from(message.dtype, FLOAT32, f"table {message.name!r}"),
        message.key_limit if message.HasField("key_limit") else None,
        _decode_initializer(message),
        message.padding_key if message.HasField("padding_key") else None,
        optimizer=_decode_optimizer(message.optimizer) if message.HasField("optimizer") else None,
        rounding=_decode_rounding(message.rounding),
        **{"deterministic": deterministic} | given,
    )


def decode_table(message: tables_pb2.Table) -> TableDefinition:
    return replace(
        decode_new_table(message),
        id=message.id,
        version=message.version,
        projections=tuple(Projection(p.name, p.dim, p.version) for p in message.projections),
        restored_version=message.restored_version,
        adopted_id=message.adopted_id,
        model=message.model,
        published_version=message.published_version,
    )


def encode_changes(changes: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `altered`, as fields of an `AlterTableRequest`."""
    encoders: dict[str, Any] = {"optimizer": _encode_optimizer, "rounding": _encode_rounding}
    return changes | {key: encoders[key](changes[key]) for key in encoders.keys() & changes}


def decode_changes(request: tables_pb2.AlterTableRequest) -> dict[str, Any]:
    changes = {field.name: value for field, value in request.ListFields() if field.name != "table"}
    decoders: dict[str, Any] = {"optimizer": _decode_optimizer, "rounding": _decode_rounding}
    return changes | {key: decoders[key](changes[key]) for key in decoders.keys() & changes}


def encode_ref(ref: TableRef, message: common_pb2.TableRef) -> None:
    message.name, message.id, message.version = ref


def decode_ref(ref: common_pb2.TableRef) -> TableRef:
    return TableRef(ref.name, ref.id, ref.version)


def given_fields(message: Message, *names: str) -> dict[str, Any]:
    return {field.name: value for field, value in message.ListFields() if field.name in names}


def _encode_optimizer(optimizer: Optimizer) -> tables_pb2.Optimizer:
    return tables_pb2.Optimizer(kind=f"KIND_{optimizer.kind.upper()}", **asdict(optimizer))


def _decode_optimizer(message: tables_pb2.Optimizer) -> Optimizer:
    if message.kind not in _OPTIMIZERS:
        raise InvalidArgument("an optimizer needs a known kind, such as KIND_ADAGRAD")
    kind, settings = _OPTIMIZERS[message.kind], given_fields(message, "eps", "betas")
    for setting in settings:
        if not hasattr(kind, setting):
            raise InvalidArgument(f"{kind.__name__} has no {setting}")
    if "betas" in settings:
        settings["betas"] = tuple(settings["betas"])
    return kind(message.lr, weight_decay=message.weight_decay, **settings)


def _encode_rounding(rounding: Rounding | None) -> str:
    return f"ROUNDING_{(rounding or 'unspecified').upper()}"


def _decode_rounding(number: int) -> Rounding | None:
    if number not in _ROUNDINGS:
        raise InvalidArgument(f"there is no rounding {number}")
    return _ROUNDINGS[number]


def _decode_initializer(message: tables_pb2.Table) -> Initializer | None:
    normal, uniform = message.normal, message.uniform
    if message.HasField("normal"):
        seed = normal.seed if normal.HasField("seed") else None
        return Normal(mean=normal.mean, std=normal.std, seed=seed)
    if message.HasField("uniform"):
        return Uniform(
            uniform.low, uniform.high, uniform.seed if uniform.HasField("seed") else None
        )
    return None
