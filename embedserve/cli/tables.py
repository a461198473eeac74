"""`embedserve table ...`."""

from dataclasses import asdict
from typing import Annotated, Any

from typer import Option, Typer

from embedserve import InvalidArgument, Normal, TableDefinition, Uniform
from embedserve.cli.options import AsJson, Dim, DType, Mode, Server, TableName, calls_server
from embedserve.cli.output import console, grid, print_json

app = Typer(help="Create, inspect, alter and drop tables.", no_args_is_help=True)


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
    with server.connect() as client:
        table = client.create_table(
            name,
            dim,
            dtype,
            key_limit=key_limit,
            initializer=initializer,
            deterministic=deterministic,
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
def alter(
    server: Server,
    name: TableName,
    deterministic: Annotated[
        bool | None, Option("--deterministic/--fast", help="Switch to this mode.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Change a table's settings while it serves."""
    if deterministic is None:
        raise InvalidArgument("nothing to alter: give --deterministic or --fast")
    with server.connect() as client:
        _show(client.table(name).alter(deterministic=deterministic), as_json)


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
        "initializer": table.initializer or "zeros",
        "projections": "\n".join(projections) or "none",
        **{what: f"{count:,}" for what, count in counts.items()},
    }
    console().print(grid(("", ""), facts.items()))


def _as_json(table: TableDefinition) -> dict[str, Any]:
    """Numbers that may need 64 bits are strings, since many JSON readers would round them."""
    described = asdict(table)
    del described["restored_version"]
    if table.key_limit:
        described["key_limit"] = str(table.key_limit)
    if start := table.initializer:
        described["initializer"] |= {"kind": type(start).__name__.lower(), "seed": str(start.seed)}
    return described
