"""One stream of a connection: gRPC messages in and out, within the windows of both sides."""

import struct
from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

import numpy as np

from embedserve.wire.http2 import frames
from embedserve.wire.http2.frames import Buffer, Code
from embedserve.wire.http2.headers import INTERNAL, RESOURCE_EXHAUSTED, Fields, Status

if TYPE_CHECKING:
    from embedserve.wire.http2.connection import Connection

_PREFIX = struct.Struct(">BI")  # of a message: whether it is compressed, and its size
FRAMED_PREFIX = struct.Struct(">IBIBI")  # a DATA frame's header, then that
# Framed bytes are kept until written, even if their stream ends. So only this much is framed.
_FRAMED_BYTES = 2 * 2**20
_BYTES_PER_BUFFER = 64  # Python's memory for each, which bounds the number of tiny messages too


class Handler(Protocol):
    """What a stream tells its user."""

    def on_headers(self, headers: dict[str, str], *, is_last: bool) -> None:
        """A response's headers, or trailers."""

    def on_message(self, message: memoryview, is_alone: bool = False) -> None:
        """The buffer is the handler's own, writable, and aligned to 16 bytes.

        If it `is_alone`, it is all that was read, and no `on_progress` follows.
        """

    def on_bad_message(self, status: Status) -> None:
        """No further message will be read."""

    def on_end(self) -> None:
        """The peer has sent all that it will."""

    def on_reset(self, reason: str) -> None:
        """Nothing more can be sent or received."""

    def on_progress(self) -> None:
        """The socket has been read or written, and all that came of it has been told."""


class Stream:
    """Apart from `send_now`, what is sent is only queued. `Connection.flush` writes it."""

    handler: Handler

    def __init__(self, connection: "Connection", stream_id: int) -> None:
        self.id, self.connection = stream_id, connection
        self.send_window, self.receive_window = connection.peer_window, connection.window
        self._credit_at = connection.window * 3 // 4
        self.peer_has_ended = False
        self._is_paused = self._is_discarding = False
        self._queue: deque[Buffer] = deque()  # what is not yet framed
        self.queued_bytes = 0
        self._trailers: Fields | None = None
        self._prefix = b""
        # The message that is being received, and how much of it has come.
        self._message: memoryview | None = None
        self.partial_bytes = 0

    @property
    def unsent_bytes(self) -> int:
        """The memory of all that waits to be written, in this stream or its connection."""
        output = self.connection.output
        buffers = len(self._queue) + len(output.buffers)
        return self.queued_bytes + output.size_bytes + _BYTES_PER_BUFFER * buffers

    def send(self, message: Sequence[Buffer]) -> None:
        """Queue one message, given in pieces that must not change until they are written."""
        size = sum(map(len, message))
        self._queue += (_PREFIX.pack(0, size), *message)
        self.queued_bytes += _PREFIX.size + size
        self.release()

    def send_now(self, message: Sequence[Buffer]) -> bool:
        """`send` and flush, in few steps if it fits one frame. True only if all is written."""
        connection, size = self.connection, sum(map(len, message))
        framed = size + 5  # with its prefix
        room = min(self.send_window, connection.send_window, connection.peer_frame_bytes)
        if (
            framed <= room
            and framed <= _FRAMED_BYTES
            and not (self._queue or connection.is_blocked)
        ):
            self.send_window -= framed
            connection.send_window -= framed
            connection.peer_watch.data_frames += 1
            header = FRAMED_PREFIX.pack(framed << 8, 0, self.id, 0, size)
            if connection.output.write_now([header, *message], size + FRAMED_PREFIX.size):
                return True
        else:
            self.send(message)
        connection.flush()
        return False

    def finish(self, trailers: Fields) -> None:
        """End this side once all is sent: a server with its trailers, a client with none."""
        self._trailers = trailers
        self.release()

    def abort(self, trailers: Fields) -> None:
        """End at once. What is queued is dropped, and then there can be no trailers."""
        if self._queue:
            self.reset(Code.ENHANCE_YOUR_CALM)
        else:
            self.finish(trailers)

    def reset(self, code: Code) -> None:
        self.connection.reset_stream(self.id, code)

    def set_paused(self, paused: bool) -> None:
        """A paused stream gives no credit, so the peer stops when it has used up its window."""
        self._is_paused = paused
        self.give_credit()

    # The rest is for the connection.

    def release(self) -> None:
        """Frame as much of the queue as the windows allow, and then end if it is time to."""
        connection, queue = self.connection, self._queue
        while queue and connection.output.size_bytes < _FRAMED_BYTES:
            room = min(self.send_window, connection.send_window, connection.peer_frame_bytes)
            if room <= 0:
                break
            size = left = min(room, _FRAMED_BYTES, self.queued_bytes)
            pieces = []
            while queue and len(queue[0]) <= left:
                pieces.append(queue.popleft())
                left -= len(pieces[-1])
            if left:
                whole = memoryview(queue[0])
                pieces.append(whole[:left])
                queue[0] = whole[left:]
            self.queued_bytes -= size
            self.send_window -= size
            connection.send_window -= size
            connection.peer_watch.data_frames += 1
            header = frames.HEADER.pack(size << 8 | frames.DATA, 0, self.id)
            connection.output.buffers += (header, *pieces)
            connection.output.size_bytes += frames.HEADER.size + size
        if self._trailers is not None and not queue:
            trailers, self._trailers = self._trailers, None
            connection.end_stream(self, trailers)

    def give_credit(self) -> None:
        if self.receive_window < self._credit_at and not (self._is_paused or self.peer_has_ended):
            used = self.connection.window - self.receive_window
            self.receive_window += used
            self.connection.send_frame(frames.WINDOW_UPDATE, 0, self.id, frames.WORD.pack(used))

    def take_alone(self, framed: int, received: bytes) -> bool:
        """A fast path for a frame that is exactly one message. False if it does not apply."""
        window = self.receive_window - framed
        if window < self._credit_at or self._message is not None or self._prefix:
            return False
        if self._is_discarding or self.peer_has_ended:
            return False
        self.receive_window = window
        self.handler.on_message(memoryview(bytearray(received[FRAMED_PREFIX.size :])), True)
        return True

    def take(self, data: memoryview) -> None:
        """Some bytes of a DATA frame, which are copied."""
        while data and not self._is_discarding:
            if self._message is not None:
                count = min(len(data), len(self._message) - self.partial_bytes)
                self._message[self.partial_bytes : self.partial_bytes + count] = data[:count]
                data = data[count:]
                self.filled(count)
                continue
            wanted = _PREFIX.size - len(self._prefix)
            prefix = self._prefix + data[:wanted]
            if len(prefix) < _PREFIX.size:
                self._prefix = prefix
                return
            self._prefix, (compressed, size) = b"", _PREFIX.unpack(prefix)
            if compressed or size > self.connection.max_message_bytes:
                self._refuse(compressed, size)
            elif len(data) >= wanted + size:
                self.handler.on_message(memoryview(bytearray(data[wanted : wanted + size])))
                wanted += size
            else:  # its pages cost nothing until they are filled
                self._message = np.empty(size, np.uint8).data
            data = data[wanted:]

    def unfilled(self) -> memoryview | None:
        """The rest of the message that is being received. `filled` says how much was put there."""
        return None if self._message is None else self._message[self.partial_bytes :]

    def filled(self, count: int) -> None:
        assert self._message is not None
        self.partial_bytes += count
        if self.partial_bytes == len(self._message):
            message, self._message, self.partial_bytes = self._message, None, 0
            self.handler.on_message(message)

    def end(self) -> None:
        """The peer has ended its side."""
        self.peer_has_ended = True
        if self._message is not None or self._prefix:
            self.discard_input()
            self.handler.on_bad_message(Status(INTERNAL, "the stream ended within a message"))
        elif not self._is_discarding:
            self.handler.on_end()

    def discard_input(self) -> None:
        self._is_discarding, self._message, self._prefix, self.partial_bytes = True, None, b"", 0

    def _refuse(self, compressed: int, size: int) -> None:
        self.discard_input()
        most = self.connection.max_message_bytes
        self.handler.on_bad_message(
            Status(INTERNAL, "a message is marked as compressed, without a grpc-encoding")
            if compressed
            else Status(RESOURCE_EXHAUSTED, f"a message of {size} bytes is over the {most} allowed")
        )
