"""What an idle server without tables still holds, beyond what it held when it started."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from loadtests.simulation.machine.loop import Loop
from loadtests.simulation.machine.threads import Thread
from loadtests.simulation.server import ROOT, Server
from loadtests.simulation.world import World

_USUAL_FILE = re.compile(
    r"embedserve.manifest|server.lock|generation-\d+/shard-\d+/(lock|manifest|reserve|log|checkpoint).*"
)
_LOG_BYTES = 2_048  # for what a shard may log without tables, such as a jump of its clock


class Census:
    """Make it when the server has just started."""

    def __init__(self, world: World, server: Server) -> None:
        self._world, self._server = world, server
        self._of_shard = self._held_by(server.actors[0].loop)
        self._of_gateway = self._held_by(server.loop)

    def leftovers(self) -> Iterator[str]:
        server = self._server
        growth = math.ceil(len(server.actors) / self._world.plan.shards)  # it has tasks by shard
        allowed = Counter({what: n * growth for what, n in self._of_gateway.items()})
        for what, count in (self._held_by(server.loop) - allowed).items():
            yield f"the gateway has {count} more of: {what}"
        for actor in server.actors:
            held = self._held_by(actor.loop) + _held_in_engine(actor.server.engine)
            for what, count in (held - self._of_shard).items():
                yield f"{actor.loop.process.name} has {count} more of: {what}"
        yield from self._files()

    def _held_by(self, loop: Loop) -> Counter[str]:
        world, process = self._world, loop.process
        held = Counter(f"thread {t.name}" for t in Thread.unfinished if t.process is process)
        held.update(f"task {getattr(task.get_coro(), '__qualname__', '')}" for task in loop.tasks)
        held["open files"] = list(world.volume.open_files.values()).count(process)
        held["tables in memory"] = list(world.tables.values()).count(process)
        # A gateway keeps its connections to the shards.
        servers = [self._server.loop.process, *self._server.shard_processes]
        held["sockets"] = sum(
            each.process is process and (each.peer.process not in servers or each.is_silenced)
            for each in world.network.sockets.values()
        )
        for port in world.ports.values():
            if port.loop is loop:
                held["bytes in flight"] = abs(port.context.memory.used)
                held["unanswered requests"] = abs(port.context.metrics.unanswered)
                held["calls"] = abs(port.context.calls.used - len(port.context.streams))
        return held

    def _files(self) -> Iterator[str]:
        files = self._world.volume.files(ROOT)
        paths = {str(path.relative_to(ROOT)): len(content) for path, content in files.items()}
        logs = {path: size for path, size in paths.items() if "/log" in path}
        yield from (f"{size} bytes in {path}" for path, size in logs.items() if size > _LOG_BYTES)
        yield from (f"the file {path}" for path in paths if not _USUAL_FILE.fullmatch(path))
        yield from (f"snapshots/{name}" for name in self._world.volume.names(ROOT / "snapshots"))
        if len({path.partition("/")[0] for path in paths if path.startswith("generation")}) > 1:
            yield "an earlier generation of shards"
        checkpoints = Counter(path.rpartition("/")[0] for path in paths if "checkpoint" in path)
        yield from (f"{n} checkpoints in {folder}" for folder, n in checkpoints.items() if n > 1)


def _held_in_engine(engine: Any) -> Counter[str]:
    return Counter(
        {
            "open scans": len(engine.scans),
            "groups": len(engine.store.groups),
            "bytes that wait for a group": abs(engine.sequencer.waiting.size_bytes),
        }
    )
