"""`embedserve snapshot ...`."""

from dataclasses import asdict
from datetime import UTC, datetime
from typing import Annotated

from typer import Argument, Option, Typer

from embedserve import Snapshot
from embedserve.cli.options import AsJson, Server, SlowServer, calls_server
from embedserve.cli.output import console, grid, print_json, size_text

app = Typer(help="Save tables under a name, and roll back to it.", no_args_is_help=True)

SnapshotName = Annotated[str, Argument(metavar="NAME", help="The snapshot's name.")]
_Tables = Annotated[
    list[str] | None,
    Option("--table", metavar="TABLE", show_default="all", help="Only this one; repeatable."),
]


@app.command()
@calls_server
def create(
    server: SlowServer, name: SnapshotName, tables: _Tables = None, as_json: AsJson = False
) -> None:
    """Save tables while serving. The snapshot is kept until it is dropped."""
    with server.connect() as client:
        snapshot = client.snapshot(name, tables or None)
    if as_json:
        print_json(asdict(snapshot))
    else:
        _show([snapshot])


@app.command("list")
@calls_server
def list_snapshots(server: Server, as_json: AsJson = False) -> None:
    """List the snapshots, oldest first."""
    with server.connect() as client:
        snapshots = sorted(client.list_snapshots(), key=lambda snapshot: snapshot.created_ms)
    if as_json:
        print_json({"snapshots": [asdict(snapshot) for snapshot in snapshots]})
    else:
        _show(snapshots)


@app.command()
@calls_server
def restore(server: SlowServer, name: SnapshotName, tables: _Tables = None) -> None:
    """Roll tables back to a snapshot. What was pushed to them since is lost."""
    with server.connect() as client:
        client.restore(name, tables or None)
    which = ", ".join(map(repr, tables)) if tables else "every table"
    print(f"restored {which} from snapshot {name!r}")


@app.command()
@calls_server
def drop(server: SlowServer, name: SnapshotName) -> None:
    """Delete a snapshot."""
    with server.connect() as client:
        client.drop_snapshot(name)
    print(f"snapshot {name!r} is gone")


def _show(snapshots: list[Snapshot]) -> None:
    rows = [
        (
            snapshot.name,
            f"{datetime.fromtimestamp(snapshot.created_ms / 1000, UTC):%Y-%m-%d %H:%M:%S}",
            size_text(snapshot.size_bytes),
            ", ".join(snapshot.tables),
        )
        for snapshot in snapshots
    ]
    console().print(grid(("name", "created (UTC)", ">size", "tables"), rows))
