"""The library's own threads. Unlike OpenMP's, they survive a fork and concurrent callers."""

import contextlib
import os
import queue
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import torch

Result = TypeVar("Result")

# Waking a thread takes about as long as moving a tenth of this.
BYTES_PER_THREAD = 1 << 20


def count_parts(work_bytes: int) -> int:
    """How many threads a call is worth that takes as long as moving `work_bytes`."""
    if work_bytes < 2 * BYTES_PER_THREAD:
        return 1
    return min(torch.get_num_threads(), work_bytes // BYTES_PER_THREAD)


def run_parts(task: Callable[[int], Result], parts: int) -> list[Result]:
    """`task(0)` to `task(parts - 1)`, side by side. A task must hold on to the tensors it uses."""
    if parts == 1:
        return [task(0)]
    futures = _pool.submit(_in_callers_mode(task), range(1, parts))
    try:
        results = [task(0)]
        # Whatever no worker has begun is done here, so a busy pool never makes a caller wait.
        results += [task(part) for part, future in futures.items() if future.cancel()]
    finally:
        begun = [future for future in futures.values() if not future.cancel()]
        for future in begun:
            future.exception()  # waits: nothing may be written after the call has ended
    return results + [future.result() for future in begun]


def run_ranges(task: Callable[[int, int], Result], count: int, work_bytes: int) -> list[Result]:
    """`task(start, stop)` over even shares of `range(count)`."""
    parts = count_parts(work_bytes)
    if parts == 1:
        return [task(0, count)]
    return run_parts(lambda part: task(count * part // parts, count * (part + 1) // parts), parts)


def _in_callers_mode(task: Callable[[int], Result]) -> Callable[[int], Result]:
    """`set_flush_denormal` holds for one thread, and no result may depend on which does a part."""
    flushes = sys.float_info.min / 2 == 0

    def run(part: int) -> Result:
        torch.set_flush_denormal(flushes)
        return task(part)

    return run


class _Pool:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Future[Any], Callable[[int], Any], int]]
        self._jobs = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._workers = 0

    def submit(self, task: Callable[[int], Result], parts: range) -> dict[int, Future[Result]]:
        with self._lock, contextlib.suppress(RuntimeError):  # no more threads to be had
            while self._workers < len(parts):
                threading.Thread(target=self._work, name="embedserve-kernel", daemon=True).start()
                self._workers += 1
        futures: dict[int, Future[Result]] = {part: Future() for part in parts}
        for part in parts[: self._workers]:
            self._jobs.put((futures[part], task, part))
        return futures

    def _work(self) -> None:
        while True:
            _run(*self._jobs.get())


def _run(future: Future[Result], task: Callable[[int], Result], part: int) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(task(part))
        except BaseException as error:
            future.set_exception(error)


_pool = _Pool()
os.register_at_fork(after_in_child=_pool.reset)
