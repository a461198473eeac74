"""One process's part in training: the steps that it takes, on all of its tables together."""

import atexit
import os
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from types import TracebackType
from typing import NamedTuple, Self
from weakref import WeakSet

import torch.distributed
from torch import Tensor

from embedserve import FailedPrecondition, Incomplete, InvalidArgument, Table, Writer
from embedserve.client.forks import check_not_forked, forked_after_connecting
from embedserve.core.dtypes import Keys
from embedserve.core.limits import MAX_WORLD_SIZE
from embedserve.core.scalars import as_integer, as_number
from embedserve.torch.backward import Collector
from embedserve.torch.gradients import Gradients, merged


@dataclass
class _Trained:
    table: Table
    writer: Writer
    pending: Gradients


class _Use(NamedTuple):
    """What one call of a module has added to a backward pass."""

    number: int
    table_name: str
    gradients: Gradients


class Job:
    """Each backward pass through its modules is one step: one push to each of their tables.

    A table that the pass did not reach gets an empty push, so ranks that use different tables
    never wait for each other. In a `group`, `rank` and `world_size` default to torch.distributed's,
    else to torchrun's. Gradients are multiplied by `scale`: by default 1 / world_size, which
    averages them over the ranks as DistributedDataParallel does.
    """

    def __init__(
        self,
        group: str | None = None,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        start_step: int = 0,
        scale: float | None = None,
    ) -> None:
        if group is not None:
            rank, world_size = _place_in(group, rank, world_size)
        elif rank is not None or world_size is not None or start_step:
            raise InvalidArgument("a job's rank, world_size and start_step need a group")
        self.group, self.rank, self.world_size = group, rank, world_size
        self.scale = 1 / (world_size or 1) if scale is None else as_number(scale, "a job's scale")
        self.next_step = start_step
        self._trained: dict[str, _Trained] = {}
        self._unsent: deque[tuple[Writer, Keys, Tensor]] = deque()
        self._uses, self._use_numbers = Collector(self._end_backward), count()
        self._writers = ExitStack()
        self._accumulating = self._closed = False
        if group is None:
            _flushed_at_exit.add(self)

    @contextmanager
    def accumulate(self) -> Iterator[None]:
        """Backward passes in this block push nothing. Their gradients join the next step."""
        before, self._accumulating = self._accumulating, True
        try:
            yield
        finally:
            self._accumulating = before

    def step(self) -> None:
        """Take a step with what has accumulated, or with nothing, as a rank with no batch must."""
        self._send()
        # By name, so that all ranks push in one order: a large push waits for the others' own.
        tables = [trained for _, trained in sorted(self._trained.items())]
        try:
            self._unsent.extend([self._checked_push(trained) for trained in tables])
        finally:
            self.zero_grad()
        self.next_step += 1
        self._send()

    def zero_grad(self) -> None:
        """Discard what has accumulated."""
        for trained in self._trained.values():
            trained.pending = Gradients.none(trained.table.dim)

    def flush(self) -> None:
        """Wait until every step so far is applied."""
        self._send()
        for trained in self._trained.values():
            trained.writer.flush()

    def close(self) -> None:
        """Step if anything has accumulated, flush, and leave the group."""
        if self._closed or forked_after_connecting():
            return
        if any(len(trained.pending.keys) for trained in self._trained.values()):
            self.step()
        self.flush()
        for trained in self._trained.values():
            trained.writer.close()
        self._closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is None:
            self.close()
        else:  # as with a writer, the rank stays in its group and can rejoin
            self._closed = True
            self._writers.__exit__(kind, error, traceback)

    # The rest is for the modules.

    def enrol(self, table: Table) -> None:
        """Make the table part of every step from now on. It goes by its present name for good."""
        self._check_usable()
        if known := self._trained.get(table.name):
            if known.table.definition.id != table.definition.id:
                raise InvalidArgument(f"this job already trains another table {table.name!r}")
            return
        start_step = 0 if self.group is None else self.next_step
        writer = table.writer(
            group=self.group, rank=self.rank, world_size=self.world_size, start_step=start_step
        )
        self._writers.push(writer)
        self._trained[table.name] = _Trained(table, writer, Gradients.none(table.dim))

    def flusher(self, table_name: str) -> Callable[[], None]:
        """What to call, on any thread, before a read that must see the steps so far."""
        check_not_forked()  # a child would wait for ever for a prefetch
        if self._closed or table_name not in self._trained:
            return lambda: None
        self._send()
        return self._trained[table_name].writer.flush

    def receiver(self, table_name: str) -> Callable[[Gradients], None]:
        """Call in forward. The result takes that call's gradients in backward."""
        self._check_usable()
        self._uses.expect()
        number = next(self._use_numbers)
        return lambda gradients: self._uses.add(_Use(number, table_name, gradients))

    def _end_backward(self, uses: list[_Use]) -> None:
        by_table: dict[str, list[Gradients]] = {}
        for use in sorted(uses):  # as forward went: autograd's order may depend on its threads
            by_table.setdefault(use.table_name, []).append(use.gradients)
        for name, parts in by_table.items():
            self._trained[name].pending = merged([self._trained[name].pending, *parts])
        if not self._accumulating:
            self.step()

    def _checked_push(self, trained: _Trained) -> tuple[Writer, Keys, Tensor]:
        """A writer checks too, but by then other tables would have taken the step."""
        keys, values = trained.pending.keys, trained.pending.values * self.scale
        if not (finite := values.isfinite()).all():
            key = keys[finite.all(dim=1).numpy().argmin()]
            raise InvalidArgument(
                f"{trained.table.definition}: the gradient of key {key} is not finite, "
                "so the step was not taken on any table"
            )
        return trained.writer, keys, values

    def _send(self) -> None:
        """What a failure leaves unsent goes first next time, which keeps the tables in step."""
        self._check_usable()
        while self._unsent:
            writer, keys, values = self._unsent[0]
            try:
                writer.apply_gradients(keys, values)
            except Incomplete:  # the writer has taken it
                self._unsent.popleft()
                raise
            self._unsent.popleft()

    def _check_usable(self) -> None:
        check_not_forked()
        if self._closed:
            raise FailedPrecondition("the job is closed: its modules work in eval() or no_grad()")


def _place_in(group: str, rank: int | None, world_size: int | None) -> tuple[int, int]:
    if rank is None and world_size is None:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            return torch.distributed.get_rank(), torch.distributed.get_world_size()
        with suppress(KeyError, ValueError):
            rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if rank is None or world_size is None:
        raise InvalidArgument(
            f"group {group!r} needs rank and world_size: give both, or run under torchrun"
        )
    world_size = as_integer(world_size, f"group {group!r}: world_size", 1, MAX_WORLD_SIZE)
    return as_integer(rank, f"group {group!r}: rank", 0, world_size - 1), world_size


# A script that ends straight after backward() would lose that step. Groups must close anyway.
_flushed_at_exit: WeakSet[Job] = WeakSet()


@atexit.register
def _flush_open_jobs() -> None:
    for job in list(_flushed_at_exit):
        with suppress(FailedPrecondition):  # closed, with its client or by itself
            job.flush()
