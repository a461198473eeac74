"""Cuts the bytes of a connection into frames. It does no I/O, and keeps at most one small frame."""

from typing import Protocol

from embedserve.wire.http2 import frames
from embedserve.wire.http2.frames import Code, ProtocolError

# The limit on a frame other than DATA, on a block of header fields, and on those fields decoded.
MAX_CONTROL_BYTES = 2**14

_FIXED_SIZES = {frames.PRIORITY: 5, frames.RST_STREAM: 4, frames.PING: 8, frames.WINDOW_UPDATE: 4}
_OF_A_STREAM = (frames.HEADERS, frames.PRIORITY, frames.RST_STREAM, frames.CONTINUATION)
_OF_THE_CONNECTION = (frames.SETTINGS, frames.PING, frames.GOAWAY)


class Listener(Protocol):
    def on_overhead(self, kind: int, size: int) -> None:
        """Any frame but one with data, be it of an unknown type, empty or part of a block."""

    def on_frame(self, kind: int, flags: int, stream_id: int, payload: bytes) -> None:
        """A whole frame other than DATA. HEADERS has its continuations, and no padding."""

    def on_data_begun(self, stream_id: int, size: int) -> None:
        """A DATA frame of this size, padding included. Its data follows in any number of pieces."""

    def on_data(self, data: memoryview) -> None: ...

    def on_data_ended(self, flags: int) -> None: ...


class FrameReader:
    def __init__(self, listener: Listener, *, expects_preface: bool) -> None:
        self._listener = listener
        self._preface = frames.PREFACE if expects_preface else b""  # what is still to come of it
        self.has_settings = False
        self._rest = b""
        # Within a DATA frame: how much of its data is to come, and its flags.
        self.data_left, self._data_flags = 0, 0
        self._skip_left = 0  # of padding, or of a frame of an unknown type
        # A HEADERS frame that awaits its CONTINUATION: flags, stream id and the block so far.
        self._block: tuple[int, int, bytes] | None = None

    def feed(self, received: bytes) -> None:
        """Tell the listener of all that these bytes complete, or raise `ProtocolError`."""
        if self._preface:
            received = self._after_preface(received)
        data, at = memoryview(self._rest + received), 0
        end, listener = len(data), self._listener
        while at < end:
            if self.data_left:
                count = min(self.data_left, end - at)
                listener.on_data(data[at : at + count])
                self.took_data(count)
            elif self._skip_left:
                count = min(self._skip_left, end - at)
                self._skip_left -= count
            elif end - at < frames.HEADER.size or not (count := self._next_frame(data, at)):
                break
            at += count
        self._rest = bytes(data[at:]) if at < end else b""

    def took_data(self, count: int) -> None:
        """So many bytes of the present DATA frame have been read, here or past this reader."""
        self.data_left -= count
        if not self.data_left:
            self._listener.on_data_ended(self._data_flags)

    def _after_preface(self, received: bytes) -> bytes:
        count = min(len(received), len(self._preface))
        if received[:count] != self._preface[:count]:
            raise ProtocolError(Code.PROTOCOL_ERROR, "the peer does not speak HTTP/2")
        self._preface = self._preface[count:]
        return received[count:]

    def _next_frame(self, data: memoryview, at: int) -> int:
        """Returns how many bytes it has used, which is none if it needs more first."""
        word, flags, stream_id = frames.HEADER.unpack_from(data, at)
        size: int = word >> 8
        kind, stream_id = word & 255, stream_id & frames.LOW_31_BITS
        start = at + frames.HEADER.size
        if self._block or not self.has_settings or kind == frames.CONTINUATION:
            self._check_order(kind, flags, stream_id)
        if kind == frames.DATA:
            padding = 0  # with the byte that gives its length
            if flags & frames.PADDED:
                if size and start == len(data):
                    return 0
                padding = _padding(data[start:], size)
            self._listener.on_data_begun(stream_id, size)
            self.data_left, self._data_flags = size - padding, flags
            if padding:
                self._skip_left, start = padding - 1, start + 1
            if not self.data_left:
                self._listener.on_overhead(kind, size)
                self._listener.on_data_ended(flags)
            return start - at
        if kind > frames.CONTINUATION:
            self._listener.on_overhead(kind, 0)
            self._skip_left = size
            return frames.HEADER.size
        _check_header(kind, size, stream_id)
        if start + size > len(data):
            return 0
        self._listener.on_overhead(kind, size)
        self._whole_frame(kind, flags, stream_id, bytes(data[start : start + size]))
        return frames.HEADER.size + size

    def _check_order(self, kind: int, flags: int, stream_id: int) -> None:
        if not self.has_settings and (kind != frames.SETTINGS or flags & frames.ACK):
            raise ProtocolError(Code.PROTOCOL_ERROR, "the peer did not begin with HTTP/2 SETTINGS")
        expected = self._block[1] if self._block else None
        if expected != (stream_id if kind == frames.CONTINUATION else None):
            raise ProtocolError(Code.PROTOCOL_ERROR, "a CONTINUATION is missing or out of place")

    def _whole_frame(self, kind: int, flags: int, stream_id: int, payload: bytes) -> None:
        if kind not in (frames.HEADERS, frames.CONTINUATION):
            self.has_settings = True  # since no other frame may come first
            self._listener.on_frame(kind, flags, stream_id, payload)
            return
        if self._block:
            first_flags, block = self._block[0], self._block[2] + payload
        else:
            first_flags, block = flags, _header_block(flags, payload)
        if len(block) > MAX_CONTROL_BYTES:
            raise ProtocolError(Code.ENHANCE_YOUR_CALM, "the header fields are too large")
        self._block = None if flags & frames.END_HEADERS else (first_flags, stream_id, block)
        if not self._block:
            self._listener.on_frame(frames.HEADERS, first_flags, stream_id, block)


def _check_header(kind: int, size: int, stream_id: int) -> None:
    if kind == frames.PUSH_PROMISE:
        raise ProtocolError(Code.PROTOCOL_ERROR, "gRPC has no PUSH_PROMISE")
    if kind in (_OF_THE_CONNECTION if stream_id else _OF_A_STREAM):
        raise ProtocolError(Code.PROTOCOL_ERROR, f"a frame of type {kind} is on stream {stream_id}")
    if (
        size != _FIXED_SIZES.get(kind, size)
        or (kind == frames.SETTINGS and size % frames.SETTING.size)
        or (kind == frames.GOAWAY and size < 8)
    ):
        raise ProtocolError(Code.FRAME_SIZE_ERROR, f"a frame of type {kind} has {size} bytes")
    if size > MAX_CONTROL_BYTES:
        raise ProtocolError(Code.ENHANCE_YOUR_CALM, f"a frame of type {kind} has {size} bytes")


def _padding(payload: memoryview | bytes, size: int) -> int:
    """How many bytes of a padded frame are not its content, from the first of its payload."""
    if not size:
        raise ProtocolError(Code.FRAME_SIZE_ERROR, "a padded frame is empty")
    if payload[0] >= size:
        raise ProtocolError(Code.PROTOCOL_ERROR, "a frame has more padding than bytes")
    return payload[0] + 1


def _header_block(flags: int, payload: bytes) -> bytes:
    if flags & frames.PADDED:
        payload = payload[1 : len(payload) + 1 - _padding(payload, len(payload))]
    if flags & frames.HAS_PRIORITY:
        if len(payload) < 5:
            raise ProtocolError(Code.FRAME_SIZE_ERROR, "a HEADERS frame is too short")
        return payload[5:]
    return payload
