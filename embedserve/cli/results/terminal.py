"""A load test as text, with its latency curve as bars."""

from collections.abc import Sequence
from math import log

from rich.console import Console

from embedserve.cli.output import console, grid
from embedserve.cli.results import sections
from embedserve.cli.results.sections import Section
from embedserve.loadtest import Report
from embedserve.loadtest.compare import Change

_LONGEST_BAR = 40


def print_report(report: Report, changes: Sequence[Change]) -> None:
    out = console()
    out.print(*sections.description(report), sep="\n")
    tables = [sections.operations(report), _curve(report, out), sections.server(report)]
    for section in (*tables, sections.comparison(changes)):
        if section.rows:
            out.print()
            out.print(grid(*section))
    out.print()
    if finding := sections.finding(report):
        out.print(finding, style="bold")
    for remark in sections.remarks(report):
        out.print(remark, style="yellow")
    if report.verified:
        out.print(sections.verdict(report), style="green")


def _curve(report: Report, out: Console) -> Section:
    """By rate after a search, and else by percentile."""
    if report.max_rate is None:
        latencies_ms = list(report.total.percentiles_ms.values())
        names = map(sections.percentile_name, report.total.percentiles_ms)
        cells = [(name, f"{ms:,.2f}") for name, ms in zip(names, latencies_ms, strict=True)]
        section, title, width = Section(("percentile", ">ms"), cells), "log scale", _LONGEST_BAR
    else:
        latencies_ms = [trial.total.p99_ms for trial in sections.by_rate(report)]
        section, title, width = sections.trials(report), "p99, log scale", _LONGEST_BAR // 2
    bars = _bars(latencies_ms, width, "#" if out.options.ascii_only else "█")
    rows = [(*row, bar) for row, bar in zip(section.rows, bars, strict=True)]
    return Section((*section.headings, title), rows)


def _bars(values: Sequence[float], width: int, mark: str) -> list[str]:
    logs = [log(max(value, 0.001)) for value in values]
    start = min(logs) - log(2)
    return [mark * max(1, round(width * (each - start) / (max(logs) - start))) for each in logs]
