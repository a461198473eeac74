"""The settings that this end announces, and the check of those that its peer does."""

from collections.abc import Iterator

from embedserve.wire.http2 import frames
from embedserve.wire.http2.frames import Code, ProtocolError
from embedserve.wire.http2.reader import MAX_CONTROL_BYTES

MAX_STREAMS = 8


def stream_window(*, is_server: bool) -> int:
    """What a stream may send ahead. A client takes whatever comes, since it asked for it."""
    return 8 * 2**20 if is_server else frames.LARGEST_WINDOW


def greeting(*, is_server: bool) -> bytes:
    """This end's first frames: its settings, and the largest window for the connection."""
    settings = {
        frames.INITIAL_WINDOW_SIZE: stream_window(is_server=is_server),
        frames.MAX_FRAME_SIZE: frames.LARGEST_FRAME_BYTES,
        frames.MAX_HEADER_LIST_SIZE: MAX_CONTROL_BYTES,
    }
    settings |= (
        {frames.MAX_CONCURRENT_STREAMS: MAX_STREAMS} if is_server else {frames.ENABLE_PUSH: 0}
    )
    payload = b"".join(frames.SETTING.pack(*setting) for setting in settings.items())
    credit = frames.WORD.pack(frames.LARGEST_WINDOW - frames.DEFAULT_WINDOW)
    return frames.frame(frames.SETTINGS, 0, 0, payload) + frames.frame(
        frames.WINDOW_UPDATE, 0, 0, credit
    )


def checked_settings(payload: bytes, *, is_server: bool) -> Iterator[tuple[int, int]]:
    for setting, value in frames.SETTING.iter_unpack(payload):
        if setting == frames.INITIAL_WINDOW_SIZE:
            checked_window(value)
        elif setting == frames.MAX_FRAME_SIZE:
            if not frames.DEFAULT_FRAME_BYTES <= value <= frames.LARGEST_FRAME_BYTES:
                raise ProtocolError(Code.PROTOCOL_ERROR, f"frames cannot have {value} bytes")
        elif setting == frames.ENABLE_PUSH and value > is_server:
            raise ProtocolError(Code.PROTOCOL_ERROR, f"ENABLE_PUSH cannot be {value}")
        yield setting, value


def checked_window(size: int) -> int:
    if size > frames.LARGEST_WINDOW:
        raise ProtocolError(Code.FLOW_CONTROL_ERROR, f"a window of {size} bytes is too large")
    return size
