"""Kills shards and the whole server under four writers, and times a large shard's return."""

import random
import signal
import time
from pathlib import Path

import numpy as np

from loadtests.durability.batches import DIM, fill
from loadtests.durability.victim import Victim, wait_until
from loadtests.durability.writers import Writers
from loadtests.report import Report

_SERVER_KILL_PERIOD = 25
_WARM = "a spare process is ready"
_UNTIL_SYNCED_S = 2.0  # the log then leaves the page cache, so that all of it is read from the disk


def kills(report: Report, folder: Path, count: int = 200, seed: int = 0) -> None:
    """Each kill strikes a process that is taking pushes. Ctrl-C skips to the check."""
    chance = random.Random(seed)
    killed = {"shard": 0, "serve": 0}
    with (
        Victim("--shards", "2", "--data-dir", folder, "--spare") as victim,
        Writers(victim.address, "kills", seed) as writers,
    ):
        # Noted and not raised, since an interrupt in a restart would leave no server to check.
        interrupted: list[int] = []
        signal.signal(signal.SIGINT, lambda number, _: interrupted.append(number))
        while (done := sum(killed.values())) < count and not interrupted:
            writers.await_progress()
            time.sleep(chance.uniform(0, 0.1))
            if done >= (killed["serve"] + 1) * _SERVER_KILL_PERIOD:
                victim.kill()
                victim.start()
                killed["serve"] += 1
            else:
                shards = chance.choice([[0], [1], [0, 1]])[: count - done]
                victim.kill_shards(*shards)
                killed["shard"] += len(shards)
                victim.shards()
            print(f"{sum(killed.values())} kills, {writers.batches} batches", flush=True)
        wrong = writers.finish()
    report.table("kill -9", [{**killed, "batches": writers.batches, "wrong rows": wrong}])
    report.at_least("kills", sum(killed.values()), count)
    report.at_most("rows with a lost, doubled or reordered update", wrong, 0)


def recovery(report: Report, folder: Path, rows: int = 1_000_000) -> None:
    """From the kill to the first answered lookup, after each of three passes over the rows."""
    results = [
        {"spare": spare, "passes": passes, "log MB": round(log_bytes / 1e6), "seconds": seconds}
        for spare in (True, False)
        for passes, (log_bytes, seconds) in enumerate(_returns(folder / str(spare), spare, rows), 1)
    ]
    report.table(f"a killed shard of {rows:,} rows of dim {DIM}", results)
    report.at_most("seconds with a spare, after one pass", results[0]["seconds"], 3)
    report.at_most("seconds in any case", max(row["seconds"] for row in results), 10)


def _returns(folder: Path, spare: bool, rows: int) -> list[tuple[int, float]]:
    """The log's size and the seconds, for each pass. The third brings on a checkpoint."""
    flag = "--spare" if spare else "--no-spare"
    results: list[tuple[int, float]] = []
    with Victim("--shards", "1", "--data-dir", folder, flag) as victim:
        table = victim.client.create_table("recovery", DIM)
        for _ in range(3):
            fill(table, rows)
            if spare:
                wait_until(lambda: victim.server.log.count(_WARM) > len(results), _WARM)
            digest, (shard,) = table.digest(), victim.shards()
            time.sleep(_UNTIL_SYNCED_S)
            killed_s = time.perf_counter()
            victim.kill_shards(0)
            table.get(np.arange(16), missing="error")
            results.append((shard.log_bytes, time.perf_counter() - killed_s))
            if table.digest() != digest:
                raise AssertionError("the shard came back with other rows")
    return results
