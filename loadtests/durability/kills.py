"""Kills shards and the whole server under four writers, and times a large shard's return."""

import random
import time
from contextlib import suppress
from pathlib import Path

import numpy as np

from loadtests.durability.batches import DIM, fill
from loadtests.durability.victim import Victim
from loadtests.durability.writers import Writers
from loadtests.report import Report

_SERVER_KILL_PERIOD = 25


def kills(report: Report, folder: Path, count: int = 200, seed: int = 0) -> None:
    """Each kill strikes a process that is taking pushes. Ctrl-C skips to the check."""
    chance = random.Random(seed)
    killed = {"shard": 0, "serve": 0}
    with (
        Victim("--shards", "2", "--data-dir", folder) as victim,
        Writers(victim.address, "kills", seed) as writers,
    ):
        with suppress(KeyboardInterrupt):
            while (done := sum(killed.values())) < count:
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
    """From the kill to the first answered lookup: after one pass over the rows, then three."""
    results = []
    with Victim("--shards", "1", "--data-dir", folder) as victim:
        table = victim.client.create_table("recovery", DIM)
        for passes in (1, 2, 3):
            fill(table, rows)
            digest, (shard,) = table.digest(), victim.shards()
            killed_s = time.perf_counter()
            victim.kill_shards(0)
            table.get(np.arange(16), missing="error")
            seconds = time.perf_counter() - killed_s
            if table.digest() != digest:
                raise AssertionError("the shard came back with other rows")
            results.append({"passes": passes, "log MB": shard.log_bytes / 1e6, "seconds": seconds})
    report.table(f"a killed shard of {rows:,} rows of dim {DIM}", results)
    report.at_most("seconds until it serves again", max(row["seconds"] for row in results), 10)
