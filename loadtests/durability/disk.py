"""What storing costs: in push rate, and in disk space under endless updates to the same rows."""

import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from embedserve import Table
from embedserve.core.limits import MIB
from embedserve.storage.schedule import allowed_surplus_bytes
from loadtests.durability.batches import DIM, ROWS, VALUES, fill
from loadtests.durability.victim import Victim
from loadtests.report import Report

_TABLE_ROWS = 64 * ROWS
_TABLE_BYTES = _TABLE_ROWS * (8 + VALUES[0].nbytes)
_MEASURE_S = 3.0


def rates(report: Report, folder: Path) -> None:
    """One pipelined writer and one shard, checkpoints included, beside plain writes to a file."""
    servers: dict[str, tuple[str | Path, ...]] = {
        "--in-memory": ("--in-memory",),
        "--fsync interval": ("--fsync", "interval", "--data-dir", folder / "interval"),
        "--fsync always": ("--fsync", "always", "--data-dir", folder / "always"),
    }
    passes_a_second = {}
    with ExitStack() as stack:

        def start(flags: tuple[str | Path, ...]) -> Table:
            victim = stack.enter_context(Victim("--shards", "1", *flags))
            return victim.client.create_table("rates", DIM)

        with ThreadPoolExecutor() as threads:
            tables = dict(zip(servers, threads.map(start, servers.values()), strict=True))
        for name, table in tables.items():
            passes_a_second[name] = _rate(partial(fill, table, _TABLE_ROWS))
    for name, batches_a_sync in (("disk, a sync in 16 batches", 16), ("disk, a sync a batch", 1)):
        with (folder / "plain").open("wb", buffering=0) as file:
            passes_a_second[name] = _rate(partial(_write_pass, file.fileno(), batches_a_sync))
    report.table(
        f"pushes of {ROWS} x {DIM} float32 to {_TABLE_ROWS:,} rows",
        [
            {
                "target": name,
                "million rows/s": rate * _TABLE_ROWS / 1e6,
                "MB/s": rate * _TABLE_BYTES / 1e6,
                "of in-memory": rate / passes_a_second["--in-memory"],
            }
            for name, rate in passes_a_second.items()
        ],
    )


def space(report: Report, folder: Path, passes: int = 120) -> None:
    """The directory's size is sampled after every pass over the rows."""
    sizes = []
    with Victim("--shards", "1", "--data-dir", folder) as victim:
        table = victim.client.create_table("space", DIM)
        for _ in range(passes):
            fill(table, _TABLE_ROWS)
            sizes.append(_size_bytes(folder))
    quarter = passes // 4
    report.table(
        f"updates to the same {_TABLE_BYTES // MIB} MiB of rows",
        [
            {"pushed MiB": end * _TABLE_BYTES // MIB, "peak MiB": max(part) // MIB}
            for end in range(quarter, passes + 1, quarter)
            for part in [sizes[end - quarter : end]]
        ],
    )
    # Two checkpoints, and the log at which pushes wait for the second, with its last batch.
    bound_bytes = 3 * _TABLE_BYTES + 2 * allowed_surplus_bytes(_TABLE_BYTES) + 2 * MIB
    report.at_most("peak size of the directory, MiB", max(sizes) // MIB, bound_bytes // MIB)


def _rate(work: Callable[[], None]) -> float:
    work()
    os.sync()  # or what was written before would slow this down
    count, started_s = 0, time.perf_counter()
    while (elapsed_s := time.perf_counter() - started_s) < _MEASURE_S:
        work()
        count += 1
    return count / elapsed_s


def _write_pass(descriptor: int, batches_a_sync: int) -> None:
    batch = bytes(8 * ROWS) + VALUES.tobytes()
    for number in range(1, _TABLE_ROWS // ROWS + 1):
        os.write(descriptor, batch)
        if number % batches_a_sync == 0:
            os.fdatasync(descriptor)


def _size_bytes(folder: Path) -> int:
    total = 0
    for path in folder.rglob("*"):
        with suppress(FileNotFoundError):  # a checkpoint has just let it go
            total += path.stat().st_size
    return total
