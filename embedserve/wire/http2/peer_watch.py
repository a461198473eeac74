"""Notices a peer that is silent, slow to begin or to end, or that floods a connection."""

from embedserve.wire.http2 import frames
from embedserve.wire.http2.frames import Code, ProtocolError

# In ticks of a second: the silence before a ping and before a close; the time to open and to end.
PING_AFTER, _DEAD_AFTER, _OPENING_TICKS, _ENDING_TICKS = 5, 20, 10, 2
# Frames without data are paid for from an allowance, which time and frames with data refill.
_ALLOWANCE, _ALLOWANCE_PER_TICK, _ALLOWANCE_PER_DATA_FRAME = 1_024, 256, 16
_HEADERS_COST, _BYTES_PER_COST = 8, 64
_MAX_UNREAD_ANSWERS = 1_024


class PeerWatch:
    """Its connection keeps the three public counts up to date."""

    def __init__(self, *, is_server: bool) -> None:
        self.silent_ticks = 0
        self.data_frames = 0  # either way, since the allowance was last refilled
        self.unread_answers = 0  # frames that the peer has caused, since it last read everything
        self._allowance, self._ticks, self._unread_ticks = _ALLOWANCE, 0, 0
        self._opening_ticks = _OPENING_TICKS if is_server else _DEAD_AFTER
        self._ends_at_tick: int | None = None

    @property
    def is_ending(self) -> bool:
        return self._ends_at_tick is not None

    def begin_ending(self) -> None:
        if self._ends_at_tick is None:
            self._ends_at_tick = self._ticks + _ENDING_TICKS

    def tick(self, *, has_begun: bool, has_unread_end: bool) -> str | None:
        """Why the connection must close, if it must.

        Ticks are counted, not timed, so that a pause of this process ends no connection.
        """
        self._ticks += 1
        self.silent_ticks += 1
        self._unread_ticks = self._unread_ticks + 1 if has_unread_end else 0
        self._allowance = min(_ALLOWANCE, self._allowance + _ALLOWANCE_PER_TICK)
        if self._ends_at_tick is not None:
            return "the connection was closed" if self._ticks >= self._ends_at_tick else None
        if self.silent_ticks >= _DEAD_AFTER:
            return f"the peer has been silent for {_DEAD_AFTER} s"
        if self._unread_ticks >= _DEAD_AFTER:
            return "the peer has left the end of its last stream unread"
        if not has_begun and self._ticks >= self._opening_ticks:
            return "the peer did not begin HTTP/2"
        return None

    def charge(self, kind: int, size: int) -> None:
        """For a frame without data. Raises if there have been too many."""
        cost = _HEADERS_COST if kind == frames.HEADERS else 1
        self._allowance -= cost + size // _BYTES_PER_COST
        if self._allowance < 0:
            earned, self.data_frames = self.data_frames * _ALLOWANCE_PER_DATA_FRAME, 0
            self._allowance += min(_ALLOWANCE, earned)
        if self._allowance < 0 or self.unread_answers > _MAX_UNREAD_ANSWERS:
            raise ProtocolError(Code.ENHANCE_YOUR_CALM, "too many frames carry no data")
