"""Any bytes from the peer of an HTTP/2 connection, at a server's end and at a client's."""

import socket
from collections.abc import Iterator
from contextlib import suppress

import hpack

from embedserve.wire.http2 import frames, headers
from embedserve.wire.http2.connection import Connection
from embedserve.wire.http2.frames import WORD, frame
from embedserve.wire.http2.headers import Status
from embedserve.wire.http2.stream import Stream

REQUEST = headers.request("http", "localhost", "/echo", [("grpc-timeout", "1S")])
MOST_MESSAGE_BYTES = 2**20


class NoPoller:
    """Whoever has the connection tells it when to read and write."""

    def watch(self, connection: Connection, *, writable: bool) -> None:
        pass

    def forget(self, connection: Connection) -> None:
        pass


class Echo:
    """Sends each message back, and ends when its peer does."""

    def __init__(self, stream: Stream, _request: object = None) -> None:
        self.stream, self.resets = stream, 0

    def on_headers(self, headers: dict[str, str], *, is_last: bool) -> None:
        Status.of(headers)

    def on_message(self, message: memoryview) -> None:
        self.stream.send([message])

    def on_bad_message(self, status: Status) -> None:
        self.stream.finish(status.trailers())

    def on_end(self) -> None:
        self.stream.finish(Status().trailers())

    def on_reset(self, reason: str) -> None:
        self.resets += 1

    def on_progress(self) -> None:
        pass


def run(data: bytes) -> None:
    """The first byte picks the end, and the size of the pieces that the rest arrives in.

    No exception may come of it, and each stream that was opened must be told of its end, once.
    """
    if not data:
        return
    is_server, piece_bytes, handlers = data[0] % 2, 1 + (data[0] // 2) ** 2, []

    def accept(stream: Stream, _request: object) -> Echo:
        handlers.append(Echo(stream))
        return handlers[-1]

    ours, theirs = socket.socketpair()
    with theirs:
        theirs.setblocking(False)
        connection = Connection(ours, NoPoller(), accept if is_server else None, MOST_MESSAGE_BYTES)
        if not is_server:
            handlers.append(Echo(Stream(connection, 0)))
            handlers[0].stream = connection.open_stream(REQUEST, handlers[0])
        received = frames.PREFACE * is_server + data[1:]
        for start in range(0, len(received), piece_bytes):
            theirs.sendall(received[start : start + piece_bytes])
            connection.on_readable()
            with suppress(BlockingIOError):
                theirs.recv(2**20)
        connection.close()
    if connection.streams or any(handler.resets != 1 for handler in handlers):
        raise AssertionError("a stream was not told of its end exactly once")


def seeds() -> Iterator[bytes]:
    """A sound conversation with every type of frame, for each end and several sizes of piece."""
    for first in (0, 1, 6, 7, 254, 255):
        encoder, message = hpack.Encoder(), b"\0" + WORD.pack(3) + b"abc"
        block = encoder.encode(REQUEST if first % 2 else headers.RESPONSE)
        trailers = encoder.encode(Status(5, "gone", b"\1").trailers())
        yield bytes([first]) + b"".join(
            [
                frame(frames.SETTINGS, 0, 0, frames.SETTING.pack(frames.INITIAL_WINDOW_SIZE, 9)),
                frame(frames.HEADERS, frames.PADDED | frames.HAS_PRIORITY, 1, bytes(6) + block[:1]),
                frame(frames.CONTINUATION, frames.END_HEADERS, 1, block[1:]),
                frame(frames.DATA, 0, 1, message + message[:2]),
                frame(frames.PING, 0, 0, bytes(8)),
                frame(frames.DATA, frames.PADDED, 1, b"\2" + message[2:] + bytes(2)),
                frame(frames.PRIORITY, 0, 3, bytes(5)),
                frame(99, 0, 0, b"unknown"),
                frame(frames.WINDOW_UPDATE, 0, 1, WORD.pack(100)),
                frame(frames.HEADERS, frames.END_HEADERS | frames.END_STREAM, 1, trailers),
                frame(frames.RST_STREAM, 0, 1, WORD.pack(8)),
                frame(frames.GOAWAY, 0, 0, bytes(8)),
            ]
        )
