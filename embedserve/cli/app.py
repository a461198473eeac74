"""The commands, and the one line that any of them fails with."""

import os
import sys

import typer

from embedserve.cli.doctor import doctor
from embedserve.cli.serve import serve
from embedserve.core.errors import Error

app = typer.Typer(help="A sharded embedding server.", add_completion=False)
app.command()(serve)
app.command()(doctor)


@app.callback()
def _options() -> None: ...


def main() -> None:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    try:
        sys.exit(app(standalone_mode=False))
    except Error as error:
        sys.exit(f"embedserve: {error}")
