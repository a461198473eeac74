"""`embedserve status`."""

import itertools
import time
from collections.abc import Iterator
from dataclasses import asdict
from typing import Annotated, NamedTuple

from rich.console import Group
from rich.live import Live
from rich.text import Text
from typer import Option

from embedserve import Client, InvalidArgument, ShardStatus, Status
from embedserve.cli.options import AsJson, Server, calls_server, seconds_option
from embedserve.cli.output import age_text, console, count_of, grid, print_json, size_text

_HEADINGS = (">shard", "state", "node", ">pid", "device", ">rows", ">memory", ">log", ">snapshot")
_RATE_HEADINGS = (">pushed/s", ">read/s")


class Rates(NamedTuple):
    """None where a shard was down, or has restarted and counts anew."""

    rows_pushed_per_s: float | None = None
    rows_read_per_s: float | None = None

    @classmethod
    def between(cls, before: ShardStatus, after: ShardStatus, seconds: float) -> "Rates":
        pushed, read = after.rows_pushed - before.rows_pushed, after.rows_read - before.rows_read
        is_one_run = before.up and after.up and (before.node, before.pid) == (after.node, after.pid)
        if is_one_run and min(pushed, read) >= 0:
            return cls(pushed / seconds, read / seconds)
        return cls()


@calls_server
def status(
    server: Server,
    watch: Annotated[bool, Option("--watch", help="Keep going, with rows a second.")] = False,
    interval: Annotated[float, seconds_option(help="Between the reports of --watch.")] = 1,
    count: Annotated[
        int | None, Option(metavar="N", min=1, help="End --watch after this many reports.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show each shard's device, rows, memory, log size and snapshot age."""
    if count and not watch:
        raise InvalidArgument("--count needs --watch")
    with server.connect() as client:
        reports = itertools.islice(_watch(client, interval), count if watch else 1)
        out = console()
        if watch and out.is_terminal and not as_json:
            with Live(console=out, auto_refresh=False) as live:
                for report, rates in reports:
                    live.update(_render(server, report, rates), refresh=True)
            return
        for report, rates in reports:
            if as_json:
                _print_json(report, rates if watch else {})
            else:
                out.print(_render(server, report, rates if watch else {}))


def _watch(client: Client, interval_s: float) -> Iterator[tuple[Status, dict[int, Rates]]]:
    before: dict[int, ShardStatus] = {}
    then = 0.0
    while True:
        report, now = client.status(), time.monotonic()
        rates = {
            s.id: Rates.between(before[s.id], s, now - then) if s.id in before else Rates()
            for s in report.shards
        }
        yield report, rates
        before, then = {shard.id: shard for shard in report.shards}, now
        time.sleep(interval_s)


def _print_json(report: Status, rates: dict[int, Rates]) -> None:
    shards = [asdict(s) | (rates[s.id]._asdict() if rates else {}) for s in report.shards]
    print_json(asdict(report) | {"shards": shards})


def _render(server: Server, report: Status, rates: dict[int, Rates]) -> Group:
    shards = report.shards
    title = (
        f"embedserve {report.version} at {server.address}: "
        f"{sum(shard.up for shard in shards)} of {count_of(len(shards), 'shard')} up, "
        f"{count_of(report.tables, 'table')}, {count_of(sum(s.rows for s in shards), 'row')}"
    )
    rows = [
        [*_cells(shard), *("-" if r is None else f"{r:,.0f}" for r in rates.get(shard.id, ()))]
        for shard in shards
    ]
    problems = [Text(f"shard {s.id}: {s.problem}", "red") for s in shards if s.problem]
    return Group(title, grid(_HEADINGS + (_RATE_HEADINGS if rates else ()), rows), *problems)


def _cells(shard: ShardStatus) -> list[object]:
    if not shard.up:
        return [shard.id, "DOWN", *["-"] * (len(_HEADINGS) - 2)]
    age = age_text(time.time() - shard.snapshot_ms / 1000) if shard.snapshot_ms else "never"
    sizes = size_text(shard.size_bytes), size_text(shard.log_bytes)
    return [shard.id, "up", shard.node, shard.pid, shard.device, f"{shard.rows:,}", *sizes, age]
