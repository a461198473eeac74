"""Many callers' requests on one long-lived stream."""

import math
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Generic, TypeAlias, TypeVar

from embedserve.core.errors import DeadlineExceeded, Error
from embedserve.v1 import rows_pb2
from embedserve.wire.addresses import PATHS
from embedserve.wire.messages.errors import decode_error
from embedserve.wire.messages.payload import parse
from embedserve.wire.runtime.interface import Channel, Request

R = TypeVar("R", rows_pb2.PushResponse, rows_pb2.LookupResponse)

# A response with its payload, or why there is none.
Outcome: TypeAlias = tuple[R, memoryview] | Error


class Link(Generic[R]):
    """Opens its stream when first needed, and again after it breaks."""

    def __init__(self, channel: Channel, method: str, response: type[R]) -> None:
        self._channel, self._path = channel, PATHS[method]
        self._response: type[R] = response
        # A lookup's reply only wakes its caller. A push's takes a lock that its writer may hold.
        self._quick = response is rows_pb2.LookupResponse
        self._lock = threading.Lock()
        self._write: Callable[[Request], None] | None = None
        self._unsent: OrderedDict[int, tuple[bytes, float]] = OrderedDict()
        self._awaited: dict[int, Callable[[Outcome[R]], None]] = {}

    def send(
        self,
        request_id: int,
        request: bytes,
        done: Callable[[Outcome[R]], None],
        deadline: float | None = None,
    ) -> None:
        """Queue a request. `done` is called exactly once, later, by whoever serves the stream.

        One that is still queued at its `deadline`, on the monotonic clock, is never sent.
        """
        with self._lock:
            if self._write is None:
                self._write = self._channel.stream(
                    self._path, self._on_reply, self._on_end, self._quick
                )
            # Freed at once, or a stuck stream would gather them without bound.
            while self._unsent and next(iter(self._unsent.values()))[1] < time.monotonic():
                self._unsent.popitem(last=False)
            self._awaited[request_id] = done
            self._unsent[request_id] = request, deadline or math.inf
            self._write(partial(self._take, request_id))

    def _take(self, request_id: int) -> bytes | None:
        with self._lock:
            request, deadline = self._unsent.pop(request_id, (None, 0))
            if time.monotonic() < deadline:
                return request
            done = self._awaited.pop(request_id, None)
        if done:
            done(DeadlineExceeded("the deadline passed while the request queued to be sent"))
        return None

    def _on_reply(self, data: bytes) -> None:
        response, payload = parse(self._response, data)
        if done := self._awaited.pop(response.id, None):
            done(decode_error(response.error) if response.error.code else (response, payload))

    def _on_end(self, error: Error) -> None:
        with self._lock:
            unanswered, self._awaited, self._write = self._awaited, {}, None
            self._unsent.clear()
        for done in unanswered.values():
            done(copy(error))
