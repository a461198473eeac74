"""One process's workers, each a thread."""

import time
from collections.abc import Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from random import Random

from embedserve import Client
from embedserve.loadtest.latencies import Latencies
from embedserve.loadtest.pacing import Clock, Schedule, drive
from embedserve.loadtest.scratch import Advance
from embedserve.loadtest.settings import Settings
from embedserve.loadtest.workloads import LoadedTable, Worker, workload_of

PROGRESS_INTERVAL_S = 0.2


@dataclass(frozen=True)
class Sent:
    """What one process did in a trial. `Trial` explains the fields."""

    latencies: Latencies
    elapsed_s: float
    unsent: int
    cpu_share: float
    starved_share: float
    workers_busy_share: float
    is_direct: bool


class Generator:
    """Its workers outlast a trial, since each knows where it is in its pushes."""

    def __init__(
        self,
        settings: Settings,
        tables: Sequence[LoadedTable],
        primary: Client,
        followers: Sequence[Client],
        number: int = 0,
    ) -> None:
        self._settings, self._number, self._workload = settings, number, workload_of(settings)
        self._clients, readers = [primary, *followers], followers or [primary]
        self._random = Random(settings.seed + number) if settings.poisson else None
        first = number * settings.concurrency
        self._workers = {
            worker: Worker(tables, worker, primary, readers[worker % len(readers)])
            for worker in range(first, first + settings.concurrency)
        }

    def send(self, duration_s: float, rate: float | None, advance: Advance) -> list[Sent]:
        """`rate` is that of all processes together."""
        if rate:
            time.sleep(self._number / rate)  # so that the processes' turns fall between each other
        own_rate = rate and rate / self._settings.processes
        schedule = Schedule(Clock(), duration_s, own_rate, self._random)
        latencies, cpu_before_s, waited_s = Latencies(), time.process_time(), 0.0
        with ThreadPoolExecutor(len(self._workers), "loadtest") as pool:
            try:
                busy = {pool.submit(self._work, n, schedule, latencies) for n in self._workers}
                while busy:
                    done, busy = wait(busy, PROGRESS_INTERVAL_S, FIRST_EXCEPTION)
                    waited_s += sum(worker.result() for worker in done)
                    # An open loop's last request goes out before its time is over.
                    elapsed_s = max(duration_s, schedule.elapsed_s)
                    advance(min(1.0, schedule.elapsed_s / duration_s) if busy else 1.0)
            finally:
                schedule.clock.stop()
        sent = Sent(
            latencies,
            elapsed_s,
            schedule.unsent,
            cpu_share=(time.process_time() - cpu_before_s) / elapsed_s,
            starved_share=waited_s / (len(self._workers) * elapsed_s),
            workers_busy_share=max(0.0, 1 - schedule.idle_s / (len(self._workers) * elapsed_s)),
            is_direct=any(client.is_direct for client in self._clients),
        )
        return [sent]

    def _work(self, number: int, schedule: Schedule, latencies: Latencies) -> float:
        """Returns how long it waited for a core."""
        settings, worker, starved_before_s = self._settings, self._workers[number], starved_s()
        read_share = settings.shape.read_share if settings.shape else settings.read_share
        # Each starts elsewhere in the pattern, or all would come to their rare pushes together.
        start = round(number / settings.workers / (min(read_share, 1 - read_share) or 1))
        requests = self._workload.requests(worker, read_share, start)
        if settings.window == 1:
            drive(schedule, requests, latencies.record)
        else:
            with worker.table.writer(window=settings.window) as writer:
                worker.pusher = writer
                drive(schedule, requests, latencies.record, settings.window, writer.flush)
        return starved_s() - starved_before_s


def starved_s() -> float:
    """How long this thread has been ready to run without a core. 0 where the system cannot tell."""
    try:
        return int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9
    except OSError:
        return 0.0
