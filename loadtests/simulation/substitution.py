"""Everything that is swapped to put the product on the simulated machine. It has no hooks for this.

The swaps hold for the whole interpreter, so nothing else may use embedserve in it meanwhile.
"""

import concurrent.futures
import importlib
import itertools
import logging
import os
import pkgutil
import random
import secrets
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from types import ModuleType
from typing import Any
from unittest.mock import patch

import torch

from embedserve.client import sender
from embedserve.core import deadline
from embedserve.core.errors import Error
from embedserve.core.tickets import Push
from embedserve.engine.storage.disk import REAL_DISK, Disk
from embedserve.engine.table.table import Table
from embedserve.engine.warm_up import warm_up
from embedserve.routing.remote import RemoteEndpoint
from embedserve.server.gateway.metrics_endpoint import MetricsEndpoint
from embedserve.server.rpc.grpc_port import GrpcPort
from embedserve.wire.runtime.event_loop import LoopRuntime
from embedserve_kernels.cpu import cache as kernel_cache
from loadtests.simulation.machine import threads
from loadtests.simulation.machine.scheduler import Scheduler, Violation
from loadtests.simulation.transports import Channel, NoMetrics, Port
from loadtests.simulation.world import World

_PACKAGES = (
    "core",
    "wire",
    "routing",
    "client",
    "replication",
    "server",
    "engine.storage",
    "engine.ordering",
)


class _Swaps(ExitStack):
    def set(self, owner: object, name: str, substitute: object) -> None:
        self.enter_context(patch.object(owner, name, substitute))

    def rebind(self, original: object, substitute: object) -> None:
        """Wherever the product has imported it."""
        for module in _product():
            for name in [name for name, value in vars(module).items() if value is original]:
                self.set(module, name, substitute)

    def function(self, module: ModuleType, name: str, substitute: object) -> None:
        self.rebind(getattr(module, name), substitute)
        self.set(module, name, substitute)


@contextmanager
def substituted(world: World) -> Iterator[None]:
    with _Swaps() as swaps:
        swaps.enter_context(patch.object(Scheduler, "active", world.scheduler, create=True))
        for swap in (
            _clocks,
            _threads,
            _chance,
            _order,
            _network,
            _duplicates,
            _disk,
            _tables,
            _rest,
        ):
            swap(swaps, world)
        yield


def _clocks(swaps: _Swaps, world: World) -> None:
    scheduler, gmtime = world.scheduler, time.gmtime

    def wall_s() -> float:
        return scheduler.now_s + scheduler.current.clock.wall_s

    def monotonic_s() -> float:
        return scheduler.now_s + scheduler.current.clock.monotonic_s

    for name, read in (("time", wall_s), ("monotonic", monotonic_s), ("perf_counter", monotonic_s)):
        swaps.function(time, name, read)
        swaps.function(time, f"{name}_ns", lambda read=read: int(read() * 1e9))
    swaps.function(time, "gmtime", lambda seconds=None: gmtime(seconds or wall_s()))
    swaps.function(time, "sleep", threads.sleep)


def _threads(swaps: _Swaps, world: World) -> None:
    torch.set_num_threads(1)  # as a shard does, so that the kernels start none
    swaps.rebind(threading, threads)
    swaps.set(concurrent.futures._base, "threading", threads)
    swaps.rebind(concurrent.futures.ThreadPoolExecutor, threads.ThreadPoolExecutor)


def _chance(swaps: _Swaps, world: World) -> None:
    rng = random.Random(world.rng.random())
    swaps.function(os, "urandom", rng.randbytes)
    swaps.function(secrets, "token_bytes", lambda size=None: rng.randbytes(size or 32))
    swaps.function(secrets, "randbits", rng.getrandbits)
    swaps.set(deadline, "_jitter", rng)


def _order(swaps: _Swaps, world: World) -> None:
    """Objects hash by a number, not by their address, so that a set of them has one order."""
    numbers = itertools.count()

    def numbered(self: object) -> int:
        if "_number_in_run" not in vars(self):
            vars(self)["_number_in_run"] = next(numbers)
        return int(vars(self)["_number_in_run"])

    for module in _product():
        for kind in vars(module).values():
            is_own = isinstance(kind, type) and kind.__module__ == module.__name__
            if is_own and kind.__hash__ is object.__hash__ and kind.__dictoffset__:
                swaps.set(kind, "__hash__", numbered)


def _network(swaps: _Swaps, world: World) -> None:
    swaps.function(socket, "create_server", world.network.create_server)
    swaps.function(socket, "create_connection", world.network.create_connection)
    swaps.set(LoopRuntime, "channel", staticmethod(partial(Channel, world.network, world.ports)))
    swaps.rebind(GrpcPort, partial(Port, world.ports))
    swaps.rebind(MetricsEndpoint, NoMetrics)


def _duplicates(swaps: _Swaps, world: World) -> None:
    """TCP repeats nothing, but a proxy may: it sends a shard a push that was acknowledged."""
    send, proxy, runtime = RemoteEndpoint.push, world.new_process("proxy"), LoopRuntime()

    def repeat(original: RemoteEndpoint, push: Push) -> None:
        world.count_fault("duplicate")
        endpoint = RemoteEndpoint(runtime, original.address, original.instance)
        send(endpoint, push, None, lambda _: proxy.call_soon(endpoint.retire))

    def tapped(
        self: RemoteEndpoint, push: Push, until: float | None, done: Callable[[Error | None], None]
    ) -> None:
        def answered(error: Error | None) -> None:
            if error is None and self.instance and world.duplicates_due:
                world.duplicates_due -= 1
                proxy.call_later(world.network.delay_s(), repeat, self, push)
            done(error)

        send(self, push, until, answered)

    swaps.set(RemoteEndpoint, "push", tapped)


def _disk(swaps: _Swaps, world: World) -> None:
    for name in vars(Disk):
        if not name.startswith("_"):
            swaps.set(REAL_DISK, name, getattr(world.volume, name))


def _tables(swaps: _Swaps, world: World) -> None:
    """Notes who makes each, so that one which is never freed is found."""
    make = Table.__init__

    def noted(self: Table, *args: Any, **kwargs: Any) -> None:
        make(self, *args, **kwargs)
        world.tables[self] = world.scheduler.current

    swaps.set(Table, "__init__", noted)


def _rest(swaps: _Swaps, world: World) -> None:
    # To wait for another process's compiler would take virtual time.
    swaps.set(kernel_cache, "_lock_patiently", lambda descriptor: None)
    swaps.rebind(warm_up, lambda device: None)
    swaps.set(sender, "_unsettled", set())  # or dead clients' pushes would be reported at the exit
    for name, value in world.plan.constants.items():
        owners = [module for module in _product() if name in vars(module)]
        assert owners, f"the product has no constant {name}"
        for module in owners:
            swaps.set(module, name, value)
    logger = logging.getLogger("embedserve")
    swaps.set(logger, "handlers", [_Log(world.scheduler)])
    swaps.set(logger, "propagate", False)


class _Log(logging.Handler):
    """The product's log goes to the trace. A traceback in it is a fault of the product's."""

    def __init__(self, scheduler: Scheduler) -> None:
        super().__init__()
        self._scheduler = scheduler

    def emit(self, record: logging.LogRecord) -> None:
        self._scheduler.note(f"logs: {record.getMessage()}")
        if record.exc_info:
            violation = Violation(f"a traceback was logged: {record.getMessage()}")
            violation.__cause__ = record.exc_info[1]
            self._scheduler.fail(violation)


@cache
def _product() -> list[Any]:
    """Its modules, with those that it would import only later."""
    for name in _PACKAGES:
        package = importlib.import_module(f"embedserve.{name}")
        for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            importlib.import_module(found.name)
    return [module for name, module in sys.modules.items() if name.startswith("embedserve.")]
