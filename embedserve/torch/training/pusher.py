"""A job's steps on their way to its tables."""

from collections import deque
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from types import TracebackType

from embedserve import Incomplete, Table
from embedserve.client.steps import Place, Step, StepWriter, step_writers
from embedserve.wire.runtime.threads import run


class Pusher:
    """For one set of tables, from `start_step` on. It joins the group with its first step."""

    def __init__(self, tables: Mapping[str, Table], place: Place | None, start_step: int) -> None:
        self._writers = step_writers(tables, place, start_step)
        self._unsent: deque[tuple[StepWriter, Mapping[str, Step]]] = deque()

    def add(self, steps: Mapping[str, Step]) -> None:
        """Take the next step, by table name, to be sent."""
        self._unsent.extend([(writer, steps) for writer in self._writers])

    def send(self) -> None:
        """What a failure leaves unsent goes first next time, which keeps the tables in step."""
        while self._unsent:
            writer, steps = self._unsent[0]
            try:
                run(writer.take_step(steps))
            except Incomplete:  # the writer has taken it
                self._unsent.popleft()
                raise
            self._unsent.popleft()

    def flusher(self, names: Collection[str] | None = None) -> Callable[[], None]:
        """What to call, on any thread, to wait for the steps so far on these tables, or on all."""
        self.send()
        writers = [w for w in self._writers if names is None or set(w.names).intersection(names)]

        def flush() -> None:
            for writer in writers:
                run(writer.flush())

        return flush

    def close(self) -> None:
        """Flush, and leave the group."""
        self.flusher()()
        for writer in self._writers:
            run(writer.close())

    def abandon(self, error: BaseException, traceback: TracebackType | None = None) -> None:
        """Stop without leaving the group, as a writer does whose block is left by `error`."""

        def leave_block(writer: StepWriter) -> None:
            run(writer.__aexit__(type(error), error, traceback))

        with ExitStack() as stack:
            for writer in self._writers:
                stack.callback(leave_block, writer)
