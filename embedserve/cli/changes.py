"""`embedserve changes`."""

from typing import Annotated

from typer import Option

from embedserve.cli.options import Server, TableName, calls_server
from embedserve.cli.output import print_json
from embedserve.formats.summary import printable


@calls_server
def changes(
    server: Server,
    name: TableName,
    cursor: Annotated[
        str | None, Option(metavar="TEXT", show_default="all rows", help="The last one printed.")
    ] = None,
    projection: Annotated[
        str | None, Option(metavar="NAME", help="Give this projection of the rows.")
    ] = None,
    follow: Annotated[bool, Option("--follow", help="Wait for more, until interrupted.")] = False,
    keys_only: Annotated[bool, Option("--keys-only", help="Leave the rows out.")] = False,
) -> None:
    """Print what has changed in a table, as one line of JSON per page."""
    with server.connect() as client:
        for change in client.table(name).changes(cursor, projection=projection, follow=follow):
            # A key is a string, since many JSON readers round numbers to 53 bits.
            deleted, keys = (
                list(map(str, each.tolist())) for each in (change.deleted, change.keys)
            )
            rows = {} if keys_only else {"rows": list(map(printable, change.rows))}
            page = {"reset": change.reset, "deleted": deleted, "keys": keys}
            print_json(page | rows | {"cursor": change.cursor})
