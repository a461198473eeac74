"""`embedserve status`."""

import itertools
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Annotated, Any, NamedTuple

from rich.console import Group, RenderableType
from rich.live import Live
from rich.text import Text
from typer import Option

from embedserve import Activity, Client, InvalidArgument, ShardStatus, Status
from embedserve.cli.options import AsJson, Server, calls_server, seconds_option
from embedserve.cli.output import (
    age_text,
    console,
    count_of,
    figure_text,
    grid,
    print_json,
    size_text,
)
from embedserve.cli.rate_tables import PROCESS_HEADINGS, TABLE_HEADINGS, process_rows, table_row
from embedserve.client.rates import ProcessRates, TableRates, process_rates, table_rates

_HEADINGS = (">shard", "state", "node", ">pid", "device", ">rows", ">memory", ">log", ">snapshot")
_RATE_HEADINGS = (">pushed/s", ">read/s")
_MOST_TABLES = 10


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


@dataclass(frozen=True)
class Reading:
    """All but `status` are for --watch. `rates` is by shard."""

    status: Status
    rates: dict[int, Rates] = field(default_factory=dict)
    processes: list[ProcessRates] = field(default_factory=list)
    tables: list[TableRates] = field(default_factory=list)


@calls_server
def status(
    server: Server,
    watch: Annotated[
        bool, Option("--watch", help="Keep going, with rates, p99 and misses.")
    ] = False,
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
        readings = (
            itertools.islice(_watch(client, interval), count)
            if watch
            else [Reading(client.status())]
        )
        out = console()
        if watch and out.is_terminal and not as_json:
            with Live(console=out, auto_refresh=False) as live:
                for reading in readings:
                    live.update(_render(server, reading), refresh=True)
            return
        for reading in readings:
            if as_json:
                print_json(_as_json(reading))
            else:
                out.print(_render(server, reading))


def _watch(client: Client, interval_s: float) -> Iterator[Reading]:
    before: dict[int, ShardStatus] = {}
    earlier: Activity | None = None
    then, is_monitored = 0.0, "monitoring" in client.capabilities()
    while True:
        report, now = client.status(), time.monotonic()
        rates = {
            s.id: Rates.between(before[s.id], s, now - then) if s.id in before else Rates()
            for s in report.shards
        }
        activity = client.activity() if is_monitored else None
        processes = process_rates(earlier, activity) if earlier and activity else []
        yield Reading(report, rates, processes, table_rates(earlier, activity) if activity else [])
        before, then, earlier = {shard.id: shard for shard in report.shards}, now, activity
        time.sleep(interval_s)


def _as_json(reading: Reading) -> dict[str, Any]:
    document = asdict(reading.status)
    if reading.rates:
        for shard in document["shards"]:
            shard |= reading.rates[shard["id"]]._asdict()
        document["process_rates"] = list(map(asdict, reading.processes))
        document["table_rates"] = list(map(asdict, reading.tables))
    return document


def _render(server: Server, reading: Reading) -> Group:
    report, rates, shards = reading.status, reading.rates, reading.status.shards
    parts: list[RenderableType] = [
        f"embedserve {report.version} at {server.address}: "
        f"{sum(shard.up for shard in shards)} of {count_of(len(shards), 'shard')} up, "
        f"{count_of(report.tables, 'table')}, {count_of(sum(s.rows for s in shards), 'row')}"
    ]
    if report.role == "follower":
        lag = "not yet caught up" if report.lag_s is None else f"{report.lag_s:,.2f} s behind"
        parts.append(f"a follower of {report.primary}, {lag}")
    rows = [[*_cells(shard), *map(figure_text, rates.get(shard.id, ()))] for shard in shards]
    parts.append(grid(_HEADINGS + (_RATE_HEADINGS if rates else ()), rows))
    parts += [Text(f"shard {s.id}: {s.problem}", "red") for s in shards if s.problem]
    if reading.processes:
        parts += ["", grid(PROCESS_HEADINGS, process_rows(reading.processes))]
    if tables := sorted(reading.tables, key=_rows_per_s, reverse=True):
        parts += ["", grid(TABLE_HEADINGS, map(table_row, tables[:_MOST_TABLES]))]
    if quieter := tables[_MOST_TABLES:]:
        parts.append(f"and {count_of(len(quieter), 'quieter table')}; --json has all")
    return Group(*parts)


def _rows_per_s(table: TableRates) -> float:
    return (table.rows_read_per_s or 0) + (table.rows_pushed_per_s or 0)


def _cells(shard: ShardStatus) -> list[object]:
    if not shard.up:
        return [shard.id, "DOWN", *["-"] * (len(_HEADINGS) - 2)]
    age = age_text(time.time() - shard.snapshot_ms / 1000) if shard.snapshot_ms else "never"
    sizes = size_text(shard.size_bytes), size_text(shard.log_bytes)
    return [shard.id, "up", shard.node, shard.pid, shard.device, f"{shard.rows:,}", *sizes, age]
