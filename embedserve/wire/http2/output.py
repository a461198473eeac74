"""The bytes that wait for room in a socket."""

import socket
import ssl
from collections import deque
from itertools import islice

from embedserve.wire.http2.frames import Buffer

WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)

_BUFFERS_PER_WRITE = 512  # Linux takes 1,024
_TLS_RECORD_BYTES = 2**14


class Output:
    def __init__(self, peer: socket.socket) -> None:
        self.buffers: deque[Buffer] = deque()
        self.size_bytes = 0
        self._peer, self._is_tls = peer, isinstance(peer, ssl.SSLSocket)

    def add(self, data: bytes) -> None:
        self.buffers.append(data)
        self.size_bytes += len(data)

    def write(self) -> None:
        """Write as much as the socket takes now."""
        buffers = self.buffers
        try:
            while buffers:
                if self._is_tls:
                    sent = self._peer.send(self._first_record())
                else:
                    sent = self._peer.sendmsg(islice(buffers, _BUFFERS_PER_WRITE))
                self.size_bytes -= sent
                if not self.size_bytes:
                    buffers.clear()
                    return
                while len(buffers[0]) <= sent:
                    sent -= len(buffers.popleft())
                buffers[0] = memoryview(buffers[0])[sent:]
        except WOULD_BLOCK:
            pass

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
