"""How commands print. Nothing that a user wrote is ever read as markup."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rich.console import Console, JustifyMethod
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn
from rich.table import Column, Table

_UNLIMITED_WIDTH = 1_000_000
_ROOMY_COLUMN_WIDTH = 9  # with less, columns move closer before any figure is broken


def console(*, stderr: bool = False) -> Console:
    """Lines are fitted to a terminal, but never broken in a pipe."""
    width = None if (sys.stderr if stderr else sys.stdout).isatty() else _UNLIMITED_WIDTH
    return Console(stderr=stderr, width=width, markup=False, emoji=False, highlight=False)


@contextmanager
def progress_bar() -> Iterator[Callable[[str, float], None]]:
    """Gives a function to call with a phase and the share of it done. Only a terminal shows it."""
    out = console(stderr=True)
    columns = TextColumn("{task.description:<12}"), BarColumn(), TaskProgressColumn()
    # Drawn only when there is news: a thread of its own would take time from the work.
    with Progress(
        *columns, console=out, transient=True, auto_refresh=False, disable=not out.is_terminal
    ) as bar:
        task = bar.add_task("preparing", total=1)
        yield lambda phase, done: bar.update(task, description=phase, completed=done, refresh=True)


@contextmanager
def telling_what_is_left() -> Iterator[None]:
    """Print an interrupt's notes, which Typer would swallow with it."""
    try:
        yield
    except KeyboardInterrupt as interrupt:
        for note in getattr(interrupt, "__notes__", ()):
            print("embedserve:", note, file=sys.stderr)
        raise


def print_json(value: Any) -> None:
    print(json.dumps(value, allow_nan=False), flush=True)


def grid(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """A table without rules. A heading that starts with ">" marks a column of figures."""
    columns = []
    for heading in headings:
        justify: JustifyMethod = "right" if heading.startswith(">") else "left"
        columns.append(Column(heading.removeprefix(">"), justify=justify, overflow="fold"))
    is_tight = console().width < _ROOMY_COLUMN_WIDTH * len(headings)
    gap = (0, 1 if is_tight else 2, 0, 0)
    table = Table(*columns, box=None, padding=gap, pad_edge=False, show_header=any(headings))
    for row in rows:
        table.add_row(*map(str, row))
    return table


def count_of(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def size_text(size_bytes: int) -> str:
    power = min(max(0, size_bytes.bit_length() - 1) // 10, 4)
    return f"{size_bytes / 1024**power:.1f} {' KMGT'[power]}iB" if power else f"{size_bytes} B"


def age_text(seconds: float) -> str:
    for unit, unit_s in (("d", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * unit_s:
            return f"{seconds // unit_s:.0f} {unit} ago"
    return f"{max(0, seconds):.0f} s ago"


def figure_text(value: float | None, decimals: int = 0) -> str:
    return "-" if value is None else f"{value:,.{decimals}f}"


def share_text(share: float | None, decimals: int = 0) -> str:
    return "-" if share is None else f"{share:.{decimals}%}"
