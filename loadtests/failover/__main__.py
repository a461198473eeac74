"""Read through the faults of a primary, and then of its follower. Exits 1 if a read suffers."""

import argparse
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from embedserve import Client
from loadtests.durability.victim import Victim, wait_until
from loadtests.failover.traffic import DIM, Traffic
from loadtests.report import Report

_TABLE = "rising"
# Shorter than any recovery, so that a read that only waits for one fails.
_READ_TIMEOUT_S = 2.5
_FROZEN_S = 4.0
_BLOCK_ROWS = 100_000

Fault = tuple[str, Callable[[], object]]


def faults_of(victim: Victim, role: str) -> Iterator[Fault]:
    """Each returns once the server is whole again."""

    def lose_a_shard() -> None:
        victim.kill_shards(0)
        victim.shards()

    def freeze(pid: int) -> None:
        os.kill(pid, signal.SIGSTOP)
        try:
            time.sleep(_FROZEN_S)
        finally:
            os.kill(pid, signal.SIGCONT)

    def repartition() -> None:
        victim.kill()
        victim.start("--shards", str(int(str(victim.flag("--shards"))) + 1))

    yield f"the {role} loses a shard", lose_a_shard
    yield f"a shard of the {role} freezes", lambda: freeze(victim.shards()[0].pid)
    yield f"the {role} is killed, and returns with a shard more", repartition


def run(report: Report, folder: Path, rows: int) -> None:
    with ExitStack() as stack:
        primary = stack.enter_context(Victim("--shards", "2", "--data-dir", folder / "primary"))
        table = primary.client.create_table(_TABLE, DIM)
        for start in range(0, rows, _BLOCK_ROWS):  # at keys that the traffic leaves alone
            keys = -1 - np.arange(start, min(rows, start + _BLOCK_ROWS))
            table.set(keys, np.random.default_rng(start).normal(size=(len(keys), DIM)))
        flags = ("--follow", primary.address, "--shards", "1", "--data-dir", folder / "follower")
        follower = stack.enter_context(Victim(*flags))
        both, copy = [follower.address, primary.address], follower.client.table(_TABLE)

        def handle(address: str | list[str], **options: Any) -> Any:
            client = Client(address, timeout_s=_READ_TIMEOUT_S, **options)
            return stack.enter_context(client).table(_TABLE)

        with_both = {
            "both addresses": handle(both),
            "both, by gateways": handle(both, direct=False),
        }
        others = {"the follower alone": handle(follower.address)}
        results: list[dict[str, Any]] = []
        for victim, role, rankers in (
            (primary, "primary", with_both | others),
            (follower, "follower", with_both),
        ):
            with Traffic(table, rankers) as traffic:
                traffic.await_fresh_rows()
                for fault, strike in faults_of(victim, role):
                    strike()
                    if victim is follower:
                        _await_return(primary, traffic)
                    traffic.await_fresh_rows()
                    results += _results(fault, traffic)
            wait_until(lambda: copy.digest() == table.digest(), "the digests are equal")
            print(f"after the {role}'s faults, both digests are {table.digest()}", flush=True)
    report.table(f"reads of 64 keys, beside {rows:,} other rows", results)
    for column in ("failed", "rows back in time", "torn rows"):
        report.at_most(column, sum(row[column] for row in results), 0)


def _await_return(primary: Victim, traffic: Traffic) -> None:
    """Until no ranker reads from the primary any more, so that the move back is checked too."""

    def rows_read() -> int:
        return sum(shard.rows_read for shard in primary.shards())

    def primary_is_spared() -> bool:
        before = rows_read()
        traffic.await_fresh_rows()
        time.sleep(1)
        return rows_read() == before

    wait_until(primary_is_spared, "the rankers are back at the follower")


def _results(fault: str, traffic: Traffic) -> Iterator[dict[str, Any]]:
    for ranker, tally in traffic.take_tallies().items():
        print(f"{fault}: {ranker}: {tally.reads} reads", *tally.failures[:3], flush=True)
        yield {
            "fault": fault,
            "ranker": ranker,
            "reads": tally.reads,
            "failed": len(tally.failures),
            "rows back in time": tally.went_back,
            "torn rows": tally.torn,
            "longest read, s": tally.longest_s,
        }


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m loadtests.failover", description=__doc__)
    parser.add_argument("--rows", type=int, default=500_000, help="that are copied and not read")
    rows = parser.parse_args().rows
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers end too
    report = Report("failover")
    with tempfile.TemporaryDirectory(prefix="failover-") as folder:
        run(report, Path(folder), rows)
    return report.finish()


if __name__ == "__main__":
    sys.exit(main())
