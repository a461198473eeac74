"""The filled servers that scenarios share. Each runs from its first scenario to its last."""

import gc
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager

from loadtests.bench.bench import DIM, Bench
from loadtests.bench.ours import Ours, connected, in_memory
from loadtests.bench.subject import Subject
from loadtests.bench.versions import both_versions
from loadtests.peers.ray_actor import ActorRows, ray_actor
from loadtests.peers.redis_rows import RedisRows
from loadtests.peers.redis_server import redis_server

Scenario = Callable[..., None]


@contextmanager
def _ours(bench: Bench) -> Iterator[Subject[Ours]]:
    with in_memory() as server, connected(server.address, bench.loop) as ours:
        yield Subject(ours, bench.size.keys, DIM)


@contextmanager
def _redis(bench: Bench) -> Iterator[Subject[RedisRows]]:
    with redis_server(bench.folder) as server:
        yield Subject(RedisRows(server, DIM), bench.size.keys, DIM)


@contextmanager
def _actor(bench: Bench) -> Iterator[Subject[ActorRows]]:
    with ray_actor(bench.size.keys, DIM) as rows:
        yield Subject(rows, bench.size.keys, DIM)


_FIXTURES: dict[str, Callable[[Bench], AbstractContextManager[object]]] = {
    "ours": _ours,
    "redis": _redis,
    "actor": _actor,
    "versions": lambda bench: both_versions(bench, bench.size.keys),
}


def run_scenarios(bench: Bench, scenarios: Sequence[Scenario]) -> None:
    """A fixture is stopped early because even an idle server takes processor time."""
    needs = [_FIXTURES.keys() & inspect.signature(each).parameters for each in scenarios]
    started: dict[str, object] = {}
    with ExitStack() as everything:
        stacks = {name: everything.enter_context(ExitStack()) for name in _FIXTURES}
        for number, scenario in enumerate(scenarios):
            for name, start in _FIXTURES.items():
                if name in needs[number] and name not in started:
                    started[name] = stacks[name].enter_context(start(bench))
            gc.freeze()  # or a full collection would walk all of torch in some side's turn
            scenario(bench, **{name: started[name] for name in needs[number]})
            for name in needs[number].difference(*needs[number + 1 :]):
                stacks[name].close()
