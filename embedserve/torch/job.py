"""One process's part in training: the steps that it takes, on all of its tables together."""

import atexit
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from types import TracebackType
from typing import TYPE_CHECKING, Any, NamedTuple, Self
from weakref import WeakSet

import torch.distributed
from torch import Tensor

from embedserve import Client, FailedPrecondition, InvalidArgument, Table
from embedserve.client.forks import check_not_forked, forked_after_connecting
from embedserve.client.session import as_timeout
from embedserve.client.steps import Place, Step, client_for
from embedserve.core.deadline import Deadline
from embedserve.core.limits import MAX_WORLD_SIZE
from embedserve.core.scalars import as_integer, as_name, as_number
from embedserve.torch.training import checkpoints
from embedserve.torch.training.backward import Collector
from embedserve.torch.training.checkpoints import WAIT_S, Checkpoint
from embedserve.torch.training.gradients import Gradients
from embedserve.torch.training.optimizer import TablesOptimizer, group_for
from embedserve.torch.training.pusher import Pusher
from embedserve.torch.training.trained import TrainedTable

if TYPE_CHECKING:
    from embedserve.torch.modules.base import TableModule


class _Use(NamedTuple):
    """What one call of a module has added to a backward pass."""

    number: int
    table_names: Sequence[str]
    gradients: Sequence[Gradients]


class _Reached(NamedTuple):
    """A placeholder that the pass gave a gradient. `torch.autograd.grad` gives none."""

    table_name: str
    placeholder: Tensor


class Job:
    """Each backward pass through its modules is one step: one push, to all of their tables.

    Once `optimizer()` has been called, backward only accumulates, and that optimizer steps.

    A step counts on every table, so ranks that use different tables never wait for each other. In a
    `group`, `rank` and `world_size` default to torch.distributed's, else to torchrun's. Gradients
    are multiplied by `scale`: by default 1 / world_size, which averages them over the ranks as
    DistributedDataParallel does.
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
        self._place = None if group is None else _place_in(group, rank, world_size)
        if self._place:
            _, rank, world_size = self._place
        elif rank is not None or world_size is not None or start_step:
            raise InvalidArgument("a job's rank, world_size and start_step need a group")
        self.group, self.rank, self.world_size = group, rank, world_size
        self.scale = 1 / (world_size or 1) if scale is None else as_number(scale, "a job's scale")
        self.next_step = as_integer(start_step, "a job's start_step", 0, 2**62)
        self._trained: dict[str, TrainedTable] = {}
        self._modules: WeakSet[TableModule] = WeakSet()
        self._pusher: Pusher | None = None  # from the first step on
        self._optimizer: TablesOptimizer | None = None
        self._client: Client | None = None
        self._resuming: tuple[Checkpoint, float] | None = None  # until there is a client
        self._earlier_snapshots: set[str] = set()
        self._uses = Collector[_Use | _Reached](self._begin_backward, self._end_backward)
        self._use_numbers = count()
        self._accumulating = self._closed = self._gave_parameters = False
        if group is None:
            _flushed_at_exit.add(self)

    def optimizer(self) -> torch.optim.Optimizer:
        """An optimizer with a group for each table. From now on its `step()` pushes."""
        if not self._trained:
            raise FailedPrecondition(
                "the job trains no table yet: build or convert the model first"
            )
        if self._optimizer is None:
            self._optimizer = TablesOptimizer(self._trained, self._push_or_skip, self._skip)
        return self._optimizer

    def parameters(self) -> list[torch.nn.Parameter]:
        """One for each table, to clip or measure. Its `grad` has a row for each key in use."""
        self._gave_parameters = True
        return [trained.parameter for trained in self._trained.values()]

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
        try:
            if self._optimizer:
                self._optimizer.step()
            else:
                self._push(self._steps({}, 1))
        finally:
            self.zero_grad()

    def zero_grad(self) -> None:
        """Discard what has accumulated."""
        if self._optimizer:
            self._optimizer.zero_grad()
        for trained in self._trained.values():
            trained.clear()

    def flush(self) -> None:
        """Wait until every step so far is applied."""
        self._check_usable()
        if self._pusher:
            self._pusher.flusher()()

    def checkpoint(
        self, name: str, *, keep: int | None = None, timeout_s: float = WAIT_S
    ) -> Checkpoint:
        """Snapshot the job's tables between two steps of all ranks. Save the result for `resume`.

        With `keep`, only that many of the newest checkpoints of this `name` stay on the server.
        """
        as_name(name, "a checkpoint's name")
        keep = None if keep is None else as_integer(keep, "keep", 1, 2**31)
        deadline, client = Deadline(as_timeout(timeout_s)), self._client
        if not (client and self._trained):
            raise FailedPrecondition(
                "the job trains no table yet: build or convert the model first"
            )
        self.flush()
        tables = [trained.table for trained in self._trained.values()]
        earlier = self._earlier_snapshots if self._place else checkpoints.snapshot_names(client)
        saved = checkpoints.save(
            client, tables, self._place, name, self.next_step, earlier, deadline
        )
        if keep:
            checkpoints.prune(client, name, keep)
        return saved

    def resume(self, checkpoint: Mapping[str, Any], *, timeout_s: float = WAIT_S) -> None:
        """Roll the tables and the step back to a checkpoint. All ranks must call it.

        A job that has no module yet knows no server, and does so when it gets its first.
        """
        self._check_usable()
        saved, timeout_s = checkpoints.as_checkpoint(checkpoint), as_timeout(timeout_s)
        if (client := self._client) is None:
            self._resuming, self.next_step = (saved, timeout_s), saved["step"]
            return
        checkpoints.restore(client, saved, self._place, Deadline(timeout_s))
        if self._pusher:
            self._pusher.abandon(FailedPrecondition("the job was resumed"))
        self._pusher, self._resuming, self.next_step = None, None, saved["step"]
        self._earlier_snapshots = checkpoints.snapshot_names(client)
        if self._optimizer:
            self._optimizer.awaits_step = False
        self.zero_grad()
        # A table that was created anew since the checkpoint has just been replaced, id and all.
        restored = {name: client.table(name) for name in saved["tables"]}
        for trained in self._trained.values():
            trained.table = restored.get(trained.table.name, trained.table)
        for module in self._modules:
            module.table = restored.get(module.table.name, module.table)

    def close(self) -> None:
        """Step with what has accumulated, unless there is an `optimizer()`. Flush, and leave."""
        if self._closed or forked_after_connecting():
            return
        if not self._optimizer and any(trained.gradients for trained in self._trained.values()):
            self.step()
        if self._pusher or self._place:
            self._open().close()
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
            return
        self._closed = True
        if self._pusher:  # as with a writer, the rank stays in its group and can rejoin
            self._pusher.abandon(error, traceback)

    def __deepcopy__(self, _: Any) -> Self:
        return self  # the copy of a model stays in its job

    # The rest is for the modules.

    def enrol(self, table: Table) -> None:
        """Make the table part of every step from now on. It goes by its present name for good."""
        self._enrol(table.name, table)

    def flusher(self, table_name: str, *more_names: str) -> Callable[[], None]:
        """What to call, on any thread, before a read that must see the steps so far."""
        check_not_forked()  # a child would wait for ever for a prefetch
        if self._closed or not self._pusher:
            return lambda: None
        return self._pusher.flusher((table_name, *more_names))

    def receiver(self, table_name: str, *more_names: str) -> Callable[..., None]:
        """Call in forward. In backward, the result takes that call's `Gradients` for each table."""
        self._check_usable()
        self._uses.expect()
        number, names = next(self._use_numbers), (table_name, *more_names)
        return lambda *gradients: self._uses.add(_Use(number, names, gradients))

    def _enrol(self, name: str, table: Table) -> None:
        self._check_usable()
        table = self._attach_to(table)
        if known := self._trained.get(name):
            if known.table.definition.id != table.definition.id:
                raise InvalidArgument(f"this job already trains another table {name!r}")
            return
        self.flush()  # since the next step goes by new writers, which have this table too
        trained = TrainedTable(table)
        group = self._optimizer and group_for(name, trained)
        self._trained[name], self._pusher = trained, None
        if self._optimizer and group:
            self._optimizer.add_param_group(group)

    def _attach(self, client: Client) -> None:
        """Learn of the server, and finish a `resume` that was waiting for that."""
        if self._client is None:
            self._client = client
            if self._place:
                self._earlier_snapshots = checkpoints.snapshot_names(client)
        if self._resuming:
            self.resume(self._resuming[0], timeout_s=self._resuming[1])

    def _attach_to(self, table: Table) -> Table:
        """The same, from a table. Returns that table as it is afterwards."""
        if self._client and not self._resuming:
            return table
        client, restored = client_for(table), self._resuming[0]["tables"] if self._resuming else ()
        self._attach(client)
        return client.table(table.name) if table.name in restored else table

    def _reach(self, table_name: str, placeholder: Tensor) -> None:
        self._uses.add(_Reached(table_name, placeholder))

    def _begin_backward(self) -> None:
        if self._optimizer:
            self._optimizer.watch.check()

    def _end_backward(self, events: list[_Use | _Reached]) -> None:
        reached = [event for event in events if isinstance(event, _Reached)]
        uses = [event for event in events if isinstance(event, _Use)]
        if not (reached and uses):
            return
        by_table: dict[str, list[Gradients]] = {}
        # As forward went, since autograd's order may depend on its threads.
        for use in sorted(uses, key=lambda use: use.number):
            for name, gradients in zip(use.table_names, use.gradients, strict=True):
                by_table.setdefault(name, []).append(gradients)
        if self._gave_parameters and not self._optimizer:
            raise FailedPrecondition(
                "job.parameters() keep their gradients only once job.optimizer() has been called"
            )
        for name, parts in by_table.items():
            self._trained[name].add(parts)
        if self._optimizer:
            self._optimizer.awaits_step = True
            self._optimizer.watch.note_backward(
                {self._trained[name]: each for name, each in reached if name in by_table}
            )
        elif not self._accumulating:
            self.step()

    def _steps(self, rates: Mapping[str, float], factor: float) -> dict[str, Step]:
        """All are checked before any is sent."""
        return {
            name: step
            for name, trained in self._trained.items()
            if (step := trained.step(self.scale * factor, rates.get(name)))
        }

    def _push(self, steps: Mapping[str, Step]) -> None:
        self._check_usable()
        self._open().add(steps)
        self.next_step += 1
        self._send()

    def _push_or_skip(self, rates: Mapping[str, float], factor: float) -> None:
        try:
            steps = self._steps(rates, factor)
        except InvalidArgument:
            self._skip()
            raise
        self._push(steps)

    def _skip(self) -> None:
        if self._place and not self._closed:
            self._push({})

    def _open(self) -> Pusher:
        if self._pusher is None:
            tables = {name: trained.table for name, trained in self._trained.items()}
            self._pusher = Pusher(tables, self._place, self.next_step)
        return self._pusher

    def _send(self) -> None:
        self._check_usable()
        if self._pusher:
            self._pusher.send()

    def _check_usable(self) -> None:
        check_not_forked()
        if self._closed:
            raise FailedPrecondition("the job is closed: its modules work in eval() or no_grad()")


def _place_in(group: str, rank: int | None, world_size: int | None) -> Place:
    as_name(group, "a group's name")
    if rank is None and world_size is None:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            return Place(group, torch.distributed.get_rank(), torch.distributed.get_world_size())
        with suppress(KeyError, ValueError):
            rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if rank is None or world_size is None:
        raise InvalidArgument(
            f"group {group!r} needs rank and world_size: give both, or run under torchrun"
        )
    world_size = as_integer(world_size, f"group {group!r}: world_size", 1, MAX_WORLD_SIZE)
    return Place(group, as_integer(rank, f"group {group!r}: rank", 0, world_size - 1), world_size)


# A script that ends straight after backward() would lose that step. Groups must close anyway.
_flushed_at_exit: WeakSet[Job] = WeakSet()


@atexit.register
def _flush_open_jobs() -> None:
    for job in list(_flushed_at_exit):
        with suppress(FailedPrecondition):  # closed, with its client or by itself
            job.flush()
