"""`embedserve import` and `embedserve export`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from embedserve.cli.options import AsJson, SlowServer, TableName, calls_server
from embedserve.cli.output import (
    count_of,
    print_json,
    progress_bar,
    size_text,
    telling_what_is_left,
)
from embedserve.formats import Format, ImportMode, Reading, export_table, import_table

_Format = Annotated[Format | None, Option(show_default="from the name", help="The file format.")]


def _reading_option(*names: str, **details: Any) -> Any:
    return Option(*names, rich_help_panel="Where a file is ambiguous", **details)


@calls_server
def import_files(
    server: SlowServer,
    name: TableName,
    files: Annotated[
        list[Path], Argument(metavar="FILE", help="safetensors, Parquet, NumPy, CSV or torch.")
    ],
    mode: Annotated[
        ImportMode, Option(help="Make a new table, write into one, or swap all its rows at once.")
    ] = "create",
    dtype: Annotated[
        str | None, Option(metavar="TYPE", show_default="the file's", help="Of a new table.")
    ] = None,
    format: _Format = None,
    no_state: Annotated[bool, Option("--no-state", help="Leave optimizer state out.")] = False,
    expect_digest: Annotated[
        str | None, Option(metavar="HEX", help="Import nothing unless it gives this digest.")
    ] = None,
    rows: Annotated[
        str | None,
        _reading_option("--rows", "--tensor", metavar="NAME", help="The rows' tensor or columns."),
    ] = None,
    keys: Annotated[
        str | None, _reading_option(metavar="NAME", help="The keys' tensor or column.")
    ] = None,
    no_keys: Annotated[bool, _reading_option("--no-keys", help="Number the rows from 0.")] = False,
    header: Annotated[
        bool | None, _reading_option("--header/--no-header", help="Whether text starts with one.")
    ] = None,
    decimal_comma: Annotated[
        bool, _reading_option("--decimal-comma", help="1,234 is less than 2.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Load files into a table. They are checked first: a bad file imports nothing."""
    reading = Reading(
        format=format,
        rows=rows,
        keys=keys,
        no_keys=no_keys,
        no_state=no_state,
        header=header,
        decimal_comma=decimal_comma,
    )
    with telling_what_is_left(), server.connect(direct=True) as client, progress_bar() as progress:
        done = import_table(
            client,
            name,
            files,
            mode,
            dtype=dtype,
            reading=reading,
            expect_digest=expect_digest,
            progress=progress,
        )
    if as_json:
        print_json(asdict(done))
        return
    print(f"imported {count_of(done.rows, 'row')}; table {name!r} has {done.table_rows:,}")
    if done.table_rows < done.rows:
        print("that is fewer: the last row of a repeated key wins, and a table's limits evict")
    _print_digest(done.digest, done.state)


@calls_server
def export(
    server: SlowServer,
    name: TableName,
    file: Annotated[Path, Argument(metavar="FILE", help=".safetensors .parquet .npz .npy .csv")],
    projection: Annotated[
        str | None, Option(metavar="NAME", help="Write this projection of the rows.")
    ] = None,
    state: Annotated[bool, Option("--state", help="With the optimizer's state.")] = False,
    format: _Format = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an existing file.")] = False,
    as_json: AsJson = False,
) -> None:
    """Write a table to a file while it serves, and print the digest of what was written."""
    with server.connect() as client, progress_bar() as progress:
        done = export_table(
            client.table(name),
            file,
            format=format,
            projection=projection,
            state=state,
            overwrite=overwrite,
            progress=progress,
        )
    if as_json:
        print_json(asdict(done))
        return
    print(f"exported {count_of(done.rows, 'row')} to {file} ({size_text(done.size_bytes)})")
    _print_digest(done.digest, done.state)


def _print_digest(digest: str, state: bool) -> None:
    print(f"digest{' with state' if state else ''}: {digest}")
