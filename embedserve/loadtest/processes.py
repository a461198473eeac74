"""Generators in several processes, since the threads of one share a core."""

import multiprocessing
import signal
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection, wait
from typing import Any

from embedserve import Error, Internal, tune_allocator
from embedserve.loadtest.generator import Generator, Sent
from embedserve.loadtest.scratch import Advance
from embedserve.loadtest.servers import Connect
from embedserve.loadtest.settings import Settings
from embedserve.loadtest.workloads import LoadedTable


class Generators:
    """Like one `Generator`. After each trial, `tables` know of all that was pushed."""

    def __init__(self, pipes: Sequence[Connection], tables: Sequence[LoadedTable]) -> None:
        self._pipes, self._tables = pipes, tables

    def send(self, duration_s: float, rate: float | None, advance: Advance) -> list[Sent]:
        answers = self.ask((duration_s, rate), advance)
        for index, table in enumerate(self._tables):
            table.traffic.times_added[:] = sum(times_added[index] for _, times_added in answers)
        return [sent for sent, _ in answers]

    def ask(self, question: object, advance: Advance) -> list[Any]:
        """Every process's answer. Before it, each may tell its progress any number of times."""
        answers: dict[object, Any] = {}
        try:
            for pipe in self._pipes:
                pipe.send(question)
            while waiting := [pipe for pipe in self._pipes if pipe not in answers]:
                ready = wait(waiting)
                for pipe in (pipe for pipe in waiting if pipe in ready):
                    news = pipe.recv()
                    if isinstance(news, Error):
                        raise news
                    if not isinstance(news, float):
                        answers[pipe] = news
                    elif pipe is self._pipes[0]:
                        advance(news)
        except (EOFError, ConnectionError):
            raise Internal("a process of the load generator has died") from None
        return list(answers.values())


@contextmanager
def in_processes(
    settings: Settings, tables: Sequence[LoadedTable], connect: Connect
) -> Iterator[Generators]:
    context = multiprocessing.get_context("spawn")  # a client's connections do not survive a fork
    with ExitStack() as stack:
        pipes = []
        for number in range(settings.processes):
            ours, theirs = context.Pipe()
            process = context.Process(target=_generate, args=(theirs, number), daemon=True)
            with theirs:
                process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
            pipes.append(stack.enter_context(ours))
        generators = Generators(pipes, tables)
        generators.ask((settings, tables, connect), lambda _: None)
        yield generators


def _generate(pipe: Connection, number: int) -> None:
    """Runs until it is killed, or until it finds that its parent has gone."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent gets Ctrl-C too, and tidies up
    tune_allocator()
    with suppress(EOFError, ConnectionError):
        settings, tables, connect = pipe.recv()
        try:
            followers = [connect(address) for address in settings.followers]
            generator = Generator(settings, tables, connect(None), followers, number)
            pipe.send(None)
            while True:
                duration_s, rate = pipe.recv()
                (sent,) = generator.send(duration_s, rate, pipe.send)
                pipe.send((sent, [table.traffic.times_added for table in tables]))
        except Error as error:
            pipe.send(error)
