"""The disk space taken under endless updates to the same rows."""

from contextlib import suppress
from pathlib import Path

from embedserve.core.limits import MIB
from embedserve.engine.storage.schedule import allowed_surplus_bytes
from loadtests.durability.batches import DIM, ROWS, VALUES, fill
from loadtests.durability.victim import Victim
from loadtests.report import Report

_TABLE_ROWS = 64 * ROWS
_TABLE_BYTES = _TABLE_ROWS * (8 + VALUES[0].nbytes)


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


def _size_bytes(folder: Path) -> int:
    total = 0
    for path in folder.rglob("*"):
        with suppress(FileNotFoundError):  # a checkpoint has just let it go
            total += path.stat().st_size
    return total
