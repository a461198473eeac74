"""The time by which rows age."""

import time

from embedserve.core.clock import now_ms

# A smaller difference may be no more than a pause between the two readings.
_SMALLEST_JUMP_MS = 2_000


class SteadyClock:
    """Begins at the wall clock plus `offset_ms`, and then runs on without jumps.

    A store keeps the offset, so that a jump of the wall clock does not show after a restart either.
    """

    def __init__(self, offset_ms: int = 0) -> None:
        self.offset_ms = offset_ms
        self._origin_ms = now_ms() + offset_ms - time.monotonic_ns() // 1_000_000

    def now_ms(self) -> int:
        return self._origin_ms + time.monotonic_ns() // 1_000_000

    def jump_ms(self) -> int:
        """How far the wall clock has jumped ahead since `offset_ms` was set, or 0."""
        before_ms, wall_ms, after_ms = self.now_ms(), now_ms(), self.now_ms()
        jump_ms = wall_ms + self.offset_ms - after_ms
        return jump_ms if abs(jump_ms) >= _SMALLEST_JUMP_MS + after_ms - before_ms else 0
