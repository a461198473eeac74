"""A load test as one HTML page, which has no script and loads nothing else."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from html import escape
from importlib.resources import files

from embedserve.cli.results import sections
from embedserve.cli.results.chart import latency_chart, ticks_up_to
from embedserve.cli.results.sections import Section
from embedserve.loadtest import Report, Shape
from embedserve.loadtest.compare import Change
from embedserve.loadtest.settings import REPLACED_BY_SHAPE


def page(report: Report, address: str, changes: Sequence[Change]) -> str:
    total = report.total
    answer = f"{total.requests_per_s:,.0f} requests/s with p99 of {total.p99_ms:,.2f} ms"
    title = sections.finding(report) or answer
    style = files(__package__).joinpath("page.css").read_text()
    ended = f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC"
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        '<link rel="icon" href="data:,">',  # or a browser would ask for one
        _element("title", f"embedserve load test: {title}"),
        f"<style>{style}</style>",
        _element(
            "p", f"Load test of embedserve {report.server_version} at {address}, {ended}", "muted"
        ),
        _element("h1", _sentence(title)),
        *(_element("p", line) for line in sections.description(report)),
        *(_element("p", remark, "note") for remark in sections.remarks(report)),
        _element(
            "p", f"{_sentence(sections.verdict(report))}.", "good" if report.verified else "bad"
        ),
        *_sections(report, changes),
        "</html>\n",
    ]
    return "\n".join(parts)


def _sections(report: Report, changes: Sequence[Change]) -> Iterator[str]:
    shown = report.curve[report.shown]
    at_rate = f" at {shown.rate:,g} requests/s" if shown.rate else ""
    if changes:
        yield _section("Compared with the earlier run", sections.comparison(changes))
    if report.max_rate is not None:
        yield _section("Latency by rate", sections.trials(report), _rate_chart(report))
        text = "The columns server and generator say how busy the busiest process of each was."
        yield _element("p", text, "muted")
    yield _section(f"Latency{at_rate}", sections.operations(report), _percentile_chart(report))
    if shown.server:
        yield _section(f"The server's own figures{at_rate}", sections.server(report))
        text = (
            "Load is a shard's share of all rows, busy is the share of its time spent serving, "
            "and limit is the share of its memory limit that is in use."
        )
        yield _element("p", text, "muted")
    if report.settings.shape:
        yield _section("Tables", _tables(report.settings.shape, bool(report.settings.replay)))
    yield _section("Settings", _settings(report))


def _rate_chart(report: Report) -> str:
    totals = {trial.rate or 0: trial.total for trial in sections.by_rate(report)}
    lines = {
        f"p{percentile}": [(rate, m.percentiles_ms[percentile]) for rate, m in totals.items()]
        for percentile in ("50", "99", "99.9")
    }
    return latency_chart(
        lines,
        "requests per second",
        ticks_up_to(max(totals)),
        bound_ms=report.settings.p99_under_ms,
        marked_x=report.max_rate,
    )


def _percentile_chart(report: Report) -> str:
    lines = {
        name: list(enumerate(measured.percentiles_ms.values()))
        for name, measured in report.operations.items()
    }
    names = map(sections.percentile_name, report.total.percentiles_ms)
    return latency_chart(lines, "percentile", dict(enumerate(names)))


def _tables(shape: Shape, is_replayed: bool) -> Section:
    rows = [
        (
            table.name,
            "live" if table.live else "scratch",
            "-" if is_replayed and table.live else _value(table.rows),
            _value(table.dim),
            "recorded" if is_replayed else _value(table.batch),
            _value(table.bag_size),
            "-" if is_replayed else _value(table.zipf_exponent),
            table.dtype or ("-" if table.live else "float32"),
        )
        for table in shape.tables
    ]
    headings = ("table", "kind", ">rows", ">dim", ">batch", ">bag size", ">Zipf exponent", "dtype")
    return Section(headings, rows)


def _settings(report: Report) -> Section:
    settings = asdict(report.settings)
    if shape := report.settings.shape:
        settings = {
            name: value for name, value in settings.items() if name not in REPLACED_BY_SHAPE
        }
        settings |= {"shape": shape.name, "read_share": shape.read_share}
    rows = [(name, _value(value)) for name, value in settings.items() if value not in (None, ())]
    return Section(("setting", "value"), rows)


def _value(value: object) -> str:
    if isinstance(value, tuple):
        return ", ".join(value)
    return "-" if value is None else f"{value:,}" if type(value) is int else str(value)


def _section(title: str, section: Section, chart: str = "") -> str:
    kinds = ["figure" if heading.startswith(">") else "" for heading in section.headings]

    def row(tag: str, cells: Sequence[str]) -> str:
        return (
            f"<tr>{''.join(_element(tag, *each) for each in zip(cells, kinds, strict=True))}</tr>"
        )

    head = row("th", [heading.removeprefix(">") for heading in section.headings])
    body = "\n".join(row("td", cells) for cells in section.rows)
    return f'{_element("h2", title)}<div class="wide">{chart}<table>{head}\n{body}</table></div>'


def _element(tag: str, text: str, kind: str = "") -> str:
    attribute = f' class="{kind}"' if kind else ""
    return f"<{tag}{attribute}>{escape(text)}</{tag}>"


def _sentence(text: str) -> str:
    return text[:1].upper() + text[1:]
