"""HTTP/2's frames, settings and error codes."""

import struct
from enum import IntEnum
from typing import TypeAlias

Buffer: TypeAlias = bytes | memoryview  # flat, so that its length is its size in bytes

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
# The payload's size and the frame's type in one word, then flags and stream id.
HEADER = struct.Struct(">IBI")
WORD = struct.Struct(">I")
SETTING = struct.Struct(">HI")

DATA, HEADERS, PRIORITY, RST_STREAM, SETTINGS = range(5)
PUSH_PROMISE, PING, GOAWAY, WINDOW_UPDATE, CONTINUATION = range(5, 10)
END_STREAM = ACK = 0x01
END_HEADERS, PADDED, HAS_PRIORITY = 0x04, 0x08, 0x20

HEADER_TABLE_SIZE, ENABLE_PUSH, MAX_CONCURRENT_STREAMS = range(1, 4)
INITIAL_WINDOW_SIZE, MAX_FRAME_SIZE, MAX_HEADER_LIST_SIZE = range(4, 7)

DEFAULT_WINDOW, LARGEST_WINDOW = 2**16 - 1, 2**31 - 1
DEFAULT_FRAME_BYTES, LARGEST_FRAME_BYTES = 2**14, 2**24 - 1
LOW_31_BITS = 2**31 - 1  # the top bit of a stream id or a window increment is reserved


class Code(IntEnum):
    NO_ERROR = 0
    PROTOCOL_ERROR = 1
    INTERNAL_ERROR = 2
    FLOW_CONTROL_ERROR = 3
    STREAM_CLOSED = 5
    FRAME_SIZE_ERROR = 6
    REFUSED_STREAM = 7
    CANCEL = 8
    COMPRESSION_ERROR = 9
    ENHANCE_YOUR_CALM = 11


class ProtocolError(Exception):
    """The peer broke a rule, and the connection ends with a GOAWAY of this `code`."""

    def __init__(self, code: Code, reason: str) -> None:
        super().__init__(reason)
        self.code = code


def frame(kind: int, flags: int, stream_id: int, payload: bytes = b"") -> bytes:
    return HEADER.pack(len(payload) << 8 | kind, flags, stream_id) + payload
