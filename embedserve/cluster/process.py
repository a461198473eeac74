"""The gateway's handle on one actor. Its calls fail once the actor's heartbeat stops."""

import asyncio
import logging
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import ActorUnavailableError, ObjectStoreFullError, RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from embedserve.cluster.actor import HEARTBEAT_GROUP, ShardActor
from embedserve.cluster.devices import DeviceChoice
from embedserve.core.errors import Error, Internal, Unavailable

# Loading torch or flushing the log can hold up all threads for longer than any request does.
LONG_SILENCE_S = 60.0
# A shard can keep a core busy. It claims less, so that there is room for it when its node dies.
_CPUS = 0.25
_BEAT_S = 1.0
_GONE = "has gone"
_ACTOR = ray.remote(concurrency_groups={HEARTBEAT_GROUP: 1})(ShardActor)  # type: ignore[call-overload]
_log = logging.getLogger(__name__)


class Process:
    """An actor on `node`, or on any node. It is killed after `silence_limit_s` without a beat.

    No call has a deadline of its own, since a snapshot may rightly take minutes.
    """

    def __init__(self, device: DeviceChoice, node: str | None = None) -> None:
        self.name = "a spare process"
        self.node: str | None = None  # known from its first heartbeat
        self.silence_limit_s = LONG_SILENCE_S
        self.ending: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._actor = _ACTOR.options(
            num_cpus=_CPUS,
            resources={"NPU": 1} if device.npu_count else None,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node, False) if node else "SPREAD",
        ).remote(device)
        self._watching = asyncio.create_task(self._watch())

    async def ask(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call a method of `ShardActor`. Raises `Unavailable` if the process ends first."""
        if not self.ending.done():
            call = asyncio.ensure_future(self._call(method, *args, **kwargs))
            try:
                await asyncio.wait([call, self.ending], return_when=asyncio.FIRST_COMPLETED)
                if call.done():
                    return call.result()
            finally:
                call.cancel()
        raise Unavailable(f"{self.name} {self.ending.result()}")

    def end(self, how: str) -> None:
        """Fail its calls, and have Ray kill it. Their errors read "{name} {how}"."""
        if not self.ending.done():
            self.ending.set_result(how)

    async def _call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        try:
            answer = await getattr(self._actor, method).remote(*args, **kwargs)
        except RayTaskError as fault:
            _log.error("%s failed: %s", self.name, fault)
            raise Internal(f"{self.name} failed: {fault.cause!r}") from None
        except RayError as fault:
            # These two are temporary.
            if not isinstance(fault, ActorUnavailableError | ObjectStoreFullError):
                self.end(_GONE)
            raise Unavailable(f"{self.name} {_GONE}") from None
        if isinstance(answer, Error):
            raise answer
        return answer

    async def _watch(self) -> None:
        await self._beat()  # it may wait long for a node with room
        # Counted in beats and not by the clock, so that a pause of the gateway kills no shard.
        silent_s = 0.0
        beat = asyncio.create_task(self._beat())
        while not self.ending.done():
            await asyncio.sleep(_BEAT_S)
            if beat.done():
                silent_s, beat = 0.0, asyncio.create_task(self._beat())
            elif (silent_s := silent_s + _BEAT_S) >= self.silence_limit_s:
                self.end(f"was ended, after {silent_s:g} s without a heartbeat")
        await asyncio.to_thread(ray.kill, self._actor)

    async def _beat(self) -> None:
        """Returns once it has answered, or ended."""
        while not self.ending.done():
            with suppress(Error):
                self.node = await self.ask("heartbeat")
                return
            await asyncio.sleep(_BEAT_S)
