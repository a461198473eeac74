"""A shard's resident memory: for each of 10 million rows, and under endless new keys.

python -m loadtests.memory
"""

import sys

import numpy as np
import psutil

from embedserve import Client, Table
from embedserve.cluster.local import LocalServer
from embedserve.core.limits import MIB
from loadtests.durability.batches import DIM, ROWS, VALUES, fill
from loadtests.report import Report

_KEY_COUNT = 10_000_000
_MAX_ROWS = 256 * ROWS


def main() -> int:
    report = Report("memory", dim=DIM)
    with LocalServer("--shards", "1", "--in-memory") as server, Client(server.address) as client:
        shard = psutil.Process(client.status().shards[0].pid)
        empty_bytes = shard.memory_info().rss
        table = client.create_table("large", DIM)
        fill(table, _KEY_COUNT)
        full_bytes, rows = shard.memory_info().rss, table.count()
        row = {"rows": rows, "empty MiB": empty_bytes / MIB, "full MiB": full_bytes / MIB}
        report.table("the shard's process", [row | {"bytes a row, all in": full_bytes / rows}])
        report.at_most("bytes that each row adds", (full_bytes - empty_bytes) / rows, 300)
        table.drop()

        capped, sizes = client.create_table("capped", DIM, max_rows=_MAX_ROWS), []
        for turn in range(10):
            _add_new_keys(capped, first=turn * _MAX_ROWS)
            sizes.append({"rows": capped.count(), "MiB": shard.memory_info().rss / MIB})
        report.table(f"after each {_MAX_ROWS:,} new keys, with max_rows of as many", sizes)
        report.at_most("the last over the first", sizes[-1]["MiB"] / sizes[0]["MiB"], 1.05)
    return report.finish()


def _add_new_keys(table: Table, first: int) -> None:
    with table.writer() as writer:
        for start in range(first, first + _MAX_ROWS, ROWS):
            writer.add(np.arange(start, start + ROWS), VALUES)


if __name__ == "__main__":
    sys.exit(main())
