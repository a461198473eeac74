"""`embedserve loadtest`."""

import re
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Annotated, Any

from typer import Context, Option

from embedserve import Client, DataLoss, FailedPrecondition, InvalidArgument
from embedserve.cli.options import AsJson, Dim, DType, Mode, Server, calls_server
from embedserve.cli.output import print_json, progress_bar, telling_what_is_left
from embedserve.cli.results.page import page
from embedserve.cli.results.terminal import print_report
from embedserve.loadtest import SHIPPED_SHAPES, WORKLOADS, Report, Settings, load_shape, run
from embedserve.loadtest.compare import Baseline
from embedserve.loadtest.servers import Connect
from embedserve.loadtest.settings import REPLACED_BY_SHAPE
from embedserve.loadtest.workloads import workload_of

_MS_PER_UNIT = {"us": 0.001, "ms": 1, "s": 1000}


def _option(panel: str, metavar: str, text: str, *names: str, **details: Any) -> Any:
    return Option(*names, metavar=metavar, help=text, rich_help_panel=panel, **details)


_SHAPE, _RESULTS = "Your own requests", "Results"
_SHAPE_HELP = f"The tables of a request: a TOML file, or {' or '.join(SHIPPED_SHAPES)}."


@calls_server
def loadtest(
    server: Server,
    context: Context,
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
        Option(metavar="N", show_default="a closed loop", help="Requests per second, in all."),
    ] = Settings.rate,
    concurrency: Annotated[
        int, Option(metavar="N", help="Workers in each process, each a thread.")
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
    processes: Annotated[
        int, Option(metavar="N", help="Of the load generator; each can use one core.")
    ] = Settings.processes,
    follower: Annotated[
        list[str] | None, Option(metavar="HOST:PORT", help="Read from this follower. Repeatable.")
    ] = None,
    p99_under: Annotated[
        str | None, Option(metavar="TIME", help="Find the highest rate with such a p99, as 10ms.")
    ] = None,
    poisson: Annotated[
        bool, Option("--poisson", help="Send at random times, as independent users do.")
    ] = Settings.poisson,
    shape: Annotated[str | None, _option(_SHAPE, "FILE", _SHAPE_HELP)] = None,
    replay: Annotated[str | None, _option(_SHAPE, "TRACE", "Recorded keys, in Parquet.")] = None,
    max_rows: Annotated[
        int | None, _option(_SHAPE, "N", "Cut each scratch table down to so many.", min=1)
    ] = None,
    as_json: AsJson = False,
    report_path: Annotated[
        Path | None, _option(_RESULTS, "FILE.html", "Also write a page.", "--report")
    ] = None,
    compare: Annotated[
        str | None, _option(_RESULTS, "OLD.json", "Fail if this run is worse than that one.")
    ] = None,
    tolerance: Annotated[
        float, _option(_RESULTS, "SHARE", "How much worse --compare lets a figure be.")
    ] = 0.2,
) -> None:
    """Measure a server on scratch tables, then verify those tables against what was sent."""
    settings = _settings(locals())
    workload_of(settings)  # so that a mistake is named before any call
    if not 0 <= tolerance <= 1000:
        raise InvalidArgument(f"tolerance must be from 0 to 1000; got {tolerance}")
    if report_path and (report_path.is_dir() or not report_path.parent.is_dir()):
        raise InvalidArgument(
            f"cannot write {report_path}: it must be a file in an existing folder"
        )
    with telling_what_is_left():
        primary, settings = _with_roles(server, settings)
        baseline = Baseline(compare, settings) if compare else None
        connect = _Connect(primary, direct)
        with connect(None) as client:
            report = run_with_progress(client, settings, connect)
    mismatch = baseline and baseline.mismatch(report)
    changes = baseline.changes(report, tolerance) if baseline and not mismatch else []
    if as_json:
        print_json(asdict(report) | {"comparison": list(map(asdict, changes))})
    else:
        print_report(report, changes)
    if report_path:
        _write(report_path, page(report, server.address, changes))
    check_verified(report)
    if mismatch:
        raise InvalidArgument(f"{compare} is of a run with {mismatch}")
    if worse := [change.figure for change in changes if change.is_regression]:
        raise FailedPrecondition(f"over {tolerance:.0%} worse than {compare}: {', '.join(worse)}")


def run_with_progress(client: Client, settings: Settings, connect: Connect | None = None) -> Report:
    with progress_bar() as progress:
        return run(client, settings, progress, connect)


def check_verified(report: Report) -> None:
    if not report.verified:
        raise DataLoss(f"the table differs from what was sent: {'; '.join(report.differences)}")


@dataclass(frozen=True)
class _Connect:
    primary: Server
    direct: bool

    def __call__(self, follower: str | None) -> Client:
        server = replace(self.primary, address=follower) if follower else self.primary
        return server.connect(direct=self.direct)


def _settings(flags: dict[str, Any]) -> Settings:
    def is_given(name: str) -> bool:
        return bool(flags["context"].get_parameter_source(name).name == "COMMANDLINE")

    given = {field.name: flags[field.name] for field in fields(Settings) if field.name in flags}
    if flags["shape"] is not None:
        if unused := next(filter(is_given, REPLACED_BY_SHAPE), None):
            raise InvalidArgument(f"--shape takes the place of --{unused.replace('_', '-')}")
        shape = load_shape(flags["shape"], is_replayed=bool(flags["replay"]))
        given["shape"] = shape.with_at_most(flags["max_rows"]) if flags["max_rows"] else shape
    for flag, needed in (("max_rows", "shape"), ("tolerance", "compare")):
        if is_given(flag) and not flags[needed]:
            raise InvalidArgument(f"--{flag.replace('_', '-')} needs --{needed}")
    p99_ms = None if flags["p99_under"] is None else _milliseconds(flags["p99_under"])
    followers = tuple(dict.fromkeys(flags["follower"] or ()))
    return Settings(**given, p99_under_ms=p99_ms, followers=followers)


def _milliseconds(text: str) -> float:
    if not (match := re.fullmatch(r"(\d+\.?\d*|\.\d+) *(us|ms|s)", text.strip())):
        raise InvalidArgument(f"p99-under must be a time such as 10ms, 500us or 1s; got {text!r}")
    return float(match[1]) * _MS_PER_UNIT[match[2]]


def _with_roles(server: Server, settings: Settings) -> tuple[Server, Settings]:
    """Reads go to the followers among the addresses, and scratch tables to their primary."""

    def primary_of(address: str) -> str:
        """Or "" if it is one."""
        with replace(server, address=address).connect() as client:
            return client.status().primary or ""

    primaries = {each: primary_of(each) for each in map(str.strip, server.address.split(","))}
    followers = tuple(dict.fromkeys([*filter(primaries.get, primaries), *settings.followers]))
    given = [address for address, primary in primaries.items() if not primary]
    if len(given) > 1:
        raise InvalidArgument(f"{given[0]} and {given[1]} are both primaries; test one at a time")
    if given or (settings.shape and not settings.shape.has_scratch_tables):
        address = [*given, *followers][0]
    else:
        chain = [primaries[followers[0]]]  # a follower may follow another
        while (above := primary_of(chain[-1])) and above not in chain:
            chain.append(above)
        address = chain[-1]
    return replace(server, address=address), replace(settings, followers=followers)


def _write(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise FailedPrecondition(f"cannot write {path}: {error.strerror}") from None
