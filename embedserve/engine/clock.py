"""The time by which rows age."""

import time

from embedserve.core.clock import now_ms

# A smaller difference may be no more than a pause between the two readings.
_SMALLEST_JUMP_MS = 2_000


class SteadyClock:
    """Runs on without jumps, `offset_ms` ahead of the wall clock when that was last noted.

    A store keeps the offset, so that a jump of the wall clock does not show after a restart either.
    But the wall clock may have been put right meanwhile. So this one starts with the offset or
    without it: whichever makes rows younger, without going back before `latest_ms`.
    """

    def __init__(self, offset_ms: int = 0, latest_ms: int = 0) -> None:
        self.offset_ms = offset_ms
        earlier_ms, later_ms = sorted((now_ms(), now_ms() + offset_ms))
        start_ms = earlier_ms if earlier_ms > latest_ms - _SMALLEST_JUMP_MS else later_ms
        self._origin_ms = start_ms - time.monotonic_ns() // 1_000_000

    def now_ms(self) -> int:
        return self._origin_ms + time.monotonic_ns() // 1_000_000

    def jump_ms(self) -> int:
        """How far the wall clock has jumped ahead since `offset_ms` was set, or 0."""
        before_ms, wall_ms, after_ms = self.now_ms(), now_ms(), self.now_ms()
        jump_ms = wall_ms + self.offset_ms - after_ms
        return jump_ms if abs(jump_ms) >= _SMALLEST_JUMP_MS + after_ms - before_ms else 0

    def present_offset_ms(self) -> int:
        return self.offset_ms - self.jump_ms()
