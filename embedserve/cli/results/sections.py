"""The sentences and tables that both ways of showing a load test have."""

from collections.abc import Sequence
from typing import NamedTuple

from embedserve.cli.output import count_of, figure_text, share_text
from embedserve.cli.rate_tables import PROCESS_HEADINGS, process_rows
from embedserve.loadtest import WORKLOADS, Report, Trial
from embedserve.loadtest.compare import Change

_LATENCIES = (">p50 ms", ">p99 ms", ">p99.9 ms")


class Section(NamedTuple):
    """A heading that starts with ">" marks a column of figures."""

    headings: Sequence[str]
    rows: Sequence[Sequence[str]]


def description(report: Report) -> list[str]:
    """What was sent, and how."""
    settings, shown = report.settings, report.curve[report.shown]
    if shape := settings.shape:
        keys = report.total.rows / max(1, report.total.requests)
        what = (
            f"{shape.name}: {count_of(len(shape.tables), 'table')}, {keys:,.0f} "
            f"{'recorded ' if settings.replay else ''}keys per request, "
            f"{shape.read_share:.0%} reads"
        )
    else:
        bags = f" in bags of {settings.bag_size}" if WORKLOADS[settings.workload].in_bags else ""
        what = (
            f"{settings.workload}: "
            f"batches of {settings.batch:,} x {settings.dim} {settings.dtype}{bags}, "
            f"{settings.keys:,} {settings.distribution} keys"
        )
    loop = f"open loop at {shown.rate:,g} requests/s" if shown.rate else "closed loop"
    loop += " with Poisson arrivals" if settings.poisson else ""
    workers = count_of(settings.workers, "worker")
    workers += f" in {settings.processes} processes" if settings.processes > 1 else ""
    workers += f" with {settings.window} pushes on their way" if settings.window > 1 else ""
    servers = count_of(report.shards, "shard")
    if settings.followers:
        servers += f", reads from {count_of(len(settings.followers), 'follower')}"
    how = f"{loop}, {workers}, {report.route}, {servers}, {report.elapsed_s:.1f} s"
    return [f"{what}, {report.mode} mode", how]


def finding(report: Report) -> str:
    """The answer of a search, or "" without one."""
    if report.max_rate is None:
        return ""
    bound = f"p99 under {report.settings.p99_under_ms:g} ms"
    if not report.max_rate:
        return f"no rate that was tried keeps {bound}"
    at_least = "" if report.limited_by in ("server", "pauses") else "at least "
    return f"{at_least}{report.max_rate:,g} requests/s with {bound}"


def remarks(report: Report) -> list[str]:
    lines = list(report.notes)
    if report.unsent:
        lines.append(
            f"The rate was not kept, and {count_of(report.unsent, 'request')} went unsent."
        )
    for address, lag_s in report.curve[report.shown].lags_s.items():
        lag = "had not caught up" if lag_s is None else f"was {lag_s:,.2f} s behind"
        lines.append(f"Under load, the follower at {address} {lag}.")
    return lines


def verdict(report: Report) -> str:
    if not report.verified:
        return f"the rows differ from what was sent: {'; '.join(report.differences)}"
    if not report.scratch_rows:
        return "live tables were only read, so there was nothing to verify"
    where = ", on the followers too" if report.settings.followers else ""
    return f"verified: all {report.scratch_rows:,} rows are exactly as sent{where}"


def operations(report: Report) -> Section:
    measured = report.operations | ({"total": report.total} if len(report.operations) > 1 else {})
    rows = [
        (
            name,
            *(f"{rate:,.0f}" for rate in (m.rows_per_s, m.requests_per_s)),
            *(f"{ms:,.2f}" for ms in (m.p50_ms, m.p99_ms, m.p999_ms, m.max_ms)),
        )
        for name, m in measured.items()
    ]
    return Section(("operation", ">rows/s", ">requests/s", *_LATENCIES, ">max ms"), rows)


def by_rate(report: Report) -> list[Trial]:
    """The open loops, by rate. Of several at one rate, the worst."""
    ordered = sorted(report.curve, key=lambda t: (t.rate or 0, bool(t.unsent), t.total.p99_ms))
    worst = {trial.rate: trial for trial in ordered if trial.rate}
    shown = report.curve[report.shown]
    return list((worst | {shown.rate: shown} if shown.rate else worst).values())


def trials(report: Report) -> Section:
    rows = [
        (
            f"{trial.rate:,g}",
            *(f"{ms:,.2f}" for ms in (trial.total.p50_ms, trial.total.p99_ms, trial.total.p999_ms)),
            share_text(trial.server_busy_share),
            share_text(trial.generator_cpu_share),
            "yes" if trial.keeps(report.settings.p99_under_ms or 0) else "no",
        )
        for trial in by_rate(report)
    ]
    return Section((">requests/s", *_LATENCIES, ">server", ">generator", "held"), rows)


def server(report: Report) -> Section:
    return Section(PROCESS_HEADINGS, process_rows(report.curve[report.shown].server))


def comparison(changes: Sequence[Change]) -> Section:
    rows = [
        (
            change.figure,
            figure_text(change.before, 2),
            figure_text(change.now, 2),
            f"{change.now / change.before - 1:+.0%}" if change.before else "-",
            "REGRESSION" if change.is_regression else "",
        )
        for change in changes
    ]
    return Section(("compared", ">before", ">now", ">change", ""), rows)


def percentile_name(percentile: str) -> str:
    return "max" if percentile == "100" else f"p{percentile}"
