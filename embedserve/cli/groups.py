"""`embedserve group ...`."""

from contextlib import suppress
from dataclasses import asdict
from typing import Annotated

from typer import Argument, Option, Typer

from embedserve import Client, GroupStatus, NotFound, Table
from embedserve.cli.options import AsJson, Server, calls_server
from embedserve.cli.output import console, grid, print_json

app = Typer(help="List writer groups, and drop those that will not go on.", no_args_is_help=True)

_Tables = Annotated[
    list[str] | None,
    Option("--table", metavar="TABLE", show_default="all", help="Only on this one; repeatable."),
]


@app.command("list")
@calls_server
def list_groups(server: Server, tables: _Tables = None, as_json: AsJson = False) -> None:
    """List the open writer groups, and the ranks that each is waiting for."""
    with server.connect() as client:
        found = _open_groups(client, tables)
    if as_json:
        print_json({"groups": [{"table": table.name} | asdict(group) for table, group in found]})
        return
    rows = [
        (g.name, table.name, g.world_size, _steps(g), _ranks(g.missing), _ranks(g.left))
        for table, g in found
    ]
    console().print(grid(("group", "table", ">ranks", ">next step", "waits for", "left"), rows))


@app.command()
@calls_server
def drop(
    server: Server,
    name: Annotated[str, Argument(metavar="GROUP", help="The group's name.")],
    tables: _Tables = None,
) -> None:
    """End a group, on every table that has it. Batches that wait for their step are discarded."""
    with server.connect() as client:
        holders = [table for table, group in _open_groups(client, tables) if group.name == name]
        if lacking := sorted({*(tables or ())} - {table.name for table in holders}):
            raise NotFound(f"table {lacking[0]!r} has no open group {name!r}")
        if not holders:
            raise NotFound(f"no table has an open group {name!r}")
        for table in holders:
            with suppress(NotFound):  # one drop may end it on several tables
                table.drop_group(name)
            print(f"group {name!r} is gone from table {table.name!r}")


def _open_groups(client: Client, names: list[str] | None) -> list[tuple[Table, GroupStatus]]:
    found = []
    for name in sorted({*(names or (table.name for table in client.list_tables()))}):
        with suppress(*([] if names else [NotFound])):  # a table that was dropped meanwhile
            table = client.table(name)
            found += [(table, group) for group in table.groups()]
    return sorted(found, key=lambda pair: pair[1].name)


def _steps(group: GroupStatus) -> str:
    first, last = min(group.next_steps), max(group.next_steps)
    return f"{first:,}" if first == last else f"{first:,} to {last:,}"


def _ranks(ranks: list[int]) -> str:
    return ", ".join(map(str, ranks)) or "none"
