"""The faults, and the storm that injects them. To add one, give `Storm` a method and a weight."""

import asyncio
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path

from loadtests.simulation.machine.scheduler import Process
from loadtests.simulation.machine.sockets import Fate
from loadtests.simulation.machine.volume import io_error
from loadtests.simulation.server import Server
from loadtests.simulation.world import TRUE_TIME_S, World

# How often each comes, beside the others.
WEIGHTS = {
    "delay": 6,
    "drop": 1,
    "cut": 6,
    "outlive": 6,
    "duplicate": 6,
    "partition": 1,
    "kill_shard": 2,
    "crash_at_disk": 1.5,
    "freeze": 1.5,
    "kill_server": 0.4,
    "stop_server": 0.4,
    "repartition": 0.6,
    "power_cut": 0.6,
    "fill_disk": 1,
    "disk_error": 1.5,
    "stall_disk": 1,
    "skew_clock": 2,
    "jump_clock": 2,
}
OF_CALLERS = ("cancel", "kill_client")  # which the workloads inject themselves

_HOUR_S = 3_600
_LOSABLE_S = 1.0  # what `--fsync interval` may lose
_RECOVERY_S = 10.0  # after which a troubled disk has been caught up with


class Storm:
    """`servers` are the primary, and perhaps its follower."""

    def __init__(self, world: World, servers: list[Server]) -> None:
        self._world, self._servers, self._rng = world, servers, world.rng
        self._scheduler = world.scheduler
        self._mended_s = 0.0  # when the last fault so far ends
        # The latest stretch of time in which a log may have gone unsynced.
        self._troubled_from_s = self._troubled_until_s = -math.inf

    async def rage(self) -> None:
        """Inject faults for the plan's duration, and then mend all."""
        world, plan = self._world, self._world.plan
        kinds = [kind for kind in plan.faults if kind in WEIGHTS]
        until_s = world.now_s + plan.duration_s
        while world.now_s < until_s:
            await world.pause(1 / plan.faults_per_s)
            for kind in self._rng.choices(kinds, [WEIGHTS[each] for each in kinds]):
                getattr(self, kind)()
        world.is_stormy, world.duplicates_due = False, 0
        world.network.fates.clear()
        world.volume.tripwires.clear()
        await asyncio.sleep(self._mended_s - world.now_s)
        world.note("the faults have stopped")

    # The network.

    def delay(self) -> None:
        self._doom("delay")

    def drop(self) -> None:
        self._doom("drop")

    def cut(self) -> None:
        self._doom("cut")

    def outlive(self) -> None:
        self._doom("outlive")

    def duplicate(self) -> None:
        self._world.duplicates_due += 1

    def partition(self) -> None:
        one, other = self._server_process().name, self._any_host()
        if one != other:
            span_s = self._for_a_while(f"partition: {one} from {other}", lambda: None)
            self._world.network.parted_until_s[frozenset((one, other))] = self._world.now_s + span_s

    # Processes.

    def kill_shard(self) -> None:
        if shards := self._any_server().shard_processes:
            self._kill(self._rng.choice(shards), "kill_shard")

    def crash_at_disk(self) -> None:
        def crash(operation: str, path: Path) -> None:
            self._kill(self._scheduler.current, f"crash_at_disk: before {operation} {path}")

        self._world.volume.tripwires.append(crash)

    def freeze(self) -> None:
        process = self._server_process()
        if not process.is_frozen:
            process.is_frozen = True
            thaw = partial(self._scheduler.thaw, process)
            self._trouble(self._for_a_while(f"freeze: {process.name}", thaw))

    def kill_server(self) -> None:
        self._kill(self._any_server().loop.process, "kill_server")

    def stop_server(self) -> None:
        self._world.count_fault("stop_server")
        self._any_server().stop()

    def repartition(self) -> None:
        server = self._any_server()
        server.shard_count = self._rng.choice([n for n in (1, 2, 3, 4) if n != server.shard_count])
        self._world.count_fault(f"repartition: to {server.shard_count} shards")
        self._trouble()
        self._rng.choice([server.stop, server.kill])()

    def power_cut(self) -> None:
        world, lost_from_s = self._world, math.inf
        if world.plan.fsync == "interval":
            self._trouble()
            lost_from_s = self._troubled_from_s - _LOSABLE_S
        struck = self._rng.sample(self._servers, self._rng.randint(1, len(self._servers)))
        world.count_fault(f"power_cut: {', '.join(server.root.name for server in struck)}")
        world.power_cut_s = world.now_s
        for server in struck:
            server.kill()
            world.volume.lose_power(server.root)
        for tell in world.on_power_cut if self._servers[0] in struck else ():
            tell(lost_from_s)

    # The disk.

    def fill_disk(self) -> None:
        volume = self._world.volume
        if volume.capacity_bytes is None:
            volume.capacity_bytes = volume.used_bytes() + self._rng.choice([0, 1_000, 50_000])
            free = partial(setattr, volume, "capacity_bytes", None)
            self._trouble(self._for_a_while("fill_disk", free))

    def disk_error(self) -> None:
        def refuse(operation: str, path: Path) -> None:
            self._world.count_fault(f"disk_error: {operation} {path}")
            self._trouble()
            raise io_error(path)

        self._world.volume.tripwires.append(refuse)

    def stall_disk(self) -> None:
        span_s = self._for_a_while("stall_disk", lambda: None)
        self._world.volume.stalled_until_s = self._world.now_s + span_s
        self._trouble(span_s)

    # Clocks.

    def skew_clock(self) -> None:
        """For good, by as much as a wrong time zone does."""
        host = self._any_host()
        skew_s = self._rng.choice([1, 100, 8 * _HOUR_S]) * self._rng.uniform(-1, 1)
        self._world.count_fault(f"skew_clock: {host} by {skew_s:.1f} s")
        self._world.clocks[host].set(TRUE_TIME_S + skew_s)

    def jump_clock(self) -> None:
        """By two days, and back."""
        process, jump_s = self._server_process(), self._rng.choice([-48, 48]) * _HOUR_S
        process.clock.set(TRUE_TIME_S + jump_s)
        set_right = partial(process.clock.set, TRUE_TIME_S)
        self._for_a_while(f"jump_clock: {process.name} by {jump_s} s", set_right)

    def _doom(self, fate: Fate) -> None:
        self._world.network.fates.append(fate)

    def _kill(self, process: Process, fault: str) -> None:
        self._world.count_fault(f"{fault}: {process.name}")
        self._trouble()
        self._scheduler.kill(process)

    def _any_server(self) -> Server:
        return self._rng.choice(self._servers)

    def _server_process(self) -> Process:
        server = self._any_server()
        return self._rng.choice([server.loop.process, *server.shard_processes])

    def _any_host(self) -> str:
        """Of a client or of the server."""
        living = {loop.process.name for loop in self._world.loops if loop.process.is_alive}
        return self._rng.choice(sorted(living - {"director", "proxy"} | {"gateway"}))

    def _for_a_while(self, fault: str, mend: Callable[[], object]) -> float:
        """Returns how long it is until `mend`. A few faults outlast a connection's patience."""
        span_s = self._rng.uniform(20, 25) if self._world.chance(0.02) else self._rng.expovariate(2)
        self._world.count_fault(f"{fault}: for {span_s:.3f} s")
        self._scheduler.after(span_s, mend)
        self._mended_s = max(self._mended_s, self._world.now_s + span_s)
        return span_s

    def _trouble(self, span_s: float = 0) -> None:
        now_s = self._world.now_s
        if now_s > self._troubled_until_s:
            self._troubled_from_s = now_s
        self._troubled_until_s = max(self._troubled_until_s, now_s + span_s + _RECOVERY_S)
