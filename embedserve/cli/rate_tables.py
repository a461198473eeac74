"""A server's own figures as rows of text, for `status --watch` and `loadtest`."""

from collections.abc import Sequence

from embedserve.cli.output import age_text, figure_text, share_text, size_text
from embedserve.client.rates import ProcessRates, TableRates

PROCESS_HEADINGS = (
    *("process", ">req/s", ">read p99", ">push p99", ">load", ">missed", ">refused"),
    *(">busy", ">CPU", ">RAM", ">limit"),
)
TABLE_HEADINGS = ("table", ">read/s", ">missed", ">pushed/s", ">last write")


def process_rows(processes: Sequence[ProcessRates]) -> list[Sequence[str]]:
    """`load` is a shard's share of all rows that were read or pushed."""
    total = sum(process.rows_read_per_s + process.rows_pushed_per_s for process in processes)
    rows: list[Sequence[str]] = []
    for each in processes:
        load, limit_bytes = each.rows_read_per_s + each.rows_pushed_per_s, each.memory_limit_bytes
        rows.append(
            (
                each.name,
                figure_text(each.requests_per_s),
                _ms_text(each.lookup_p99_ms),
                _ms_text(each.push_p99_ms),
                share_text(load / total if total and limit_bytes else None),
                share_text(each.missed_share, 1),
                figure_text(each.refusals),
                share_text(each.busy_share),
                share_text(each.cpu_share),
                size_text(each.resident_bytes),
                share_text(each.size_bytes / limit_bytes if limit_bytes else None),
            )
        )
    return rows


def table_row(table: TableRates) -> Sequence[str]:
    return (
        table.name,
        figure_text(table.rows_read_per_s),
        share_text(table.missed_share, 1),
        figure_text(table.rows_pushed_per_s),
        "-" if table.last_write_age_s is None else age_text(table.last_write_age_s),
    )


def _ms_text(ms: float | None) -> str:
    return "-" if ms is None else f"{ms:,g} ms"
