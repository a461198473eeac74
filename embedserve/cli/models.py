"""`embedserve publish`, `rollback` and `model ...`."""

from dataclasses import asdict
from typing import Annotated

from typer import Argument, BadParameter, Option, Typer

from embedserve.cli.options import AsJson, Server, SlowServer, calls_server
from embedserve.cli.output import console, grid, print_json

app = Typer(help="See published models, and free their earlier versions.", no_args_is_help=True)

ModelName = Annotated[str, Argument(metavar="MODEL", help="The model's name.")]
Keep = Annotated[int, Option(metavar="N", help="How many earlier versions stay, for rollback.")]


@calls_server
def publish(
    server: SlowServer,
    model: ModelName,
    pairs: Annotated[
        list[str],
        Argument(metavar="LIVE=STAGED...", help="A live name, and the table that takes it."),
    ],
    keep: Keep = 1,
    same_shape: Annotated[
        bool, Option("--same-shape/--any-shape", help="Whether dim, type and padding must stay.")
    ] = True,
    as_json: AsJson = False,
) -> None:
    """Give staged tables the live names, all at one moment."""
    tables: dict[str, str] = {}
    for pair in pairs:
        if pair.count("=") != 1:
            raise BadParameter(f"expected LIVE=STAGED, with one equals sign; got {pair!r}")
        live, staged = pair.split("=")
        if tables.setdefault(live, staged) != staged:
            raise BadParameter(f"table {live!r} is given twice")
    with server.connect() as client:
        version = client.publish(model, tables, keep=keep, same_shape=same_shape)
    _announce(model, version, as_json)


@calls_server
def rollback(server: SlowServer, model: ModelName, as_json: AsJson = False) -> None:
    """Undo a model's last publish. The rows of that publish are dropped."""
    with server.connect() as client:
        version = client.rollback(model)
    _announce(model, version, as_json)


@app.command("list")
@calls_server
def list_models(server: Server, as_json: AsJson = False) -> None:
    """List the models, with the versions that rollbacks would bring back."""
    with server.connect() as client:
        models = client.list_models()
    if as_json:
        print_json({"models": [asdict(model) for model in models]})
        return
    rows = [
        (
            each.name,
            each.version,
            ", ".join(map(str, each.earlier_versions)),
            ", ".join(each.tables),
        )
        for each in models
    ]
    console().print(grid(("name", ">version", "earlier versions", "tables"), rows))


@app.command()
@calls_server
def prune(server: Server, model: ModelName, keep: Keep = 0) -> None:
    """Free the memory of a model's earlier versions."""
    with server.connect() as client:
        client.prune(model, keep=keep)
    print(f"model {model!r} keeps at most {keep} of its earlier versions")


def _announce(model: str, version: int, as_json: bool) -> None:
    if as_json:
        print_json({"model": model, "version": version})
    else:
        print(f"model {model!r} is at version {version}")
