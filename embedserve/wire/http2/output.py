"""The bytes that wait for room in a socket."""

import socket
import ssl
from collections import deque
from itertools import islice

from embedserve.wire.http2.frames import Buffer

WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)

_BUFFERS_PER_WRITE = 512  # Linux takes 1,024
_TLS_RECORD_BYTES = 2**14
# A script may have restored that signal's default, which ends the process.
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)


class Output:
    def __init__(self, peer: socket.socket) -> None:
        self.buffers: deque[Buffer] = deque()
        self.size_bytes = 0
        self._peer, self._is_tls = peer, isinstance(peer, ssl.SSLSocket)

    def add(self, data: bytes) -> None:
        self.buffers.append(data)
        self.size_bytes += len(data)

    def write_now(self, buffers: list[Buffer], size_bytes: int) -> bool:
        """Write these after what waits. Returns whether all is written; else call `write`."""
        sent = 0
        if not (self.buffers or self._is_tls):
            try:  # noqa: SIM105
                sent = self._peer.sendmsg(buffers, (), _NO_SIGPIPE)
            except OSError:
                pass  # `write` will meet it again
            if sent == size_bytes:
                return True
        self.buffers += buffers
        self.size_bytes += size_bytes
        self._drop(sent)
        return False

    def write(self) -> None:
        """Write as much as the socket takes now."""
        try:
            while self.buffers:
                if self._is_tls:
                    self._drop(self._peer.send(self._first_record()))
                else:
                    some = islice(self.buffers, _BUFFERS_PER_WRITE)
                    self._drop(self._peer.sendmsg(some, (), _NO_SIGPIPE))
        except WOULD_BLOCK:
            pass

    def _drop(self, sent: int) -> None:
        buffers = self.buffers
        self.size_bytes -= sent
        if not self.size_bytes:
            buffers.clear()
        elif sent:
            while len(buffers[0]) <= sent:
                sent -= len(buffers.popleft())
            buffers[0] = memoryview(buffers[0])[sent:]

    def _first_record(self) -> Buffer:
        """TLS writes one buffer at a time, so small ones are joined to fill a record."""
        buffers = self.buffers
        if len(buffers) > 1 and len(buffers[0]) < _TLS_RECORD_BYTES:
            record = bytearray()
            while buffers and (room := _TLS_RECORD_BYTES - len(record)):
                piece = memoryview(buffers.popleft())
                record += piece[:room]
                if len(piece) > room:
                    buffers.appendleft(piece[room:])
            buffers.appendleft(memoryview(record))
        return buffers[0]
