"""`embedserve table ...`."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import MISSING, asdict, fields
from typing import Annotated, Any, Literal

from typer import Argument, Option, Typer

from embedserve import InvalidArgument, Normal, TableDefinition, Uniform
from embedserve.cli.options import (
    AsJson,
    Dim,
    DType,
    Mode,
    Server,
    SlowServer,
    TableName,
    calls_server,
)
from embedserve.cli.output import console, grid, print_json
from embedserve.client.advice import RoundingWarning
from embedserve.core.definition import Rounding
from embedserve.core.optimizers import OPTIMIZERS, Optimizer

app = Typer(help="Create, inspect, alter, rename and drop tables.", no_args_is_help=True)


def _training(metavar: str | None, help: str) -> Any:
    return Option(metavar=metavar, help=help, rich_help_panel="Training")


def _policy(*names: str, metavar: str, help: str) -> Any:
    return Option(*names, metavar=metavar, help=help, rich_help_panel="Eviction and admission")


_Optimizer = Annotated[
    Literal["sgd", "adagrad", "rowwise_adagrad", "adam"] | None,
    _training(None, "How gradients step a row."),
]
_Eps = Annotated[float | None, _training("NUMBER", "Added to the divisor; not for sgd.")]
_Betas = Annotated[tuple[float, float] | None, _training("B1 B2", "Adam's decay rates.")]
_Rounding = Annotated[Rounding | None, _training(None, "Of steps, in half precision.")]
_Lr = Annotated[float | None, _training("RATE", "The learning rate.")]
_WeightDecay = Annotated[float | None, _training("RATE", "Times a row, added to its gradient.")]
_Ttl = Annotated[
    float | None, _policy("--ttl", metavar="SECONDS", help="Evict rows unwritten for this long.")
]
_MaxRows = Annotated[
    int | None, _policy(metavar="N", help="Past this, evict the least recently written.")
]
_MinCount = Annotated[int | None, _policy(metavar="N", help="A key's Nth update makes its row.")]


@app.command()
@calls_server
def create(
    server: Server,
    name: TableName,
    dim: Dim,
    dtype: DType = "float32",
    key_limit: Annotated[
        int | None, Option(metavar="N", help="Refuse keys outside 0 to N - 1.")
    ] = None,
    padding_key: Annotated[
        int | None, Option(metavar="KEY", help="Reads as zeros, and is never written.")
    ] = None,
    normal: Annotated[
        tuple[float, float] | None, Option(metavar="MEAN STD", help="Start rows at random.")
    ] = None,
    uniform: Annotated[
        tuple[float, float] | None, Option(metavar="LOW HIGH", help="Start rows at random.")
    ] = None,
    seed: Annotated[
        int | None, Option(metavar="N", show_default="from the name", help="Of random rows.")
    ] = None,
    deterministic: Mode = None,
    optimizer: _Optimizer = None,
    lr: _Lr = None,
    weight_decay: _WeightDecay = None,
    eps: _Eps = None,
    betas: _Betas = None,
    rounding: _Rounding = None,
    ttl_s: _Ttl = None,
    max_rows: _MaxRows = None,
    min_count: _MinCount = None,
    exist_ok: Annotated[bool, Option("--exist-ok", help="An equal table will do.")] = False,
    as_json: AsJson = False,
) -> None:
    """Create a table. Its rows start as zeros, unless --normal or --uniform is given."""
    initializer: Normal | Uniform | None = None
    if normal and uniform:
        raise InvalidArgument("give --normal or --uniform, not both")
    if normal:
        initializer = Normal(mean=normal[0], std=normal[1], seed=seed)
    elif uniform:
        initializer = Uniform(*uniform, seed=seed)
    elif seed is not None:
        raise InvalidArgument("--seed needs --normal or --uniform")
    rule = _optimizer(optimizer, _given(lr=lr, weight_decay=weight_decay, eps=eps, betas=betas))
    with server.connect() as client, _printing_advice():
        table = client.create_table(
            name,
            dim,
            dtype,
            key_limit=key_limit,
            initializer=initializer,
            padding_key=padding_key,
            optimizer=rule,
            rounding=rounding,
            deterministic=deterministic,
            ttl_s=ttl_s,
            max_rows=max_rows,
            min_count=min_count,
            exist_ok=exist_ok,
        )
    _show(table.definition, as_json)


@app.command("list")
@calls_server
def list_tables(server: Server, as_json: AsJson = False) -> None:
    """List the tables."""
    with server.connect() as client:
        tables = sorted(client.list_tables(), key=lambda table: table.name)
    if as_json:
        print_json({"tables": [_as_json(table) for table in tables]})
    else:
        rows = [(table.name, table.dim, table.dtype, table.mode) for table in tables]
        console().print(grid(("name", ">dim", "dtype", "mode"), rows))


@app.command()
@calls_server
def describe(server: Server, name: TableName, as_json: AsJson = False) -> None:
    """Show a table's definition and how many rows it has."""
    with server.connect() as client:
        table = client.table(name)
        _show(table.definition, as_json, rows=table.count())


@app.command()
@calls_server
def hot(
    server: Server,
    name: TableName,
    k: Annotated[int, Option("-k", metavar="N", help="How many keys to show.")] = 10,
    pushed: Annotated[bool, Option("--pushed", help="Of pushes, instead of reads.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show the keys that are read most, and each shard's share of the table's traffic."""
    with server.connect() as client:
        found = client.table(name).hot_keys(k, pushed=pushed)
    traffic = "pushes" if pushed else "reads"
    if as_json:
        keys = [asdict(each) | {"key": str(each.key)} for each in found.keys]
        print_json({"table": name, "traffic": traffic} | asdict(found) | {"keys": keys})
    elif not any(found.shard_shares):
        print(f"table {name!r} has had no recent {traffic}")
    else:
        rows = [(each.key, f"{each.share:.2%}", each.shard) for each in found.keys]
        console().print(grid((">key", f">share of {traffic}", ">shard"), rows))
        print(f"estimated from a sample of {found.sampled:,} keys\n")
        shards = [(shard, f"{share:.1%}") for shard, share in enumerate(found.shard_shares)]
        console().print(grid((">shard", f">share of {traffic}"), shards))


@app.command()
@calls_server
def alter(
    server: Server,
    name: TableName,
    deterministic: Annotated[
        bool | None, Option("--deterministic/--fast", help="Switch to this mode.")
    ] = None,
    optimizer: _Optimizer = None,
    lr: _Lr = None,
    weight_decay: _WeightDecay = None,
    eps: _Eps = None,
    betas: _Betas = None,
    rounding: _Rounding = None,
    ttl_s: _Ttl = None,
    max_rows: _MaxRows = None,
    min_count: _MinCount = None,
    as_json: AsJson = False,
) -> None:
    """Change a table's settings while it serves. Another optimizer starts with a state of zeros."""
    rates = _given(lr=lr, weight_decay=weight_decay)
    rule = _optimizer(optimizer, _given(eps=eps, betas=betas) | (rates if optimizer else {}))
    changes = {"optimizer": rule} if rule else rates
    changes |= _given(deterministic=deterministic, rounding=rounding)
    changes |= _given(ttl_s=ttl_s, max_rows=max_rows, min_count=min_count)
    if not changes:
        raise InvalidArgument("nothing to alter: give a setting, such as --lr or --fast")
    with server.connect() as client, _printing_advice():
        _show(client.table(name).alter(**changes), as_json)


@app.command()
@calls_server
def rename(
    server: SlowServer,
    name: TableName,
    new_name: Annotated[str, Argument(metavar="NEW_NAME", help="The name that it takes.")],
    replace: Annotated[bool, Option("--replace", help="A table of that name gives way.")] = False,
) -> None:
    """Give a table another name, at once."""
    with server.connect() as client:
        client.table(name).rename(new_name, replace=replace)
    print(f"table {name!r} is now {new_name!r}")


@app.command()
@calls_server
def drop(
    server: Server,
    name: TableName,
    missing_ok: Annotated[bool, Option("--missing-ok", help="It need not exist.")] = False,
) -> None:
    """Drop a table and all its rows."""
    with server.connect() as client:
        client.drop_table(name, missing_ok=missing_ok)
    print(f"table {name!r} is gone")


@contextmanager
def _printing_advice() -> Iterator[None]:
    """As plain lines, without Python's file and source line."""
    with warnings.catch_warnings(record=True, action="always", category=RoundingWarning) as caught:
        yield
    for warning in caught or ():
        print("embedserve: warning:", warning.message, file=sys.stderr)


def _given(**settings: Any) -> dict[str, Any]:
    return {setting: value for setting, value in settings.items() if value is not None}


def _optimizer(kind: str | None, settings: dict[str, Any]) -> Optimizer | None:
    defaults = {field.name: field.default for field in fields(OPTIMIZERS[kind])} if kind else {}
    for setting in settings:
        if setting not in defaults:
            fault = f"does not go with {kind}" if kind else "needs --optimizer"
            raise InvalidArgument(f"--{setting.replace('_', '-')} {fault}")
    if kind is None:
        return None
    if settings.get("lr", defaults["lr"]) is MISSING:
        raise InvalidArgument(f"--optimizer {kind} needs --lr")
    return OPTIMIZERS[kind](**settings)


def _show(table: TableDefinition, as_json: bool, **counts: int) -> None:
    if as_json:
        print_json(_as_json(table) | counts)
        return
    projections = [f"{p.name} (dim {p.dim}, version {p.version})" for p in table.projections]
    facts = {
        "name": table.name,
        "dim": table.dim,
        "dtype": table.dtype,
        "mode": table.mode,
        "key limit": table.key_limit or "none",
        "padding key": "none" if table.padding_key is None else table.padding_key,
        "initializer": table.initializer or "zeros",
        "optimizer": table.optimizer or "none",
        "rounding": table.rounding or "nearest",
        "ttl": f"{table.ttl_s:,.15g} s" if table.ttl_s else "none",
        "max rows": f"{table.max_rows:,}" if table.max_rows else "none",
        "min count": f"{table.min_count:,}" if table.min_count else "none",
        "projections": "\n".join(projections) or "none",
        **{what: f"{count:,}" for what, count in counts.items()},
    }
    console().print(grid(("", ""), facts.items()))


def _as_json(table: TableDefinition) -> dict[str, Any]:
    """Numbers that may need 64 bits are strings, since many JSON readers would round them."""
    described = asdict(table)
    history = ("restored_version", "adopted_id", "former_ids", "state_epoch", "created_as", "kept")
    for servers_own in history:
        del described[servers_own]
    described["rounding"] = table.rounding or "nearest"
    if table.optimizer:
        described["optimizer"] |= {"kind": table.optimizer.kind}
    if table.key_limit:
        described["key_limit"] = str(table.key_limit)
    if table.padding_key is not None:
        described["padding_key"] = str(table.padding_key)
    if start := table.initializer:
        described["initializer"] |= {"kind": type(start).__name__.lower(), "seed": str(start.seed)}
    return described
