"""A shard's process, as a Ray actor."""

import asyncio
import gc
import logging
import os
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

import ray

from embedserve.cluster.devices import DeviceChoice
from embedserve.core.allocator import tune_allocator
from embedserve.core.errors import Error, FailedPrecondition, Unavailable
from embedserve.server.rpc.descriptors import raise_open_file_limit
from embedserve.server.shard.control import ShardSettings

if TYPE_CHECKING:
    from embedserve.engine.device.interface import Device
    from embedserve.server.shard.server import ShardServer

# Ray gives this group of methods a thread of its own, so they answer while a start holds the loop.
HEARTBEAT_GROUP = "heartbeat"
_MAX_UNREAD_EVENTS = 1_000
_HALT_POLL_S, _LAST_WORDS_S = 0.1, 5.0
_BUSY_SAMPLE_S, _BUSY_SHARE = 0.25, 0.25
_log = logging.getLogger(__name__)


class Event(NamedTuple):
    level: int
    text: str


class ShardActor:
    """A process that becomes a shard at `start`. It returns errors, since Ray wraps raised ones."""

    def __init__(self, choice: DeviceChoice) -> None:
        self._choice = choice
        self._device: Device | None = None
        self._shard: ShardServer | None = None
        self._events: asyncio.Queue[Event] = asyncio.Queue(_MAX_UNREAD_EVENTS)
        self._all_read = asyncio.Event()

    async def warm_up(self) -> Error | None:
        """Do the part of a start that is the same for every shard."""
        if self._device:
            return None
        # Where torch_npu is installed without CANN, loading it along with torch would fail.
        os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
        tune_allocator()
        logging.getLogger("embedserve").handlers = [_Forwarder(self._events)]
        gc.disable()  # collections would walk torch and Numba over and over as they load
        try:
            self._device = _warm_device(self._choice)
        except Error as error:
            return error
        finally:
            gc.freeze()  # and each full collection after that would stall requests
            gc.enable()
        return None

    async def start(self, settings: ShardSettings) -> Error | None:
        if self._shard:
            return None
        if error := await self.warm_up():
            return error
        from embedserve.server.shard.server import ShardServer

        assert self._device
        raise_open_file_limit(settings.engine.limits.max_streams)
        self._loop = asyncio.get_running_loop()
        try:
            self._shard = await ShardServer.start(
                settings, self._device, ray.util.get_node_ip_address()
            )
        except Error as error:
            return error
        gc.freeze()
        self._watch = asyncio.create_task(self._exit_once_halted(self._shard))
        return None

    @ray.method(concurrency_group=HEARTBEAT_GROUP)
    async def heartbeat(self) -> str:
        """Gives its node's id. A shard answers only when it could also answer a lookup."""
        if self._shard:
            turn = asyncio.run_coroutine_threadsafe(_await_responsive(self._shard), self._loop)
            await asyncio.wrap_future(turn)
        return ray.get_runtime_context().get_node_id()

    async def call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        if self._shard is None:
            return Unavailable("a shard is restarting")
        try:
            return await getattr(self._shard, method)(*args, **kwargs)
        except Error as error:
            return error

    async def next_event(self) -> Event:
        """Waits for a line of the shard's log. A caller also learns of its death this way."""
        if self._events.empty():
            self._all_read.set()
        return await self._events.get()

    async def _exit_once_halted(self, shard: "ShardServer") -> None:
        """Another process then takes the lock, and recovers from the disk."""
        while not (why := shard.halted):  # noqa: ASYNC110
            await asyncio.sleep(_HALT_POLL_S)
        _log.error("restarting: %s", why)
        await asyncio.sleep(0)  # for that line to be queued
        self._all_read.clear()
        with suppress(TimeoutError):  # the gateway has the line once it asks for the next
            await asyncio.wait_for(self._all_read.wait(), _LAST_WORDS_S)
        os._exit(1)


def _warm_device(choice: DeviceChoice) -> "Device":
    try:
        device = choice.open()
    except Exception as fault:
        raise FailedPrecondition(f"cannot open the {choice.name}: {fault}") from None
    import torch

    import embedserve.server.shard.server  # noqa: F401
    from embedserve.engine.warm_up import warm_up

    torch.set_num_threads(1)  # a shard is one core's work; more cores take more shards
    warm_up(device)
    return device


async def _await_responsive(shard: "ShardServer") -> None:
    """Return once the shard's lock is free, or its holder is seen to be using the CPU."""
    lock = shard.engine.lock
    while not lock.acquire(blocking=False):  # to block would stop the event loop
        before_s = time.process_time()
        await asyncio.sleep(_BUSY_SAMPLE_S)
        if time.process_time() - before_s > _BUSY_SHARE * _BUSY_SAMPLE_S:
            return
    lock.release()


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
