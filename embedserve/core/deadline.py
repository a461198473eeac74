"""When a call gives up, and the growing pauses between its tries."""

import math
import random
import time

_FIRST_PAUSE_S = 0.01
_LONGEST_PAUSE_S = 0.5
# A generator of our own, so that a retry never disturbs a program's seeded `random`.
_jitter = random.Random()


class Deadline:
    """`at` is on the monotonic clock."""

    __slots__ = ("at", "timeout_s")

    def __init__(self, timeout_s: float) -> None:
        self.timeout_s = timeout_s
        self.at = time.monotonic() + timeout_s

    @property
    def left_s(self) -> float:
        return max(0.0, self.at - time.monotonic())


class Backoff:
    """The first retry is at once. Then the pauses double, with jitter."""

    def __init__(self) -> None:
        self._pause_s = 0.0

    def next_pause_s(self, left_s: float, hint_s: float | None = None) -> float | None:
        """How long to wait before trying again, or None if there would be no time left to try."""
        pause_s = (hint_s or 0) + self._pause_s * _jitter.uniform(0.5, 1)
        self._pause_s = min(_LONGEST_PAUSE_S, 2 * self._pause_s or _FIRST_PAUSE_S)
        return pause_s if pause_s + _FIRST_PAUSE_S < left_s else None


def as_timeout_ms(deadline: float | None) -> int:
    """A time on the monotonic clock, as a request carries it."""
    if deadline is None:
        return 0
    return max(1, min(math.ceil(1000 * (deadline - time.monotonic())), 2**32 - 1))
