"""A load test from start to end: fill, warm up, measure, verify."""

from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from functools import partial

from embedserve import Client, InvalidArgument, tune_allocator
from embedserve.loadtest.pacing import Clock, Schedule, drive
from embedserve.loadtest.report import Latencies, Report
from embedserve.loadtest.scratch import Advance, Scratch, scratch_table
from embedserve.loadtest.settings import Settings
from embedserve.loadtest.workloads import Worker, Workload, workload_named

_PROGRESS_INTERVAL_S = 0.2


def run(
    client: Client, settings: Settings, on_progress: Callable[[str, float], None] = lambda *_: None
) -> Report:
    """`on_progress` is told the phase, and the share of it that is done."""
    workload = workload_named(settings.workload)
    if settings.dtype == "int32" and (workload.trained or workload.in_bags):
        raise InvalidArgument(f"the {settings.workload} workload needs a float dtype; got int32")
    tune_allocator()
    shards = len(client.status().shards)
    with scratch_table(client, settings, trained=workload.trained) as table:
        scratch = Scratch(table, settings, in_bags=workload.in_bags)
        if workload.prepare:
            workload.prepare(scratch)
        scratch.fill(partial(on_progress, "filling"))
        load = _Load(scratch, workload)
        if settings.warmup_s:
            load.apply(settings.warmup_s, partial(on_progress, "warming up"))
        latencies, elapsed_s, unsent = load.apply(
            settings.duration_s, partial(on_progress, "measuring")
        )
        differences = scratch.verify(partial(on_progress, "verifying"))
        return Report(
            settings=settings,
            shards=shards,
            route="direct" if client.is_direct else "gateway",
            mode=table.definition.mode,
            elapsed_s=elapsed_s,
            unsent=unsent,
            total=latencies.total(settings.batch, elapsed_s),
            operations=latencies.by_operation(settings.batch, elapsed_s),
            verified=not differences,
            differences=differences,
        )


class _Load:
    """The workers. They outlast a phase, since each knows where it is in its pushes."""

    def __init__(self, scratch: Scratch, workload: Workload) -> None:
        self._table, self._settings, self._workload = scratch.table, scratch.settings, workload
        self._workers = [Worker(scratch, number) for number in range(self._settings.concurrency)]

    def apply(self, duration_s: float, advance: Advance) -> tuple[Latencies, float, int]:
        """Returns the latencies, the seconds that it took, and how many requests went unsent."""
        schedule, latencies = Schedule(Clock(), duration_s, self._settings.rate), Latencies()
        with ThreadPoolExecutor(len(self._workers), "loadtest") as pool:
            try:
                busy = {pool.submit(self._work, w, schedule, latencies) for w in self._workers}
                while busy:
                    done, busy = wait(busy, _PROGRESS_INTERVAL_S, FIRST_EXCEPTION)
                    for worker in done:
                        worker.result()
                    # An open loop's last request goes out before its time is over.
                    elapsed_s = max(duration_s, schedule.elapsed_s)
                    advance(min(1.0, schedule.elapsed_s / duration_s) if busy else 1.0)
            finally:
                schedule.clock.stop()
        return latencies, elapsed_s, schedule.unsent

    def _work(self, worker: Worker, schedule: Schedule, latencies: Latencies) -> None:
        requests = self._workload.requests(worker, self._settings.read_share)
        window = self._settings.window
        if window == 1:
            drive(schedule, requests, latencies.record)
            return
        with self._table.writer(window=window) as writer:
            worker.pusher = writer
            drive(schedule, requests, latencies.record, window, writer.flush)
