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
from embedserve.formats import FileSummary, Format, ImportMode, ImportPlan, Reading, export_table
from embedserve.formats.source import listed

_Format = Annotated[Format | None, Option(show_default="from the name", help="The file format.")]

_ELEMENTS_SHOWN = 6


def _reading_option(*names: str, **details: Any) -> Any:
    return Option(*names, rich_help_panel="Where a file is ambiguous", **details)


@calls_server
def import_files(
    server: SlowServer,
    name: TableName,
    files: Annotated[
        list[Path],
        Argument(
            metavar="FILE",
            help="safetensors, Parquet, NumPy, text, word2vec or torch; or a folder of parts.",
        ),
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
    dry_run: Annotated[
        bool, Option("--dry-run", help="Check the files, say what they hold, and stop.")
    ] = False,
    hash_keys: Annotated[bool, Option("--hash-keys", help="The ids are text: hash them.")] = False,
    skip_text_keys: Annotated[
        bool, Option("--skip-text-keys", help="Leave out rows whose id is a word, such as </s>.")
    ] = False,
    allow_empty: Annotated[
        bool, Option("--allow-empty", help="Let files without rows replace a table's rows.")
    ] = False,
    allow_non_finite: Annotated[
        bool, Option("--allow-non-finite", help="Take rows with infinities or NaN.")
    ] = False,
    trust_file: Annotated[
        bool, Option("--trust-file", help="Load a torch file with a torch before 2.10.")
    ] = False,
    rows: Annotated[
        str | None,
        _reading_option("--rows", "--tensor", metavar="NAME", help="The rows' tensor or columns."),
    ] = None,
    keys: Annotated[
        str | None, _reading_option(metavar="NAME", help="The keys' tensor, column or file.")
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
        hash_keys=hash_keys,
        skip_text_keys=skip_text_keys,
        allow_non_finite=allow_non_finite,
        trust_file=trust_file,
    )
    with telling_what_is_left(), server.connect(direct=True) as client:
        with progress_bar() as progress:
            plan = ImportPlan(
                client,
                name,
                files,
                mode,
                dtype=dtype,
                reading=reading,
                expect_digest=expect_digest,
                allow_empty=allow_empty,
                progress=progress,
            )
        if not as_json:
            _print_files(plan.files)
        if dry_run:
            _print_dry_run(name, plan, as_json)
            return
        with progress_bar() as progress:
            done = plan.run(progress)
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


def _print_files(files: tuple[FileSummary, ...]) -> None:
    """One line a file, and below it how it was read, unless that is as for the file before."""
    previous: list[str] = []
    for file in files:
        line = f"{file.path}: {count_of(file.rows, 'row')}"
        if file.skipped_rows:
            line += f", and {file.skipped_rows:,} skipped for a text key"
        if file.first_key is None:
            print(line)
            continue
        shown = ", ".join(map(str, file.first_row[:_ELEMENTS_SHOWN]))
        shown += ", ..." if len(file.first_row) > _ELEMENTS_SHOWN else ""
        hashed = "" if file.first_id is None else f" (from {file.first_id!r:.80})"
        print(f"{line}; first key {file.first_key}{hashed}, first row [{shown}]")
        details = [f"keys: {file.keys_from}", f"rows: {file.rows_from}"]
        details += [f"left out: {listed(file.left_out)}"] if file.left_out else []
        details += file.notes
        if details != previous:
            print(*(f"  {detail}" for detail in details), sep="\n")
        previous = details


def _print_dry_run(name: str, plan: ImportPlan, as_json: bool) -> None:
    if as_json:
        totals = {"table": name, "dry_run": True, "rows": plan.rows}
        files = [asdict(file) for file in plan.files]
        print_json(totals | {"skipped_rows": plan.skipped_rows, "files": files})
    else:
        print(f"dry run: {count_of(plan.rows, 'row')} would be imported; nothing was written")
