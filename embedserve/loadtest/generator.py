"""One process's workers, each a thread."""

import time
from collections.abc import Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import dataclass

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
        first = number * settings.concurrency
        self._workers = {
            worker: Worker(tables, worker, primary, readers[worker % len(readers)])
            for worker in range(first, first + settings.concurrency)
        }

    def send(self, duration_s: float, rate: float | None, advance: Advance) -> list[Sent]:
        """`rate` is that of all processes together."""
        if rate:
            time.sleep(self._number / rate)  # so that the processes' turns fall between each other
        schedule = Schedule(Clock(), duration_s, rate and rate / self._settings.processes)
        latencies, cpu_before_s = Latencies(), time.process_time()
        with ThreadPoolExecutor(len(self._workers), "loadtest") as pool:
            try:
                busy = {pool.submit(self._work, n, schedule, latencies) for n in self._workers}
                while busy:
                    done, busy = wait(busy, PROGRESS_INTERVAL_S, FIRST_EXCEPTION)
                    for worker in done:
                        worker.result()
                    # An open loop's last request goes out before its time is over.
                    elapsed_s = max(duration_s, schedule.elapsed_s)
                    advance(min(1.0, schedule.elapsed_s / duration_s) if busy else 1.0)
            finally:
                schedule.clock.stop()
        cpu_share = (time.process_time() - cpu_before_s) / elapsed_s
        busy_share = max(0.0, 1 - schedule.idle_s / (len(self._workers) * elapsed_s))
        is_direct = any(client.is_direct for client in self._clients)
        return [Sent(latencies, elapsed_s, schedule.unsent, cpu_share, busy_share, is_direct)]

    def _work(self, number: int, schedule: Schedule, latencies: Latencies) -> None:
        settings, worker = self._settings, self._workers[number]
        read_share = settings.shape.read_share if settings.shape else settings.read_share
        # Each starts elsewhere in the pattern, or all would come to their rare pushes together.
        start = round(number / settings.workers / (min(read_share, 1 - read_share) or 1))
        requests = self._workload.requests(worker, read_share, start)
        if settings.window == 1:
            drive(schedule, requests, latencies.record)
            return
        with worker.table.writer(window=settings.window) as writer:
            worker.pusher = writer
            drive(schedule, requests, latencies.record, settings.window, writer.flush)
