"""A process's event loop, whose callbacks all go through the scheduler."""

import asyncio
import itertools
from collections.abc import Callable, Coroutine
from contextlib import suppress
from contextvars import Context
from functools import partial
from typing import Any, TypeVar, TypeVarTuple

from loadtests.simulation.machine.scheduler import Killed, Process, Scheduler, Violation
from loadtests.simulation.machine.sockets import Listener, Network, Socket
from loadtests.simulation.machine.threads import ThreadPoolExecutor

T = TypeVar("T")
Ts = TypeVarTuple("Ts")


class _Numbered:
    """Hashes by its number, not by its address, so that a set of them has one order."""

    number = 0

    def __hash__(self) -> int:
        return self.number


class _Future(_Numbered, asyncio.Future[Any]):
    pass


class _Task(_Numbered, asyncio.Task[Any]):
    def __init__(self, work: Any, loop: "Loop", context: Context | None, number: int) -> None:
        self.number = number
        super().__init__(work, loop=loop, context=context)


class Loop(asyncio.BaseEventLoop):
    """`tasks` are the unfinished ones. An exception that reaches it fails the simulation."""

    def __init__(self, scheduler: Scheduler, network: Network, process: Process) -> None:
        super().__init__()
        self.process = process
        self.tasks: dict[asyncio.Task[Any], None] = {}
        self._scheduler, self._network = scheduler, network
        self._executor, self._numbers = ThreadPoolExecutor(), itertools.count()

    def start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Run `work`, whose failure is the simulation's."""

        def check(task: asyncio.Task[T]) -> None:
            if not task.cancelled() and (failure := task.exception()):
                self._scheduler.fail(failure)

        task: asyncio.Task[T] = self.create_task(work)
        task.add_done_callback(check)
        return task

    def abandon(self) -> None:
        """Unwind the tasks of a dead process."""
        for work in [task.get_coro() for task in self.tasks]:
            with suppress(Exception, Killed):
                while work:  # its clean-up may await again
                    work.throw(Killed())
        self.close()

    def time(self) -> float:
        return self._scheduler.now_s + self.process.clock.monotonic_s

    def call_soon(
        self, callback: Callable[[*Ts], object], *args: *Ts, context: Context | None = None
    ) -> Any:
        handle = asyncio.Handle(callback, args, self, context)
        self._scheduler.after(0, partial(self._call, handle), self.process)
        return handle

    call_soon_threadsafe = call_soon

    def call_at(
        self,
        when: float,
        callback: Callable[[*Ts], object],
        *args: *Ts,
        context: Context | None = None,
    ) -> Any:
        handle = asyncio.TimerHandle(when, callback, args, self, context)
        self._scheduler.after(max(0, when - self.time()), partial(self._call, handle), self.process)
        return handle

    def create_future(self) -> asyncio.Future[Any]:
        future = _Future(loop=self)
        future.number = next(self._numbers)
        return future

    def create_task(self, coro: Any, *, context: Context | None = None, **_: Any) -> Any:
        task = _Task(coro, self, context, next(self._numbers))
        self.tasks[task] = None
        task.add_done_callback(self.tasks.pop)
        return task

    def run_in_executor(self, executor: Any, func: Callable[[*Ts], T], *args: *Ts) -> Any:
        return asyncio.wrap_future((executor or self._executor).submit(func, *args), loop=self)

    def add_reader(self, fd: Any, callback: Callable[[*Ts], object], *args: *Ts) -> None:
        self._socket(fd).watch("read", partial(self._call, asyncio.Handle(callback, args, self)))

    def add_writer(self, fd: Any, callback: Callable[[*Ts], object], *args: *Ts) -> None:
        self._socket(fd).watch("write", partial(self._call, asyncio.Handle(callback, args, self)))

    def remove_reader(self, fd: Any) -> bool:
        return fd in self._network.sockets and self._socket(fd).unwatch("read")

    def remove_writer(self, fd: Any) -> bool:
        return fd in self._network.sockets and self._socket(fd).unwatch("write")

    async def sock_accept(self, sock: Any) -> Any:
        assert isinstance(sock, Listener)
        return await sock.backlog.get(), None

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        if self.process.is_alive:
            violation = Violation(f"{self.process.name}: {context['message']}")
            violation.__cause__ = context.get("exception")
            self._scheduler.fail(violation)

    def _socket(self, fd: int) -> Socket:
        return self._network.sockets[fd]

    def _call(self, handle: asyncio.Handle) -> None:
        if not handle.cancelled():
            asyncio._set_running_loop(self)
            try:
                handle._run()
            finally:
                asyncio._set_running_loop(None)
