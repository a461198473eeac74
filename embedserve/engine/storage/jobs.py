"""How long jobs share a store with requests, and how they are stopped."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol, TypeVar

T = TypeVar("T")


class Exclusively(Protocol):
    """Runs a short step while nothing else uses the store."""

    def __call__(self, step: Callable[[], T], /) -> T: ...


def directly(step: Callable[[], T], /) -> T:
    """For a store that nothing else can reach."""
    return step()


class Jobs:
    """Runs one job at a time, and ends it at its next step once `check_running` raises.

    Holding `paused` stops all jobs. A job releases it while it waits for the shard's lock, so
    callers may take the two locks in either order.
    """

    def __init__(self, check_running: Callable[[], None]) -> None:
        self.paused = threading.Lock()
        self._one_at_a_time = threading.Lock()
        self._check_running = check_running

    @contextmanager
    def run(self, exclusively: Exclusively) -> Iterator[Exclusively]:
        """Yields a wrapper of `exclusively`, through which the job must run its steps."""

        def guarded(step: Callable[[], T], /) -> T:
            def checked() -> T:
                with self.paused:
                    self._check_running()
                    return step()

            self.paused.release()
            try:
                result = exclusively(checked)
            finally:
                self.paused.acquire()
            self._check_running()
            return result

        with self._one_at_a_time, self.paused:
            self._check_running()
            yield guarded
