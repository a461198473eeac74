"""Refuses work that a server has no room, or no time, for."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from embedserve.core.errors import DeadlineExceeded, Overloaded

# When the caller of the request being served gives up, on the monotonic clock.
deadline: ContextVar[float | None] = ContextVar("deadline", default=None)


def check_in_time(until: float | None) -> None:
    if until is not None and time.monotonic() > until:
        raise DeadlineExceeded("the request's deadline passed before its turn came")


class Budget:
    """So many of something. The last taker may overdraw, so that size alone refuses none."""

    def __init__(self, limit: str, capacity: int) -> None:
        self._limit, self._capacity = limit, capacity
        self.used = 0

    def take(self, amount: int) -> None:
        if self.used >= self._capacity:
            raise Overloaded(
                f"the server is at its {self._limit} of {self._capacity}",
                limit=self._limit,
                retry_after_s=0.05,
            )
        self.used += amount

    def release(self, amount: int) -> None:
        self.used -= amount

    @contextmanager
    def holding(self, amount: int) -> Iterator[None]:
        self.take(amount)
        try:
            yield
        finally:
            self.release(amount)
