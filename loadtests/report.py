"""A benchmark's results, printed as tables and saved as JSON with the machine they came from."""

import json
import os
import platform
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path

from rich import box
from rich.console import Console
from rich.markup import escape
from rich.table import Column, Table

RESULTS = Path(__file__).parent / "results"

Row = Mapping[str, object]


class Report:
    """Add tables and targets as they are measured, and end with `sys.exit(report.finish())`."""

    def __init__(self, name: str, **settings: object) -> None:
        self.path = RESULTS / f"{name}.json"
        self._settings = {"machine": _describe_machine(), **settings}
        self._tables: dict[str, Sequence[Row]] = {}
        self._targets: list[Row] = []
        self._console = Console()
        if not self._console.is_terminal:
            self._console.width = 200  # a log is better long than wrapped
        described = (f"{key}: {value}" for key, value in self._settings.items())
        self._console.print("; ".join(described), markup=False, highlight=False)

    def table(self, title: str, rows: Sequence[Row]) -> None:
        """Print `rows` now. Their keys are the columns."""
        self._tables[title] = rows
        names = list(dict.fromkeys(name for row in rows for name in row))
        columns = (Column(escape(name), justify="right") for name in names)
        table = Table(*columns, title=escape(title), title_justify="left", box=box.SIMPLE_HEAD)
        for row in rows:
            table.add_row(*(escape(_format(row.get(name))) for name in names))
        self._console.print(table)

    def at_least(self, what: str, measured: float, bound: float) -> None:
        self._target(what, measured, f">= {bound:.3g}", measured >= bound)

    def at_most(self, what: str, measured: float, bound: float) -> None:
        self._target(what, measured, f"<= {bound:.3g}", measured <= bound)

    def finish(self) -> int:
        """Print the targets and write the JSON. Gives an exit status: 1 if a target was missed."""
        if self._targets:
            self.table("targets", self._targets)
        RESULTS.mkdir(exist_ok=True)
        stamp = datetime.now(UTC).isoformat(timespec="seconds")
        document = {"finished": stamp, **self._settings, "tables": self._tables}
        self.path.write_text(json.dumps(document, indent=1, default=str) + "\n")
        self._console.print(f"wrote {self.path}", markup=False, highlight=False)
        return int(any(target["result"] == "FAIL" for target in self._targets))

    def _target(self, what: str, measured: float, bound: str, holds: bool) -> None:
        result = "pass" if holds else "FAIL"
        self._targets.append({"what": what, "measured": measured, "bound": bound, "result": result})


def _format(value: object) -> str:
    if isinstance(value, float):
        if abs(value) >= 100:
            return f"{value:,.0f}"
        return f"{value:.2g}" if 0 < abs(value) < 0.1 else f"{value:.2f}"
    return "" if value is None else str(value)


def _describe_machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    model = next(models, platform.machine())
    return f"{model}, {os.cpu_count()} cores, Python {platform.python_version()}"
