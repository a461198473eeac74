"""The disk as processes share it: syncs take time, files close at a death, and calls may fail."""

import errno
import os
from collections.abc import Callable
from pathlib import Path

from embedserve.engine.storage.disk import File
from loadtests.simulation.machine import threads
from loadtests.simulation.machine.disk import (
    Node,
    SimulatedDisk,
    SimulatedFile,
    drop_unsynced,
    keep_some,
)
from loadtests.simulation.machine.scheduler import Killed, Process, Scheduler

_MEAN_SYNC_S = 0.002


class Volume(SimulatedDisk):
    """`tripwires` are each called ahead of one of the next changes. They may raise or kill."""

    def __init__(self, scheduler: Scheduler) -> None:
        super().__init__()
        self.tripwires: list[Callable[[str, Path], None]] = []
        self.stalled_until_s = 0.0
        self.open_files: dict[File, Process] = {}
        self.before, self.before_sync = self._before, self._take_time
        self._scheduler = scheduler

    def open(self, path: Path) -> File:
        super().open(path)
        return _OwnedFile(self, path, self.node(path), self._scheduler.current)

    def lose_power(self, folder: Path) -> None:
        """Only for that folder, which stands for one machine's disk."""
        rng, parent = self._scheduler.rng, self.node(folder.parent)
        left = self.after_power_cut(rng.choice([drop_unsynced, keep_some(rng)])).node(folder)
        parent.now[folder.name] = parent.synced[folder.name] = left

    def _before(self, operation: str, path: Path) -> None:
        process = self._scheduler.current
        # The rare changes are those of checkpoints, snapshots and starts.
        chance = 0.02 if path.name.startswith("log") else 0.15
        if process.is_alive and self.tripwires and self._scheduler.rng.random() < chance:
            self.tripwires.pop(0)(operation, path)
        if not process.is_alive:
            raise Killed

    def _take_time(self, path: Path) -> None:
        scheduler = self._scheduler
        if threads.Thread.running:  # a loop syncs only as it starts, and all would wait with it
            stalled_s = max(0, self.stalled_until_s - scheduler.now_s)
            threads.sleep(stalled_s + scheduler.rng.expovariate(1 / _MEAN_SYNC_S))


def io_error(path: Path) -> OSError:
    return OSError(errno.EIO, os.strerror(errno.EIO), str(path))


class _OwnedFile(SimulatedFile):
    def __init__(self, volume: Volume, path: Path, node: Node, process: Process) -> None:
        super().__init__(volume, path, node)
        self._open_files = volume.open_files
        self._open_files[self], process.on_death[self.close] = process, None

    def close(self) -> None:
        super().close()
        if process := self._open_files.pop(self, None):
            del process.on_death[self.close]
