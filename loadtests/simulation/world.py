"""One run's machine, and what its seed has chosen."""

import asyncio
from collections import Counter
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from random import Random
from typing import Any, Literal, TypeVar
from weakref import WeakKeyDictionary

from embedserve.wire.addresses import Address
from loadtests.simulation.machine.loop import Loop
from loadtests.simulation.machine.scheduler import Clock, Process, Scheduler
from loadtests.simulation.machine.sockets import Network
from loadtests.simulation.machine.volume import Volume
from loadtests.simulation.transports import Port

T = TypeVar("T")

GATEWAY, FOLLOWER = Address("127.0.0.1", 1), Address("127.0.0.1", 2)
TRUE_TIME_S = 1_800_000_000.0  # what a right wall clock says as a run begins


@dataclass(frozen=True)
class Plan:
    """`constants` replace the product's, so that a short run reaches what a long life does."""

    workloads: tuple[str, ...]
    faults: tuple[str, ...]
    shards: int
    fsync: Literal["interval", "always"]
    max_writers: int
    constants: dict[str, float]
    faults_per_s: float
    duration_s: float

    @property
    def has_follower(self) -> bool:
        return "following" in self.workloads


class World:
    def __init__(self, seed: int, plan: Plan) -> None:
        self.plan, self.rng = plan, Random(f"run {seed}")
        self.scheduler = Scheduler(self.rng)
        self.network = Network(self.scheduler, self.count_fault)
        self.volume = Volume(self.scheduler)
        self.ports: dict[int, Port] = {}
        self.clocks: dict[str, Clock] = {}  # by host
        self.loops: list[Loop] = []  # of all processes, dead ones too
        self.tables: WeakKeyDictionary[object, Process] = WeakKeyDictionary()  # the engines'
        self.faults: Counter[str] = Counter()
        self.checks: Counter[str] = Counter()
        self.is_stormy = False  # whether faults are being injected
        self.duplicates_due = 0
        # What the models are told: when the data was last repartitioned, and that pushes which
        # were acknowledged from a given time on may have gone with the power.
        self.repartitioned_s = -1.0
        self.has_started_on_wrong_day = False  # a shard has, which it cannot tell from downtime
        self.on_power_cut: list[Callable[[float], None]] = []
        self.power_cut_s = -1.0  # the latest, of the follower too

    @property
    def now_s(self) -> float:
        return self.scheduler.now_s

    def new_process(self, host: str) -> Loop:
        if host not in self.clocks:
            self.clocks[host] = Clock(TRUE_TIME_S, self.rng.uniform(100, 100_000))
        self.loops.append(Loop(self.scheduler, self.network, Process(host, self.clocks[host])))
        return self.loops[-1]

    async def run_on(self, host: str, work: Coroutine[Any, Any, T]) -> T:
        """Run `work` as a process of its own, which then exits."""
        loop = self.new_process(host)
        task = loop.start(work)
        ended = asyncio.Event()
        task.add_done_callback(lambda _: ended.set())
        try:
            await ended.wait()
        finally:
            self.scheduler.kill(loop.process)
        return task.result()

    def note(self, text: str) -> None:
        self.scheduler.note(text)

    def count_fault(self, text: str) -> None:
        """`text` is its kind, then perhaps a colon and details."""
        self.faults[text.partition(":")[0]] += 1
        self.note(f"FAULT {text}")

    def chance(self, probability: float) -> bool:
        return self.rng.random() < probability

    async def pause(self, mean_s: float) -> None:
        await asyncio.sleep(self.rng.expovariate(1 / mean_s))
