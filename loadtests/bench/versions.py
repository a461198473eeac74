"""Today's code and the released one, each as a server and a client in processes of their own.

One process cannot import both, and today's client gets a process too so that the two are alike.
Requests and answers are pickled through the client's standard input and output.
"""

import asyncio
import gc
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import IO, Any, TypeAlias

import uvloop

from embedserve import tune_allocator
from loadtests.bench.bench import OURS, RELEASED, Bench
from loadtests.bench.turns import Turn
from loadtests.bench.workloads import Deployment
from loadtests.release import TODAY

Workload: TypeAlias = Callable[..., dict[str, Turn]]


class ClientProcess:
    def __init__(self, process: "subprocess.Popen[bytes]") -> None:
        assert process.stdin and process.stdout
        self._requests, self._answers = process.stdin, process.stdout

    def turns(self, workload: Workload, *arguments: object) -> dict[str, Turn]:
        """`workload(deployment, *arguments)` runs over there, and so does each of its turns."""
        numbers = self._ask(workload, arguments)
        return {way: partial(self._ask, number) for way, number in numbers.items()}

    def _ask(self, *request: object) -> Any:
        _send(request, self._requests)
        return pickle.load(self._answers)


Versions: TypeAlias = dict[str, ClientProcess]


@contextmanager
def both_versions(bench: Bench, key_count: int, shards: int = 1) -> Iterator[Versions]:
    with ExitStack() as stack:
        versions = {}
        for name, tree in {OURS: TODAY, RELEASED: bench.release}.items():
            server = stack.enter_context(tree.serve("--in-memory", "--shards", str(shards)))
            command = [*tree.python, "-m", __name__, server.address, str(key_count)]
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            versions[name] = ClientProcess(stack.enter_context(process))
            assert process.stdout
            for pid in (server.process.pid, process.pid, *pickle.load(process.stdout)):
                is_released = bench.release.was_imported_by(pid)
                assert is_released == (name == RELEASED), f"process {pid} runs the wrong version"
        yield versions


def _send(value: object, pipe: IO[bytes]) -> None:
    pickle.dump(value, pipe)
    pipe.flush()


def _serve(address: str, key_count: int) -> None:
    """Sends the shards' process ids, and then answers until its input ends."""
    tune_allocator()
    turns: list[Turn] = []
    with (
        asyncio.Runner(loop_factory=uvloop.new_event_loop) as loop,
        ExitStack() as stack,
        suppress(EOFError),
    ):
        deployment = Deployment(address, key_count, loop, stack)
        _send(deployment.shard_pids, sys.stdout.buffer)
        while True:
            match pickle.load(sys.stdin.buffer):
                case int(number), batches:
                    _send(turns[number](batches), sys.stdout.buffer)
                case workload, arguments:
                    new = workload(deployment, *arguments)
                    _send({way: n for n, way in enumerate(new, len(turns))}, sys.stdout.buffer)
                    turns += new.values()
                    gc.freeze()  # as the benchmark's own process does before a scenario


if __name__ == "__main__":
    _serve(sys.argv[1], int(sys.argv[2]))
