"""`threading`, on virtual time.

Each thread is a real one, but runs only while the scheduler waits for it. It gives way when it
blocks, and now and then when it takes a lock. So the seed decides how threads interleave.
"""

import _thread
from collections.abc import Callable, Iterable
from concurrent import futures
from functools import partial
from typing import Any, ClassVar, TypeVar

from loadtests.simulation.machine.scheduler import Killed, Scheduler

T = TypeVar("T")

_PREEMPTION_CHANCE = 0.03
_MEAN_WAKING_S, _MEAN_PREEMPTION_S = 0.000_1, 0.002


class Thread:
    running: ClassVar["Thread | None"] = None  # None while an event loop runs
    unfinished: ClassVar[list["Thread"]] = []

    def __init__(
        self, target: Callable[..., object], args: Iterable[Any] = (), name: str = "", **_: Any
    ) -> None:
        self.name, self.process = name, Scheduler.active.current
        self._work = [partial(target, *args)]
        self._ended = Event()
        self._may_run, self._has_paused = _thread.allocate_lock(), _thread.allocate_lock()

    def start(self) -> None:
        self._may_run.acquire()
        self._has_paused.acquire()
        Thread.unfinished.append(self)
        _thread.start_new_thread(self._run, ())
        Scheduler.active.after(_waking_s(), self.resume, self.process, thread=True)

    def join(self, timeout: float | None = None) -> None:
        self._ended.wait(timeout)

    def resume(self) -> None:
        """Let it run until it pauses or ends."""
        Thread.running = self
        self._may_run.release()
        self._has_paused.acquire()
        Thread.running = None

    def pause(self) -> None:
        self._has_paused.release()
        self._may_run.acquire()
        _check_alive()

    def _run(self) -> None:
        self._may_run.acquire()
        try:
            _check_alive()
            self._work.pop()()
            self._ended.set()
        except BaseException as fault:
            Scheduler.active.fail(fault)
        Thread.unfinished.remove(self)
        self._has_paused.release()


class _Wait:
    """One wait of one thread or event loop. The first of its alarms ends it."""

    def __init__(self) -> None:
        self._scheduler = Scheduler.active
        self._process, self._thread = self._scheduler.current, Thread.running
        self._is_over = False

    def end_after(self, delay_s: float) -> None:
        self._scheduler.after(delay_s, self._end, self._process, thread=True)

    def block(self, timeout_s: float | None) -> None:
        _check_alive()
        if timeout_s is not None:
            self.end_after(timeout_s)
        if self._thread:
            self._thread.pause()
        else:
            self._scheduler.block_loop_until(lambda: self._is_over)

    def _end(self) -> None:
        if not self._is_over:
            self._is_over = True
            if self._thread:
                self._thread.resume()


class _Waiters:
    def __init__(self) -> None:
        self._waits: list[_Wait] = []

    def wait(self, timeout_s: float | None) -> bool:
        """Whether it was woken."""
        self._waits.append(wait := _Wait())
        wait.block(timeout_s)
        if timed_out := wait in self._waits:
            self._waits.remove(wait)
        return not timed_out

    def wake(self, count: int | None = None) -> None:
        for wait in self._waits[:count]:
            wait.end_after(_waking_s())
        del self._waits[:count]


class Lock:
    def __init__(self) -> None:
        self._depth, self._owner, self._waiters = 0, Thread.running, _Waiters()

    def acquire(self, blocking: bool = True, timeout: float = -1) -> bool:
        rng = Scheduler.active.rng
        if Thread.running and rng.random() < _PREEMPTION_CHANCE:
            sleep(rng.expovariate(1 / _MEAN_PREEMPTION_S))
        while self._is_taken():
            if not (blocking and self._waiters.wait(None if timeout < 0 else timeout)):
                return False
        self._depth, self._owner = self._depth + 1, Thread.running
        return True

    def release(self) -> None:
        self._depth -= 1
        if not self._depth:
            self._waiters.wake()

    def locked(self) -> bool:
        return self._depth > 0

    def __enter__(self) -> bool:
        return self.acquire()

    def __exit__(self, *_: object) -> None:
        self.release()

    def _is_taken(self) -> bool:
        return self.locked()


class RLock(Lock):
    def _is_taken(self) -> bool:
        return self.locked() and self._owner is not Thread.running


class Condition:
    def __init__(self, lock: Lock | None = None) -> None:
        self._lock, self._waiters = lock or RLock(), _Waiters()

    def wait(self, timeout: float | None = None) -> bool:
        self._lock.release()
        is_notified = self._waiters.wait(timeout)
        self._lock.acquire()
        return is_notified

    def wait_for(self, predicate: Callable[[], object], timeout: float | None = None) -> bool:
        scheduler = Scheduler.active
        until_s = None if timeout is None else scheduler.now_s + timeout
        while not predicate() and self.wait(until_s and until_s - scheduler.now_s):
            pass
        return bool(predicate())

    def notify(self, n: int = 1) -> None:
        self._waiters.wake(n)

    def notify_all(self) -> None:
        self._waiters.wake()

    def __enter__(self) -> bool:
        return self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()


class Event:
    def __init__(self) -> None:
        self._is_set, self._waiters = False, _Waiters()

    def is_set(self) -> bool:
        return self._is_set

    def set(self) -> None:
        self._is_set = True
        self._waiters.wake()

    def clear(self) -> None:
        self._is_set = False

    def wait(self, timeout: float | None = None) -> bool:
        return self._is_set or self._waiters.wait(timeout)


class ThreadPoolExecutor(futures.Executor):
    """Its threads end when they have nothing to do."""

    def __init__(self, max_workers: int = 32, thread_name_prefix: str = "executor") -> None:
        self._spare_threads, self._name = max_workers, thread_name_prefix
        self._jobs: list[tuple[futures.Future[Any], Callable[[], object]]] = []

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> futures.Future[T]:
        future: futures.Future[T] = futures.Future()
        self._jobs.append((future, partial(fn, *args, **kwargs)))
        if self._spare_threads:
            self._spare_threads -= 1
            Thread(self._work, name=self._name).start()
        return future

    def _work(self) -> None:
        while self._jobs:
            future, job = self._jobs.pop(0)
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(job())
                except Exception as fault:
                    future.set_exception(fault)
            del future, job  # or a fault's traceback would hold them, in a cycle
        self._spare_threads += 1


def sleep(seconds: float) -> None:
    _Wait().block(seconds)


def _waking_s() -> float:
    return Scheduler.active.rng.expovariate(1 / _MEAN_WAKING_S)


def _check_alive() -> None:
    if not Scheduler.active.current.is_alive:
        raise Killed
