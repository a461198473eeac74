"""The longest that any request waits while a large table grows, and while it is snapshotted."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from embedserve import Client
from loadtests.durability.batches import DIM, VALUES, fill
from loadtests.durability.victim import PATIENCE_S, Victim
from loadtests.report import Report

_PROBE_ROWS = 64
_PROBE_PAUSE_S = 0.002


def stalls(report: Report, folder: Path, rows: int = 10_000_000) -> None:
    """One shard holds it all. A second client reads and writes a few random rows in turn."""
    with (
        Victim("--shards", "1", "--data-dir", folder) as victim,
        Client(victim.address, timeout_s=PATIENCE_S) as prober,
    ):
        table = victim.client.create_table("stalls", DIM)
        probed, random = prober.table("stalls"), np.random.default_rng(0)
        requests: dict[str, Callable[[], object]] = {
            "lookup": lambda: probed.get(random.integers(rows, size=_PROBE_ROWS)),
            "push": lambda: probed.add(
                random.integers(rows, size=_PROBE_ROWS), VALUES[:_PROBE_ROWS]
            ),
        }
        for request in requests.values():
            request()  # connecting is not a stall
        jobs: dict[str, Callable[[], object]] = {
            "growing": lambda: fill(table, rows),
            "snapshot": lambda: victim.client.snapshot("stalls"),
        }
        for phase, job in jobs.items():
            started_s = time.perf_counter()
            waits_ms = _probe_during(job, requests)
            report.table(
                f"{phase}: {rows:,} rows of dim {DIM} in {time.perf_counter() - started_s:.1f} s",
                [
                    {
                        "request": name,
                        "count": len(waits),
                        "p50 ms": np.median(waits),
                        "p99 ms": np.percentile(waits, 99),
                        "max ms": max(waits),
                    }
                    for name, waits in waits_ms.items()
                ],
            )
            report.at_most(f"longest wait, {phase}, ms", max(map(max, waits_ms.values())), 250)


def _probe_during(
    job: Callable[[], object], requests: dict[str, Callable[[], object]]
) -> dict[str, list[float]]:
    def probe(request: Callable[[], object]) -> list[float]:
        waits_ms: list[float] = []
        while not (waits_ms and running.done()):
            sent_s = time.perf_counter()
            request()
            waits_ms.append(1_000 * (time.perf_counter() - sent_s))
            time.sleep(_PROBE_PAUSE_S)
        return waits_ms

    with ThreadPoolExecutor(1 + len(requests)) as threads:
        running = threads.submit(job)
        waits_ms = dict(zip(requests, threads.map(probe, requests.values()), strict=True))
        running.result()
    return waits_ms
