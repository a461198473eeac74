"""A TCP relay on loopback, which a test can close, or have keep bytes back."""

import select
import socket
import threading
from contextlib import suppress


class Relay:
    def __init__(self, port):
        self._target, self._listener = ("127.0.0.1", port), socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.is_open = True
        self.relayed_bytes = 0
        # If set, a client's next bytes are kept, with the server's end, and the client is cut off.
        self.intercepting, self.intercepted = False, []
        self._ends = set()
        threading.Thread(target=self._accept_all, daemon=True).start()

    def cut(self):
        """End its connections, and every new one until `is_open` is set again."""
        self.is_open = False
        for end in list(self._ends):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.cut()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept_all(self):
        with suppress(OSError):
            while near := self._listener.accept()[0]:
                threading.Thread(target=self._relay, args=[near], daemon=True).start()

    def _relay(self, near):
        with near, socket.create_connection(self._target) as far, suppress(OSError):
            self._ends.add(near)
            other = {near: far, far: near}
            while self.is_open and (
                data := (source := select.select(other, [], [])[0][0]).recv(1 << 20)
            ):
                if source is near and self.intercepting and len(data) > 100:  # and so not a ping
                    self.intercepting = False
                    self.intercepted.append((far.dup(), data))
                    self.is_open = False
                    return
                self.relayed_bytes += len(data)
                other[source].sendall(data)
