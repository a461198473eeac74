"""One end of an HTTP/2 connection, on a socket that never blocks.

Its owner calls `on_readable` and `on_writable` when the socket is, and `tick` every second. A
connection is open, then perhaps going away (it takes no new streams), then ending (it sends what is
left and discards what it receives, so that a reset does not overtake its last words), then closed.
"""

import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol, TypeAlias

from embedserve.wire.http2 import frames, headers
from embedserve.wire.http2.frames import Code, ProtocolError
from embedserve.wire.http2.header_blocks import HeaderBlocks
from embedserve.wire.http2.headers import Fields
from embedserve.wire.http2.output import WOULD_BLOCK, Output
from embedserve.wire.http2.peer_watch import PING_AFTER, PeerWatch
from embedserve.wire.http2.reader import FrameReader
from embedserve.wire.http2.settings import (
    MAX_STREAMS,
    checked_settings,
    checked_window,
    greeting,
    stream_window,
)
from embedserve.wire.http2.stream import FRAMED_PREFIX, Handler, Stream

# Takes a new stream and its request's headers. Gives a handler, or else the whole answer.
Accept: TypeAlias = Callable[[Stream, dict[str, str]], Handler | Fields]

_READ_BYTES = 2**16
# At least a TLS record, so that no part of one is left where a poll would not see it.
_DIRECT_READ_BYTES = 2**14
_PEER_CLOSED = "the peer closed the connection"


class Poller(Protocol):
    def watch(self, connection: "Connection", *, writable: bool) -> None:
        """Report it when it is readable and, if asked, when it is writable."""

    def forget(self, connection: "Connection") -> None: ...


class Connection:
    """With `accept` it is a server's end. It owns the socket, which may be TLS.

    It calls `on_refusal` whenever the peer passes a limit on headers, frames or streams.
    """

    def __init__(
        self,
        peer: socket.socket,
        poller: Poller,
        accept: Accept | None = None,
        max_message_bytes: int = frames.LARGEST_WINDOW,
        on_refusal: Callable[[], None] = lambda: None,
    ) -> None:
        peer.setblocking(False)
        self.fileno, self.output = peer.fileno(), Output(peer)
        self.streams: dict[int, Stream] = {}
        self.max_message_bytes = max_message_bytes
        self.window = stream_window(is_server=bool(accept))
        self.send_window = self.peer_window = frames.DEFAULT_WINDOW
        self.peer_frame_bytes = frames.DEFAULT_FRAME_BYTES
        self.peer_watch = PeerWatch(is_server=bool(accept))
        self.is_closed = False
        self._peer, self._poller, self._accept, self._on_refusal = peer, poller, accept, on_refusal
        self._reader = FrameReader(self, expects_preface=accept is not None)
        self._blocks = HeaderBlocks()
        self._last_stream_id = self._last_accepted_id = 0
        self._receiving: Stream | None = None  # that of the present DATA frame, if it is open
        self._uncredited_bytes = 0
        self.is_blocked = self._is_going_away = self._has_greeted = False
        poller.watch(self, writable=False)
        if not accept:  # a server waits for the client, whose TLS handshake comes first
            self.output.add(frames.PREFACE)
            self._greet()

    def open_stream(self, request: Fields, handler: Handler) -> Stream:
        """As a client."""
        self._last_stream_id += 2 if self._last_stream_id else 1
        stream = self.streams[self._last_stream_id] = Stream(self, self._last_stream_id)
        stream.handler = handler
        self.send_headers(stream.id, request)
        return stream

    def flush(self) -> None:
        """Write what has been queued, as far as the socket takes it. The rest follows later."""
        if self.is_closed:
            return
        try:
            self.output.write()
            while not self.output.buffers and self._release_streams():
                self.output.write()
        except OSError as error:
            self.close(error.strerror or str(error))
            return
        if self.is_blocked != bool(self.output.buffers):
            self.is_blocked = not self.is_blocked
            self._poller.watch(self, writable=self.is_blocked)
        if not self.is_blocked:
            self.peer_watch.unread_answers = 0
            if self._is_going_away and not self.streams:
                self._say_no_more()

    def go_away(self, code: Code = Code.NO_ERROR, reason: str = "") -> None:
        """Take no new stream, and close after the last. An error ends the open ones at once."""
        if self.peer_watch.is_ending or self.is_closed:
            return
        self._greet()
        payload = (
            frames.WORD.pack(self._last_accepted_id) + frames.WORD.pack(code) + reason.encode()
        )
        self.send_frame(frames.GOAWAY, 0, 0, payload)
        self._is_going_away = True
        if code == Code.ENHANCE_YOUR_CALM:
            self._on_refusal()
        if code:
            self.peer_watch.begin_ending()
            with suppress(OSError):  # first, since a client closes a connection without a stream
                self.output.write()
            self._drop_streams(reason)
        self.flush()

    def close(self, reason: str = "the connection was closed") -> None:
        """If an interrupt cuts this short, another call finishes it."""
        self.is_closed = True
        self._poller.forget(self)
        self._peer.close()
        self.output.buffers.clear()
        self.output.size_bytes = 0
        self._drop_streams(reason)

    # What the owner reports.

    def on_readable(self) -> None:
        if self.is_closed:
            return
        try:
            if self._reader.data_left < _DIRECT_READ_BYTES or not self._receive_into_message():
                received = self._peer.recv(_READ_BYTES)
                self.peer_watch.silent_ticks = 0
                # Most reads are one DATA frame that holds one message, which needs no reader.
                framed = len(received) - 9
                if framed >= 5 and self._reader.is_between_frames:
                    word, flags, stream_id, compressed, size = FRAMED_PREFIX.unpack_from(received)
                    is_one = (
                        word == framed << 8 and size == framed - 5 and not (flags or compressed)
                    )
                    stream = self.streams.get(stream_id)
                    if is_one and stream and stream.take_alone(framed, received):
                        self._uncredited_bytes += framed
                        self.peer_watch.data_frames += 1
                        return
                self._feed(received)
        except WOULD_BLOCK:
            return
        except (OSError, EOFError) as error:
            self.close(getattr(error, "strerror", None) or str(error))
        except ProtocolError as error:
            self.go_away(error.code, str(error))
        self._report_progress()

    def on_writable(self) -> None:
        unsent_bytes = self.output.size_bytes
        self.flush()
        if self.output.size_bytes < unsent_bytes:  # the peer reads, though a ping is behind that
            self.peer_watch.silent_ticks = 0
        self._report_progress()

    def tick(self) -> None:
        has_begun, has_unread_end = self._reader.has_settings, self.is_blocked and not self.streams
        if reason := self.peer_watch.tick(has_begun=has_begun, has_unread_end=has_unread_end):
            self.close(reason)
        elif (
            has_begun
            and self.peer_watch.silent_ticks == PING_AFTER
            and not self.peer_watch.is_ending
        ):
            self.send_frame(frames.PING, 0, 0, bytes(8))
            self.flush()

    # For streams.

    def send_frame(self, kind: int, flags: int, stream_id: int, payload: bytes = b"") -> None:
        self.output.add(frames.frame(kind, flags, stream_id, payload))

    def send_headers(self, stream_id: int, fields: Fields, flags: int = 0) -> None:
        for frame in self._blocks.as_frames(stream_id, fields, flags):
            self.output.add(frame)

    def end_stream(self, stream: Stream, trailers: Fields) -> None:
        if not self._accept:
            self.send_frame(frames.DATA, frames.END_STREAM, stream.id)
            return
        self.send_headers(stream.id, trailers, frames.END_STREAM)
        if not stream.peer_has_ended:
            self.send_frame(frames.RST_STREAM, 0, stream.id, frames.WORD.pack(Code.NO_ERROR))
        self._drop_stream(stream.id, "the stream has ended")

    def reset_stream(self, stream_id: int, code: Code) -> None:
        self._answer(frames.RST_STREAM, 0, stream_id, frames.WORD.pack(code))
        self._drop_stream(stream_id, f"the stream was reset: {code.name}")

    # What the reader reports.

    def on_overhead(self, kind: int, size: int) -> None:
        self.peer_watch.charge(kind, size)

    def on_data_begun(self, stream_id: int, size: int) -> None:
        self._uncredited_bytes += size
        self._give_credit()
        stream = self._receiving = self.streams.get(stream_id) or self._closed_stream(stream_id)
        if stream is None:
            self.on_overhead(frames.DATA, 0)
        elif stream.peer_has_ended:
            self.reset_stream(stream_id, Code.STREAM_CLOSED)
        elif size > stream.receive_window:
            self.reset_stream(stream_id, Code.FLOW_CONTROL_ERROR)
        else:
            stream.receive_window -= size
            stream.give_credit()

    def on_data(self, data: memoryview) -> None:
        if self._receiving:
            self.peer_watch.data_frames += 1
            self._receiving.take(data)

    def on_data_ended(self, flags: int) -> None:
        if flags & frames.END_STREAM and self._receiving:
            self._receiving.end()

    def on_frame(self, kind: int, flags: int, stream_id: int, payload: bytes) -> None:
        if kind == frames.HEADERS:
            self._on_headers(
                stream_id, self._blocks.decode(payload), bool(flags & frames.END_STREAM)
            )
        elif kind == frames.WINDOW_UPDATE:
            self._on_credit(stream_id, frames.WORD.unpack(payload)[0] & frames.LOW_31_BITS)
        elif kind == frames.SETTINGS:
            self._on_settings(payload, is_ack=bool(flags & frames.ACK))
        elif kind == frames.PING and not flags & frames.ACK:
            self._answer(frames.PING, frames.ACK, 0, payload)
        elif kind == frames.RST_STREAM:
            if self.streams.get(stream_id) or self._closed_stream(stream_id):
                code = frames.WORD.unpack(payload)[0]
                self._drop_stream(stream_id, f"the peer reset the stream with code {code}")
        elif kind == frames.GOAWAY and not self._accept:
            self._on_go_away(payload)

    def _on_go_away(self, payload: bytes) -> None:
        """Without an error, the streams that the server has seen go on to their ends."""
        last_id, code = (frames.WORD.unpack_from(payload, at)[0] for at in (0, 4))
        why = f" with code {code}: {payload[8:108].decode(errors='replace')!r}" if code else ""
        for ended in [each for each in self.streams if code or each > last_id & frames.LOW_31_BITS]:
            self._drop_stream(ended, f"the server is going away{why}")

    def _receive_into_message(self) -> bool:
        """Read the rest of a large frame straight into its message, if much of that is missing."""
        stream = self._receiving
        space = stream.unfilled() if stream else None
        if stream is None or space is None or len(space) < _DIRECT_READ_BYTES:
            return False
        count = self._peer.recv_into(space[: self._reader.data_left])
        if not count:
            raise EOFError(_PEER_CLOSED)
        self.peer_watch.silent_ticks = 0
        stream.filled(count)
        self._reader.took_data(count)
        return True

    def _feed(self, received: bytes) -> None:
        if not received:
            raise EOFError(_PEER_CLOSED)
        if not self.peer_watch.is_ending:
            self._reader.feed(received)

    def _report_progress(self) -> None:
        for stream in list(self.streams.values()):
            stream.handler.on_progress()
        if self.output.buffers and not self.is_blocked:
            self.flush()

    def _greet(self) -> None:
        if not self._has_greeted:
            self._has_greeted = True
            self.output.add(greeting(is_server=bool(self._accept)))

    def _on_settings(self, payload: bytes, *, is_ack: bool) -> None:
        if is_ack:
            if payload:
                raise ProtocolError(Code.FRAME_SIZE_ERROR, "an acknowledgement has settings")
            return
        self._greet()
        for setting, value in checked_settings(payload, is_server=bool(self._accept)):
            if setting == frames.INITIAL_WINDOW_SIZE:
                change, self.peer_window = value - self.peer_window, value
                for stream in self.streams.values():
                    stream.send_window = checked_window(stream.send_window + change)
            elif setting == frames.MAX_FRAME_SIZE:
                self.peer_frame_bytes = value
            elif setting == frames.HEADER_TABLE_SIZE:
                self._blocks.limit_table(value)
        self._answer(frames.SETTINGS, frames.ACK, 0, b"")
        self._release_streams()

    def _give_credit(self) -> None:
        """Streams hold back credit, and the connection never does."""
        if self._uncredited_bytes > frames.LARGEST_WINDOW // 4:
            self.send_frame(frames.WINDOW_UPDATE, 0, 0, frames.WORD.pack(self._uncredited_bytes))
            self._uncredited_bytes = 0

    def _on_credit(self, stream_id: int, credit: int) -> None:
        if not stream_id:
            if not credit:
                raise ProtocolError(Code.PROTOCOL_ERROR, "a WINDOW_UPDATE gives no credit")
            self.send_window = checked_window(self.send_window + credit)
            self._release_streams()
        elif stream := self.streams.get(stream_id) or self._closed_stream(stream_id):
            stream.send_window += credit
            if credit and stream.send_window <= frames.LARGEST_WINDOW:
                stream.release()
            else:
                self.reset_stream(
                    stream_id, Code.FLOW_CONTROL_ERROR if credit else Code.PROTOCOL_ERROR
                )

    def _on_headers(self, stream_id: int, fields: Fields, is_last: bool) -> None:
        if self._accept and stream_id > self._last_stream_id and stream_id % 2:
            stream = self._begin_stream(self._accept, stream_id, fields, is_last)
        elif self._accept and stream_id not in self.streams:
            self._closed_stream(stream_id)
            if is_last:  # trailers, which were on their way when their stream was reset
                return
            raise ProtocolError(Code.PROTOCOL_ERROR, f"stream {stream_id} cannot be opened")
        elif not (stream := self.streams.get(stream_id) or self._closed_stream(stream_id)):
            return
        elif stream.peer_has_ended:
            self.reset_stream(stream_id, Code.STREAM_CLOSED)
        elif self._accept and not is_last:
            self.reset_stream(stream_id, Code.PROTOCOL_ERROR)
        else:
            stream.handler.on_headers(dict(fields), is_last=is_last)
        if stream and is_last and stream_id in self.streams:
            stream.end()

    def _begin_stream(
        self, accept: Accept, stream_id: int, fields: Fields, is_last: bool
    ) -> Stream | None:
        self._last_stream_id = stream_id
        self._give_credit()  # for earlier streams, whose messages may all have come alone
        if not headers.is_well_formed_request(fields):
            self.reset_stream(stream_id, Code.PROTOCOL_ERROR)
            return None
        if is_full := len(self.streams) >= MAX_STREAMS:
            self._on_refusal()
        if is_full or self._is_going_away or self.is_closed:
            self.reset_stream(stream_id, Code.REFUSED_STREAM)
            return None
        stream, request, self._last_accepted_id = Stream(self, stream_id), dict(fields), stream_id
        accepted = headers.refusal_of(request) or accept(stream, request)
        if isinstance(accepted, list):
            stream.peer_has_ended = is_last
            self.peer_watch.unread_answers += 1
            self.end_stream(stream, accepted)
            return None
        stream.handler, self.streams[stream_id] = accepted, stream
        self.send_headers(stream_id, headers.RESPONSE)
        return stream

    def _closed_stream(self, stream_id: int) -> Stream | None:
        """Frames may be on their way to a stream that has ended, but not to one yet to begin."""
        if stream_id > self._last_stream_id or not stream_id % 2:
            raise ProtocolError(Code.PROTOCOL_ERROR, f"stream {stream_id} was never opened")
        return None

    def _answer(self, kind: int, flags: int, stream_id: int, payload: bytes) -> None:
        """Queue a frame that the peer has caused, and must read before it causes many more."""
        self.peer_watch.unread_answers += 1
        self.send_frame(kind, flags, stream_id, payload)

    def _release_streams(self) -> bool:
        """Returns whether there is now something to write."""
        for stream in list(self.streams.values()):
            if stream.queued_bytes:
                stream.release()
        return bool(self.output.buffers)

    def _drop_stream(self, stream_id: int, reason: str) -> None:
        if stream := self.streams.get(stream_id):
            stream.discard_input()
            if self._receiving is stream:
                self._receiving = None
            stream.handler.on_reset(reason)
            self.streams.pop(stream_id, None)

    def _drop_streams(self, reason: str) -> None:
        for stream_id in list(self.streams):
            self._drop_stream(stream_id, reason)

    def _say_no_more(self) -> None:
        self.peer_watch.begin_ending()
        with suppress(OSError):
            self._peer.shutdown(socket.SHUT_WR)
