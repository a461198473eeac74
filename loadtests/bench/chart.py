"""Draws a run's JSON as an SVG. To redraw: python -m loadtests.bench.chart RESULTS.json OUT.svg"""

import argparse
import json
import math
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
from matplotlib.figure import Figure

from loadtests.bench.bench import ACTOR, OURS, REDIS, STOCK
from loadtests.bench.race import family
from loadtests.bench.scenarios.bulk import LOOKUP, PIPELINED_LOOKUP, PUSH
from loadtests.bench.scenarios.dlrm import DLRM
from loadtests.bench.scenarios.many_tables import MANY_TABLES
from loadtests.bench.scenarios.small import FEW_ROWS, ONE_ROW, ONE_ROW_PUSH


class _Unit(NamedTuple):
    label: str
    column: str
    scale: float


_RATE = _Unit("million rows/s, longer is better", "million rows/s", 1)
_LATENCY = _Unit("ms, shorter is better", "µs a call", 1e-3)
_SHORT_LATENCY = _Unit("µs, shorter is better", "µs a call", 1)
_PANELS = {
    **dict.fromkeys((PUSH, PIPELINED_LOOKUP, LOOKUP), _RATE),
    **dict.fromkeys((DLRM, MANY_TABLES), _LATENCY),
    **dict.fromkeys((FEW_ROWS, ONE_ROW, ONE_ROW_PUSH), _SHORT_LATENCY),
}
_KEYS = "uniform"
# The background is clear, so each colour must show on white and on black.
_INK, _BLUE = "#78818c", "#2f81f7"
_BARS: dict[str, dict[str, Any]] = {
    OURS: {"color": _BLUE},
    STOCK: {"fill": False, "edgecolor": _BLUE},  # our server, as other languages reach it
    REDIS: {"color": _INK},
    ACTOR: {"color": _INK},
}
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "",  # the same results give the same file
    "font.family": "sans-serif",
    "font.sans-serif": ["Helvetica", "Arial", "DejaVu Sans"],
    "font.size": 11,
    "text.color": _INK,
}


def draw(results: Path, chart: Path) -> bool:
    """Returns whether the run had anything to draw."""
    run = json.loads(results.read_text())
    titles = [title for title in _PANELS if title in run["tables"]]
    if not titles:
        return False
    columns = min(2, len(titles))
    lines = math.ceil(len(titles) / columns)
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(9, 0.4 + 1.7 * lines), layout="constrained")
        grid = figure.add_gridspec(lines, columns, hspace=0.1)
        for number, title in enumerate(titles):
            axes = figure.add_subplot(grid[number % lines, number // lines])
            _draw_panel(axes, title, run["tables"][title])
        keys = f"{run['keys'] / 1e6:g} million {_KEYS} keys"
        figure.supxlabel(f"One shard, {keys}; {run['machine']}, on loopback", fontsize=9)
        figure.savefig(chart, format="svg", transparent=True, metadata={"Date": None})
    return True


def _draw_panel(axes: Any, title: str, rows: list[dict[str, Any]]) -> None:
    unit = _PANELS[title]
    fastest_last = sorted(rows, key=lambda row: -row["µs a call"])
    best = {family(row["side"]): row for row in fastest_last if row["keys"] == _KEYS}
    values = {side: best[side][unit.column] * unit.scale for side in _BARS if side in best}
    longest = max(values.values())
    for line, (side, value) in enumerate(values.items()):
        style = {"color": _BLUE, "weight": "bold"} if side == OURS else {}
        axes.barh(line, value, height=0.68, **_BARS[side])
        axes.text(-0.02 * longest, line, side, ha="right", va="center", **style)
        label = f"{value:.2f}" if value < 10 else f"{value:.1f}" if value < 100 else f"{value:.0f}"
        axes.text(value + 0.02 * longest, line, label, va="center", **style)
    left = -0.42 * longest
    axes.text(left, -1.75, title[0].upper() + title[1:], weight="bold")
    axes.text(left, -0.85, unit.label, fontsize=9.5)
    axes.set(xlim=(left, 1.2 * longest), ylim=(len(_BARS) - 0.5, -2.5))
    axes.set_axis_off()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m loadtests.bench.chart")
    parser.add_argument("results", type=Path)
    parser.add_argument("chart", type=Path)
    options = parser.parse_args()
    if not draw(options.results, options.chart):
        parser.error(f"{options.results} has none of the charted scenarios")
