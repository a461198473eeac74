"""A shard as a Ray actor, and the proxy through which the gateway controls it."""

import asyncio
import gc
import logging
import os
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import ray
from ray.exceptions import RayError, RayTaskError

from embedserve.cluster.devices import DeviceChoice
from embedserve.core.allocator import tune_allocator
from embedserve.core.errors import Error, FailedPrecondition, Internal, Unavailable
from embedserve.server.shard.control import ShardSettings

if TYPE_CHECKING:
    from embedserve.server.shard.server import ShardServer

# A shard can keep a core busy. It claims less, so that there is room for it when its node dies.
_CPUS = 0.25
_MAX_UNREAD_EVENTS = 1_000
_HALT_POLL_S = 0.1
_log = logging.getLogger(__name__)


class Event(NamedTuple):
    level: int
    text: str


class ShardActor:
    """Starts empty, also when Ray restarts it. It returns errors, which Ray would wrap."""

    def __init__(self, settings: ShardSettings, device: DeviceChoice) -> None:
        self._settings, self._device = settings, device
        self._shard: ShardServer | None = None
        self._events: asyncio.Queue[Event] = asyncio.Queue(_MAX_UNREAD_EVENTS)

    async def start(self) -> Error | None:
        if self._shard:
            return None
        # Where torch_npu is installed without CANN, loading it along with torch would fail.
        os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
        tune_allocator()
        logging.getLogger("embedserve").handlers = [_Forwarder(self._events)]
        gc.disable()  # collections would walk torch and Numba over and over as they load
        try:
            return await self._start()
        finally:
            gc.freeze()  # and each full collection after that would stall requests
            gc.enable()

    async def _start(self) -> Error | None:
        try:
            device = self._device.open()
        except Exception as fault:
            return FailedPrecondition(f"cannot open the {self._device.name}: {fault}")
        import torch

        from embedserve.server.shard.server import ShardServer

        torch.set_num_threads(1)  # a shard is one core's work; more cores take more shards
        try:
            self._shard = await ShardServer.start(
                self._settings, device, ray.util.get_node_ip_address()
            )
        except Error as error:
            return error
        self._watch = asyncio.create_task(self._exit_once_halted(self._shard))
        return None

    async def _exit_once_halted(self, shard: "ShardServer") -> None:
        """Ray then starts a new run, which takes the lock and recovers from the disk."""
        while not (why := shard.halted):  # noqa: ASYNC110
            await asyncio.sleep(_HALT_POLL_S)
        _log.error("restarting: %s", why)
        await asyncio.sleep(_HALT_POLL_S)  # for that line to reach the gateway
        os._exit(1)

    async def call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        if self._shard is None:
            return Unavailable(f"shard {self._settings.engine.shard} is restarting")
        try:
            return await getattr(self._shard, method)(*args, **kwargs)
        except Error as error:
            return error

    async def next_event(self) -> Event | Error:
        """Waits for a line of the shard's log. A caller also learns of its death this way."""
        if self._shard is None:
            return Unavailable("it has been restarted")
        return await self._events.get()


class RemoteShard:
    """Has the methods of `ShardControl`, and `start` and `next_event`."""

    def __init__(self, settings: ShardSettings, device: DeviceChoice) -> None:
        self._id = settings.engine.shard
        self._actor: Any = (
            ray.remote(ShardActor)
            .options(
                num_cpus=_CPUS,
                resources={"NPU": 1} if device.npu_count else None,
                scheduling_strategy="SPREAD",
                max_restarts=-1,
            )
            .remote(settings, device)
        )

    async def start(self) -> None:
        await self._ask(self._actor.start)

    async def next_event(self) -> Event:
        event: Event = await self._ask(self._actor.next_event)
        return event

    def __getattr__(self, method: str) -> Callable[..., Awaitable[Any]]:
        return partial(self._ask, self._actor.call, method)

    async def _ask(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            answer = await method.remote(*args, **kwargs)
        except RayTaskError as fault:
            _log.error("shard %d failed: %s", self._id, fault)
            raise Internal(f"shard {self._id} failed: {fault.cause!r}") from None
        except RayError:
            raise Unavailable(f"the process of shard {self._id} has gone") from None
        if isinstance(answer, Error):
            raise answer
        return answer


class _Forwarder(logging.Handler):
    """Ray's own forwarding would bring all of Ray's noise with it."""

    def __init__(self, events: asyncio.Queue[Event]) -> None:
        super().__init__()
        self._events, self._loop = events, asyncio.get_running_loop()
        logging.getLogger("embedserve").setLevel(logging.INFO)

    def emit(self, record: logging.LogRecord) -> None:
        self._loop.call_soon_threadsafe(self._offer, Event(record.levelno, self.format(record)))

    def _offer(self, event: Event) -> None:
        with suppress(asyncio.QueueFull):
            self._events.put_nowait(event)
