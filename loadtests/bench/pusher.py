"""Another process, which pushes to a table at an even pace."""

import multiprocessing
import time
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection

from embedserve import Client, tune_allocator
from embedserve.core.dtypes import Array, Keys


class Pusher:
    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe

    def start(self, batches: Keys, values: Array, interval_s: float) -> None:
        """Go round `batches` until stopped. Returns once the first is on its way."""
        self._pipe.send((batches, values, interval_s))
        self._pipe.recv()

    def stop(self) -> tuple[int, float]:
        """How many batches were pushed, and in how many seconds."""
        self._pipe.send(None)
        count, seconds = self._pipe.recv()
        return count, seconds


@contextmanager
def pusher(address: str, table: str) -> Iterator[Pusher]:
    context = multiprocessing.get_context("spawn")  # gRPC does not survive a fork
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(address, table, theirs))
    process.start()
    theirs.close()
    try:
        yield Pusher(ours)
    finally:
        process.terminate()
        process.join()


def _serve(address: str, name: str, pipe: Connection) -> None:
    tune_allocator()
    with Client(address) as client, client.table(name).writer() as writer:
        while True:
            batches, values, interval_s = pipe.recv()
            count, start = 0, time.perf_counter()
            while not pipe.poll():
                writer.add(batches[count % len(batches)], values)
                if not count:
                    pipe.send(None)
                count += 1
                time.sleep(max(0, start + count * interval_s - time.perf_counter()))
            writer.flush()
            pipe.recv()
            pipe.send((count, time.perf_counter() - start))
