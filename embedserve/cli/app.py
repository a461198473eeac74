"""The commands, and the one line that any of them fails with."""

import io
import os
import signal
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from embedserve import Error, __version__
from embedserve.cli import groups, models, retrieval, rows, snapshots, tables, transfer
from embedserve.cli.changes import changes
from embedserve.cli.demo import demo
from embedserve.cli.doctor import doctor
from embedserve.cli.loadtest import loadtest
from embedserve.cli.serve import serve
from embedserve.cli.status import status
from embedserve.core.installation import NotInstalled, advising_to_install

_FAILED, _MISUSED = 1, 2

app = typer.Typer(
    help="A sharded embedding server.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
app.command()(serve)
app.command()(demo)
app.command()(doctor)
app.command()(status)
app.command(context_settings=rows.NEGATIVE_KEYS)(rows.get)
app.command()(retrieval.top_k)
app.command()(rows.digest)
app.command()(changes)
app.command(context_settings=rows.NEGATIVE_KEYS)(rows.purge)
app.command("import")(transfer.import_files)
app.command()(transfer.export)
app.command()(loadtest)
app.command()(models.publish)
app.command()(models.rollback)
app.add_typer(models.app, name="model")
app.add_typer(tables.app, name="table")
app.add_typer(groups.app, name="group")
app.add_typer(snapshots.app, name="snapshot")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"embedserve {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, help="Print the version."),
    ] = False,
) -> None: ...


def run(arguments: Sequence[str]) -> int:
    """Run one command, and return its exit status."""
    try:
        with advising_to_install("this command"):
            return int(app(arguments, prog_name="embedserve", standalone_mode=False) or 0)
    except (Error, NotInstalled) as error:
        _complain("; ".join([str(error), *getattr(error, "__notes__", ())]))
    except MemoryError:
        _complain("this command needs more memory than there is")
    except typer.TyperException as misuse:
        if message := misuse.format_message():  # empty where the help was printed instead
            _complain(message)
        return _MISUSED
    return _FAILED


def main() -> None:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    # These unwind as Ctrl-C does, so that a scratch table or the demo's server goes too.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:  # nohup is obeyed
            signal.signal(number, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Each line goes out at once, so that a closed pipe shows where Typer keeps it quiet.
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    sys.exit(run(sys.argv[1:]))


def _complain(message: str) -> None:
    print("embedserve:", " ".join(line.strip() for line in message.splitlines()), file=sys.stderr)
