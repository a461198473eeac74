"""What the log costs a push, beside the disk's own rate and Redis with its append log."""

import os
import sys
import time
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import psutil

from embedserve.cluster.local import LocalServer
from embedserve.core.dtypes import Array, Keys
from embedserve.core.limits import MIB
from embedserve.engine.storage.disk import REAL_DISK
from loadtests.bench.bench import DIM, OURS, REDIS, ROWS, Bench
from loadtests.bench.ours import Ours, connected
from loadtests.bench.scenarios.bulk import PUSH, redis_pushes
from loadtests.bench.subject import Subject
from loadtests.bench.turns import Turn, shortened, timed
from loadtests.peers.redis_rows import RedisRows

_ALWAYS, _MEMORY, _DISK = "--fsync always", "--in-memory", "disk"
_QUIET_S = 0.05


def logged(bench: Bench, ours: Subject[Ours], redis: Subject[RedisRows]) -> None:
    append = partial(_append, bench.folder / "plain", ours.reference.values(ROWS))
    with ExitStack() as stack:
        turns = {
            OURS: _logged_pushes(bench, stack, "interval"),
            _ALWAYS: _logged_pushes(bench, stack, "always"),
            _MEMORY: ours.pushing(ours.store.add_all),
            f"{_DISK}, a sync in 16 batches": shortened(partial(append, 16), 2),
            f"{_DISK}, one sync": shortened(partial(append, sys.maxsize), 2),
            f"{_DISK}, a sync a batch": shortened(partial(append, 1), 2),
            **redis_pushes(redis, shorter=64, name=f"{REDIS} with appendonly"),
        }
        stack.enter_context(redis.store.server.append_log())
        turns = {side: partial(_on_a_clean_disk, turn) for side, turn in turns.items()}
        # Long enough that each distribution logs twice the table, which brings on a checkpoint.
        pushes = bench.compare(f"logged {PUSH}", turns, length=4, rounds=bench.size.long_rounds)
    for keys, rounds in pushes.rounds.items():
        slower = max(_MEMORY, _DISK, key=rounds.median_s)
        what = f"{pushes.title}, {keys}: speed of {OURS} over {slower}"
        bench.report.at_least(what, rounds.speedup(OURS, slower), 0.7)
        # A checkpoint falls in few of the rounds, so a median leaves it out.
        in_all = sum(rounds.of(slower)) / sum(rounds.of(OURS))
        bench.report.at_least(f"{what}, all rounds together", in_all, 0.7)


def _logged_pushes(bench: Bench, stack: ExitStack, fsync: str) -> Turn:
    """A turn lasts until all that it caused is on the disk, a checkpoint included."""
    flags = ("--shards", "1", "--fsync", fsync, "--data-dir", bench.folder / fsync)
    server = stack.enter_context(LocalServer(*flags))
    store = stack.enter_context(connected(server.address, bench.loop))
    ours, shard = Subject(store, bench.size.keys, DIM), store.client.status().shards[0]
    settle = partial(_seconds_to_settle, psutil.Process(shard.pid))
    settle()

    def turn(batches: Keys) -> float:
        seconds = timed(store.add_all, batches, ours.reference.values(ROWS)) + settle()
        ours.check_pushed(batches)
        return seconds / len(batches)

    return turn


def _seconds_to_settle(shard: psutil.Process) -> float:
    start = time.perf_counter()
    while True:
        written = shard.io_counters().write_chars
        os.sync()
        seconds = time.perf_counter() - start
        time.sleep(_QUIET_S)
        if shard.io_counters().write_chars - written < MIB:
            return seconds


def _append(path: Path, values: Array, batches_per_sync: int, batches: Keys) -> float:
    """With the log's own calls to the system, and nothing else."""
    size_bytes = batches[0].nbytes + values.nbytes
    with closing(REAL_DISK.create(path)) as file:
        start = time.perf_counter()
        for done, keys in enumerate(batches, 1):
            file.write((done - 1) * size_bytes, [keys, values], size_bytes)
            if done % batches_per_sync == 0 or done == len(batches):
                file.sync()
        seconds = time.perf_counter() - start
    if path.stat().st_size != batches.nbytes + len(batches) * values.nbytes:
        raise OSError(f"{path} was not written whole")
    path.unlink()
    return seconds / len(batches)


def _on_a_clean_disk(turn: Turn, batches: Keys) -> float:
    os.sync()  # or what the last side left unwritten would slow this one down
    return turn(batches)
