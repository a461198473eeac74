"""A job's steps on their way to its tables."""

from collections import deque
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from types import TracebackType

from embedserve import FailedPrecondition, Incomplete
from embedserve.client.forks import check_not_forked
from embedserve.client.steps import Place, Step, StepWriter, step_writers
from embedserve.torch.training.trained import TrainedTable
from embedserve.wire.runtime.threads import run


class Pusher:
    """It opens its writers, and joins the group, with its first step: until then, tables may be
    added to `trained`, or restored."""

    def __init__(
        self, trained: Mapping[str, TrainedTable], place: Place | None, next_step: int
    ) -> None:
        self.next_step, self.is_closed = next_step, False
        self._trained, self._place = trained, place
        self._writers: list[StepWriter] = []
        self._unsent: deque[tuple[StepWriter, Mapping[str, Step]]] = deque()

    def push(self, steps: Mapping[str, Step]) -> None:
        """Take the next step, by table name. It does not wait for the answer."""
        self.check_usable()
        self._unsent.extend([(writer, steps) for writer in self._opened()])
        self.next_step += 1
        self.send()

    def skip(self) -> None:
        """Let the other ranks, if there are any, take a step without this one."""
        if self._place and not self.is_closed:
            self.push({})

    def send(self) -> None:
        """What a failure leaves unsent goes first next time, which keeps the tables in step."""
        self.check_usable()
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

    def reopen(self) -> None:
        """Flush, and take the next step with new writers, for the tables that there are then."""
        self.flusher()()
        self._writers = []

    def close(self) -> None:
        """Flush, and leave the group."""
        self.flusher()()
        for writer in self._opened() if self._place else self._writers:
            run(writer.close())
        self.is_closed = True

    def abandon(self, error: BaseException, traceback: TracebackType | None = None) -> None:
        """Stop without leaving the group, as a writer does whose block is left by `error`."""

        def leave_block(writer: StepWriter) -> None:
            run(writer.__aexit__(type(error), error, traceback))

        writers, self._writers = self._writers, []
        self._unsent.clear()
        with ExitStack() as stack:
            for writer in writers:
                stack.callback(leave_block, writer)

    def check_usable(self) -> None:
        check_not_forked()
        if self.is_closed:
            raise FailedPrecondition("the job is closed: its modules work in eval() or no_grad()")

    def _opened(self) -> list[StepWriter]:
        if not self._writers:
            tables = {name: trained.table for name, trained in self._trained.items()}
            self._writers = step_writers(tables, self._place, self.next_step)
        return self._writers
