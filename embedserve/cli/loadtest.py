"""`embedserve loadtest`."""

from dataclasses import asdict
from typing import Annotated

from typer import Option

from embedserve import Client, DataLoss
from embedserve.cli.options import AsJson, Dim, DType, Mode, Server, calls_server
from embedserve.cli.output import (
    console,
    count_of,
    grid,
    print_json,
    progress_bar,
    telling_what_is_left,
)
from embedserve.loadtest import WORKLOADS, Report, Settings, run

_HEADINGS = ("operation", ">rows/s", ">requests/s", ">p50 ms", ">p99 ms", ">p99.9 ms", ">max ms")


@calls_server
def loadtest(
    server: Server,
    workload: Annotated[
        str, Option(metavar="NAME", help=f"{', '.join(WORKLOADS)}.")
    ] = Settings.workload,
    read_share: Annotated[
        float, Option(metavar="SHARE", help="Of requests, where a workload reads and writes.")
    ] = Settings.read_share,
    duration_s: Annotated[
        float, Option("--duration", metavar="SECONDS", help="How long to measure.")
    ] = Settings.duration_s,
    warmup_s: Annotated[
        float, Option("--warmup", metavar="SECONDS", help="Load before that, not measured.")
    ] = Settings.warmup_s,
    rate: Annotated[
        float | None,
        Option(metavar="N", show_default="a closed loop", help="Requests a second, in all."),
    ] = Settings.rate,
    concurrency: Annotated[
        int, Option(metavar="N", help="Workers, each a thread.")
    ] = Settings.concurrency,
    window: Annotated[
        int, Option(metavar="N", help="Pushes that each worker keeps on their way.")
    ] = Settings.window,
    batch: Annotated[int, Option(metavar="N", help="Rows in a request.")] = Settings.batch,
    keys: Annotated[int, Option(metavar="N", help="Rows in the table.")] = Settings.keys,
    distribution: Annotated[
        str, Option(metavar="uniform|zipf", help="Of the keys.")
    ] = Settings.distribution,
    zipf_exponent: Annotated[
        float, Option(metavar="S", help="Higher makes hot keys hotter.")
    ] = Settings.zipf_exponent,
    seed: Annotated[int, Option(metavar="N", help="Of the keys and values.")] = Settings.seed,
    dim: Dim = Settings.dim,
    dtype: DType = Settings.dtype,
    deterministic: Mode = Settings.deterministic,
    projection_dim: Annotated[
        int, Option(metavar="N", help="Elements in a projected row.")
    ] = Settings.projection_dim,
    bag_size: Annotated[
        int, Option(metavar="N", help="Keys in a bag, where a workload pools.")
    ] = Settings.bag_size,
    direct: Annotated[bool, Option("--direct/--gateway", help="The way that rows take.")] = True,
    as_json: AsJson = False,
) -> None:
    """Measure a server on a scratch table, then verify that table against what was sent."""
    flags = locals()
    settings = Settings(**{name: flags[name] for name in asdict(Settings())})
    with telling_what_is_left(), server.connect(direct=direct) as client:
        report = run_with_progress(client, settings)
    if as_json:
        print_json(asdict(report))
    else:
        _show(report)
    check_verified(report)


def run_with_progress(client: Client, settings: Settings) -> Report:
    with progress_bar() as progress:
        return run(client, settings, progress)


def check_verified(report: Report) -> None:
    if not report.verified:
        raise DataLoss(f"the table differs from what was sent: {'; '.join(report.differences)}")


def _show(report: Report) -> None:
    settings, out = report.settings, console()
    loop = f"open loop at {settings.rate:g} requests/s" if settings.rate else "closed loop"
    window = f" with {settings.window} pushes on their way" if settings.window > 1 else ""
    bags = f" in bags of {settings.bag_size}" if WORKLOADS[settings.workload].in_bags else ""
    out.print(
        f"{settings.workload}: "
        f"batches of {settings.batch:,} x {settings.dim} {settings.dtype}{bags}, "
        f"{settings.keys:,} {settings.distribution} keys, {report.mode} mode\n"
        f"{loop}, {count_of(settings.concurrency, 'worker')}{window}, {report.route}, "
        f"{count_of(report.shards, 'shard')}, {report.elapsed_s:.1f} s\n"
    )
    measured = report.operations | ({"total": report.total} if len(report.operations) > 1 else {})
    rows = [
        (
            name,
            *(f"{rate:,.0f}" for rate in (m.rows_per_s, m.requests_per_s)),
            *(f"{ms:,.2f}" for ms in (m.p50_ms, m.p99_ms, m.p999_ms, m.max_ms)),
        )
        for name, m in measured.items()
    ]
    out.print(grid(_HEADINGS, rows))
    if report.unsent:
        never = count_of(report.unsent, "request")
        out.print(f"\nthe rate was not kept, and {never} went unsent", style="yellow")
    if report.verified:
        out.print(f"\nverified: all {settings.keys:,} rows are exactly as sent", style="green")
