"""`embedserve serve` on the simulated machine, under a service manager that starts it again."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any

from embedserve.core.errors import DataLoss, Error, Internal
from embedserve.engine.device.cpu import CpuDevice
from embedserve.engine.settings import EngineSettings
from embedserve.engine.storage.data_directory import DataDirectory
from embedserve.server.config import Config
from embedserve.server.gateway.gateway import Gateway
from embedserve.server.gateway.registry import ShardEntry
from embedserve.server.rpc.access import Access
from embedserve.server.shard.control import ShardSettings
from embedserve.server.shard.server import ShardServer
from embedserve.wire.addresses import Address
from embedserve.wire.credentials import Credentials
from loadtests.simulation.machine.loop import Loop
from loadtests.simulation.machine.scheduler import Process
from loadtests.simulation.transports import Actor
from loadtests.simulation.world import FOLLOWER, GATEWAY, TRUE_TIME_S, World

ROOT, FOLLOWER_ROOT = Path("/volume/data"), Path("/volume/copy")

_MEAN_START_S = 0.2
_POLL_S = 0.1


class Server:
    """The next start has `shard_count` shards. The shards die with the gateway."""

    loop: Loop

    def __init__(self, world: World, *, follows: bool = False) -> None:
        self.root, self._follows = FOLLOWER_ROOT if follows else ROOT, follows
        self._prefix, self._restarts = "follower-" * follows, True
        self.shard_count = self._stored_shard_count = world.plan.shards
        self.actors: list[Actor] = []
        self.gateway: Gateway | None = None
        self._world, self._device = world, CpuDevice()
        self._start()

    @property
    def shard_processes(self) -> list[Process]:
        return [actor.loop.process for actor in self.actors if actor.loop.process.is_alive]

    @property
    def is_up(self) -> bool:
        return bool(self.gateway and self.gateway.coordinator.shards.all_up)

    def kill(self) -> None:
        self._world.scheduler.kill(self.loop.process)

    def stop(self) -> None:
        """As SIGTERM does."""
        self._stopping.set()

    def retire(self) -> None:
        self._restarts = False
        self.kill()

    def _start(self) -> None:
        self.loop, self._stopping = (
            self._world.new_process(f"{self._prefix}gateway"),
            asyncio.Event(),
        )
        self.loop.process.on_death[self._on_exit] = None
        self.loop.start(self._serve())

    def _on_exit(self) -> None:
        for process in self.shard_processes:
            self._world.scheduler.kill(process)
        self.gateway, self.actors = None, []
        if self._restarts:
            self._world.scheduler.after(0, self._start)

    async def _serve(self) -> None:
        await self._world.pause(_MEAN_START_S)
        try:
            directory = await self._open_directory()
            gateway = await self._open_gateway(directory)
            await self._work_until_stopped(gateway)
            await gateway.stop()
            await asyncio.gather(*(actor.stop() for actor in self.actors), return_exceptions=True)
        except Error as error:
            self._tolerate(error, "the server exits")
        self.kill()

    async def _open_directory(self) -> DataDirectory:
        world, count = self._world, self.shard_count
        if count != self._stored_shard_count:
            self._stored_shard_count = 0  # unknown, if this is cut short
            self._note_clock()
        directory = await asyncio.to_thread(DataDirectory.open, self.root, count, count)
        if count != self._stored_shard_count:
            self._note_clock()
            self._stored_shard_count = count
            if not self._follows:
                world.repartitioned_s = world.now_s
        return directory

    async def _open_gateway(self, directory: DataDirectory) -> Gateway:
        plan, count = self._world.plan, directory.shard_count
        listen, follow = (FOLLOWER, GATEWAY) if self._follows else (GATEWAY, None)
        config, access = (
            Config(listen=listen, follow=follow, max_writers=plan.max_writers),
            Access(),
        )
        self.actors = [Actor(self._world.network, shard) for shard in range(count)]
        controls: Any = self.actors
        gateway = Gateway(config, controls, directory, access, Credentials())
        starts = []
        for shard, actor in enumerate(self.actors):
            engine = EngineSettings(
                shard,
                count,
                self.root,
                directory.run,
                plan.fsync,
                config.limits,
                primary=str(follow or ""),
            )
            settings = ShardSettings(engine, Address(GATEWAY.host, 0), access=access)
            starts.append(partial(actor.ask, partial(self._start_shard, actor, settings)))
            self._spawn(actor, shard)
        await gateway.start()
        for start, entry in zip(starts, gateway.coordinator.shards, strict=True):
            await start()
            await gateway.coordinator.admit(entry)
        for start, entry in zip(starts, gateway.coordinator.shards, strict=True):
            self.loop.start(self._supervise(gateway, entry, start))
        return gateway

    async def _work_until_stopped(self, gateway: Gateway) -> None:
        """A stop does not wait for a follower to be ready, since no shard is restarted after it."""
        readying = asyncio.create_task(gateway.declare_ready())
        stopping = asyncio.create_task(self._stopping.wait())
        await asyncio.wait([readying, stopping], return_when=asyncio.FIRST_COMPLETED)
        if not readying.cancel():
            readying.result()
            self.gateway = gateway
            self._world.note(f"serves with {len(self.actors)} shards")
        await stopping

    def _spawn(self, actor: Actor, shard: int) -> None:
        """A new process for the shard, and another after each death."""
        world, gateway = self._world, self.loop.process

        def on_death() -> None:
            actor.server = None
            world.scheduler.after(0.001, actor.lost_touch.set, gateway)
            world.scheduler.after(0.002, partial(self._spawn, actor, shard), gateway)

        actor.loop = world.new_process(f"{self._prefix}shard-{shard}")
        actor.loop.process.on_death[on_death] = None

    async def _start_shard(self, actor: Actor, settings: ShardSettings) -> None:
        if actor.server is None:
            await self._world.pause(_MEAN_START_S)
        if actor.server is None:
            self._note_clock()
            actor.server = await ShardServer.start(settings, self._device, GATEWAY.host)
            actor.loop.start(self._exit_once_halted(actor.server))

    async def _exit_once_halted(self, shard: ShardServer) -> None:
        while not shard.halted:  # noqa: ASYNC110
            await asyncio.sleep(5 * _POLL_S)
        self._world.note(f"exits: {shard.halted}")
        self._world.scheduler.kill(self._world.scheduler.current)

    async def _supervise(
        self, gateway: Gateway, entry: ShardEntry, start: Callable[[], Awaitable[None]]
    ) -> None:
        lost_touch, coordinator = self.actors[entry.id].lost_touch, gateway.coordinator
        while await lost_touch.wait() and not self._stopping.is_set():
            lost_touch.clear()
            coordinator.shards.mark_down(entry, "its process has gone")
            await asyncio.sleep(_POLL_S)
            try:
                await start()
                await coordinator.admit(entry)
                self._world.note(f"shard {entry.id} is back")
            except Error as error:
                self._tolerate(error, f"shard {entry.id} stays down")
                lost_touch.set()

    def _note_clock(self) -> None:
        error_s = self._world.scheduler.current.clock.wall_s - TRUE_TIME_S
        self._world.has_started_on_wrong_day |= abs(error_s) > 86_400 and not self._follows

    def _tolerate(self, error: Error, outcome: str) -> None:
        """A start may fail while the disk does, but never find the data damaged."""
        if isinstance(error, DataLoss | Internal):
            raise error
        self._world.note(f"{outcome}: {error!r}")
