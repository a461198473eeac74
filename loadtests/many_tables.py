"""What a create, a writer, a snapshot and an idle second cost at 100 tables, and at 10,000.

python -m loadtests.many_tables
"""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import count

import numpy as np
import psutil

from embedserve import Client
from embedserve.cluster.local import LocalServer
from loadtests.report import Report

_TABLE_COUNTS = (100, 10_000)
_REPEATS = 21
_SNAPSHOTS = 5
_IDLE_S = 10
_ABOUT_THE_SAME = 1.5


def main() -> int:
    report = Report("many_tables", shards=2)
    with tempfile.TemporaryDirectory() as folder:
        flags = "--shards", "2", "--data-dir", folder, "--max-tables", "20000"
        with LocalServer(*flags) as server, Client(server.address, timeout_s=600) as client:
            few, many = (_costs_at(table_count, server, client) for table_count in _TABLE_COUNTS)
    report.table("medians; all tables have a ttl_s, and 100 have rows", [few, many])
    for what in list(few)[1:]:
        report.at_most(f"{what}, 10,000 tables over 100", many[what] / few[what], _ABOUT_THE_SAME)
    return report.finish()


def _costs_at(table_count: int, server: LocalServer, client: Client) -> dict[str, float]:
    for number in range(client.status().tables, table_count):
        table = client.create_table(f"table-{number}", 16, ttl_s=86_400)
        if number < _TABLE_COUNTS[0]:
            table.set(np.arange(1_000), np.ones((1_000, 16), np.float32))
    names = (f"{table_count}-{number}" for number in count())
    return {
        "tables": table_count,
        "create ms": _median_ms(lambda: client.create_table(next(names), 16), _REPEATS),
        "writer ms": _median_ms(lambda: table.writer().close(), _REPEATS),
        "snapshot ms": _median_ms(lambda: client.snapshot(next(names)), _SNAPSHOTS),
        "idle CPU %": _idle_percent([server.process.pid, *(s.pid for s in client.status().shards)]),
    }


def _median_ms(call: Callable[[], object], repeats: int) -> float:
    seconds = []
    for _ in range(repeats):
        began_s = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - began_s)
    return 1000 * statistics.median(seconds)


def _idle_percent(pids: list[int]) -> float:
    """Of one core, for the gateway and the shards together."""
    processes = [psutil.Process(pid) for pid in pids]
    for process in processes:
        process.cpu_percent()
    time.sleep(_IDLE_S)
    return sum(process.cpu_percent() for process in processes)


if __name__ == "__main__":
    sys.exit(main())
