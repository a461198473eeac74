"""TCP between processes: bytes in order, late or never, on connections that may break anywhere."""

import asyncio
import errno
import itertools
import os
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Literal, TypeAlias

from loadtests.simulation.machine import threads
from loadtests.simulation.machine.scheduler import Action, Process, Scheduler

# "cut" breaks a message's connection. "outlive" does too, but the message still arrives, late.
Fate: TypeAlias = Literal["delay", "drop", "cut", "outlive"]
_Readiness: TypeAlias = Literal["read", "write"]

LONGEST_DELAY_S = 3.0
_MEAN_LATENCY_S = 0.000_5
_BUFFER_BYTES = 2**16
_FATE_CHANCE = 0.2


class Network:
    """Each of `fates` befalls one of the next messages, and is then reported to `on_fault`."""

    def __init__(self, scheduler: Scheduler, on_fault: Callable[[str], None]) -> None:
        self.scheduler = scheduler
        self.fates: list[Fate] = []
        self.parted_until_s: dict[frozenset[str], float] = {}  # by pair of hosts
        self.listeners: dict[int, Listener] = {}
        self.sockets: dict[int, Socket] = {}  # the open ones, by descriptor
        self.numbers = itertools.count(1_024)
        self._on_fault = on_fault

    def latency_s(self, sender: Process, receiver: Process) -> float:
        parted_until_s = self.parted_until_s.get(frozenset((sender.name, receiver.name)), 0)
        waiting_s = max(0, parted_until_s - self.scheduler.now_s)
        return waiting_s + self.scheduler.rng.expovariate(1 / _MEAN_LATENCY_S)

    def delay_s(self) -> float:
        return LONGEST_DELAY_S * self.scheduler.rng.random() ** 2

    def next_fate(self, receiver: Process, but: Iterable[Fate] = ()) -> Fate | None:
        if not self.fates or self.fates[0] in but or self.scheduler.rng.random() > _FATE_CHANCE:
            return None
        self._on_fault(f"{self.fates[0]}: a message to {receiver.name}")
        return self.fates.pop(0)

    def create_server(self, address: tuple[str, int], **_: Any) -> "Listener":
        return Listener(self, address[1] or next(self.numbers))

    def create_connection(self, address: tuple[str, int], timeout: float, **_: Any) -> "Socket":
        caller, listener = self.scheduler.current, self.listeners.get(address[1])
        latency_s = self.latency_s(caller, listener.process if listener else caller)
        threads.sleep(min(timeout, latency_s))
        if latency_s > timeout:
            raise TimeoutError("timed out")
        if listener is None or self.listeners.get(address[1]) is not listener:
            raise _error(errno.ECONNREFUSED)
        near, far = Socket(self, caller), Socket(self, listener.process)
        near.peer, far.peer = far, near
        listener.backlog.put_nowait(far)
        return near


class _Descriptor:
    """It is closed when its process dies."""

    def __init__(self, network: Network, process: Process) -> None:
        self.process, self._network, self._scheduler = process, network, network.scheduler
        process.on_death[self.close] = None

    def close(self) -> None:
        self.process.on_death.pop(self.close, None)

    def setblocking(self, flag: bool) -> None:
        """It never blocks."""

    def setsockopt(self, *_: int) -> None:
        """It has no options."""


class Listener(_Descriptor):
    def __init__(self, network: Network, port: int) -> None:
        super().__init__(network, network.scheduler.current)
        self.backlog: asyncio.Queue[Socket] = asyncio.Queue()
        self._port, network.listeners[port] = port, self

    def getsockname(self) -> tuple[str, int]:
        return self.process.name, self._port

    def close(self) -> None:
        super().close()
        if self._network.listeners.get(self._port) is self:
            del self._network.listeners[self._port]
        while not self.backlog.empty():
            self.backlog.get_nowait().close()


class Socket(_Descriptor):
    peer: "Socket"

    def __init__(self, network: Network, process: Process) -> None:
        super().__init__(network, process)
        self.is_silenced = False  # nothing that it sends arrives any more
        self._fd = next(network.numbers)
        self._inbox = bytearray()
        self._bytes_underway = 0
        self._last_arrival_s = 0.0
        self._has_ended = self._is_reset = self._is_closed = self._is_polled = False
        self._watchers: dict[_Readiness, Action] = {}
        network.sockets[self._fd] = self

    def fileno(self) -> int:
        return self._fd

    def sendmsg(self, buffers: Iterable[Any], *_: object) -> int:
        if self._is_reset or self._is_closed:
            raise _error(errno.EPIPE)
        data = b"".join(buffers)[: self._room_bytes()]
        if not data:
            raise _error(errno.EAGAIN)
        self._scheduler.trace.update(data)
        fate = None if self.is_silenced else self._network.next_fate(self.peer.process)
        arriving = data[: self._scheduler.rng.randrange(len(data))] if fate == "cut" else data
        self.is_silenced |= fate == "drop"
        self._bytes_underway += len(arriving)
        delay_s = self._network.delay_s() if fate in ("delay", "outlive") else 0
        self._carry(partial(self._deliver, arriving), delay_s)
        if fate in ("cut", "outlive"):
            self._carry(self.peer._reset, self._network.delay_s() if fate == "outlive" else 0)
            self._scheduler.after(0, self._reset)
            self.is_silenced = self.peer.is_silenced = True
        return len(data)

    def send(self, data: Any, *_: object) -> int:
        return self.sendmsg([data])

    def recv(self, size: int) -> bytes:
        if not self._inbox and self._is_reset:
            raise _error(errno.ECONNRESET)
        if not self._inbox and not self._has_ended:
            raise _error(errno.EAGAIN)
        data = bytes(self._inbox[:size])
        del self._inbox[:size]
        self.peer._poll_soon()
        return data

    def recv_into(self, buffer: Any, size: int = 0) -> int:
        data = self.recv(size or len(buffer))
        memoryview(buffer)[: len(data)] = data
        return len(data)

    def shutdown(self, how: int) -> None:
        self._carry(self.peer._end)

    def close(self) -> None:
        super().close()
        if not self._is_closed:
            self._is_closed = True
            self._watchers.clear()
            self._inbox.clear()
            del self._network.sockets[self._fd]
            self._carry(self.peer._end)

    def watch(self, readiness: _Readiness, action: Action) -> None:
        self._watchers[readiness] = action
        self._poll_soon()

    def unwatch(self, readiness: _Readiness) -> bool:
        return self._watchers.pop(readiness, None) is not None

    def _carry(self, arrive: Action, delay_s: float = 0) -> None:
        if not self.is_silenced:
            now_s = self._scheduler.now_s
            at_s = now_s + delay_s + self._network.latency_s(self.process, self.peer.process)
            self._last_arrival_s = max(at_s, self._last_arrival_s + 1e-9)
            self._scheduler.after(self._last_arrival_s - now_s, arrive)

    def _deliver(self, data: bytes) -> None:
        self._bytes_underway -= len(data)
        if self.peer._is_closed:
            self.peer._carry(self._reset)
        elif not self.peer._is_reset:
            self.peer._inbox += data
            self.peer._poll_soon()

    def _end(self) -> None:
        self._has_ended = True
        self._poll_soon()

    def _reset(self) -> None:
        self._is_reset = True
        self._poll_soon()

    def _room_bytes(self) -> int:
        return max(0, _BUFFER_BYTES - self._bytes_underway - len(self.peer._inbox))

    def _is_ready(self, readiness: _Readiness) -> bool:
        is_ready = self._inbox or self._has_ended if readiness == "read" else self._room_bytes()
        return readiness in self._watchers and bool(is_ready or self._is_reset)

    def _poll_soon(self) -> None:
        if not self._is_polled and (self._is_ready("read") or self._is_ready("write")):
            self._is_polled = True
            self._scheduler.after(0, self._poll, self.process)

    def _poll(self) -> None:
        for readiness in list(self._watchers):
            if self._is_ready(readiness):
                self._watchers[readiness]()
        self._is_polled = False
        self._poll_soon()


def _error(code: int) -> OSError:
    return OSError(code, os.strerror(code))
