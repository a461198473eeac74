"""One process's part in training: the steps that it takes, on all of its tables together."""

import atexit
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self
from weakref import WeakSet

import torch
from torch import Tensor

from embedserve import Client, FailedPrecondition, InvalidArgument, Table
from embedserve.client.forks import check_not_forked, forked_after_connecting
from embedserve.client.session import as_timeout
from embedserve.client.steps import client_for
from embedserve.core.scalars import as_integer, as_number
from embedserve.torch.training.checkpoints import WAIT_S, Checkpoint, Checkpoints, as_checkpoint
from embedserve.torch.training.gradients import Gradients
from embedserve.torch.training.optimizer import TablesOptimizer
from embedserve.torch.training.place import place_in
from embedserve.torch.training.placeholders import PlaceholderWatch
from embedserve.torch.training.pusher import Pusher
from embedserve.torch.training.trained import TrainedTable
from embedserve.torch.training.uses import Uses

if TYPE_CHECKING:
    from embedserve.torch.modules.base import TableModule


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
        self._place = None if group is None else place_in(group, rank, world_size)
        if self._place:
            _, rank, world_size = self._place
        elif rank is not None or world_size is not None or start_step:
            raise InvalidArgument("a job's rank, world_size and start_step need a group")
        self.group, self.rank, self.world_size = group, rank, world_size
        self.scale = 1 / (world_size or 1) if scale is None else as_number(scale, "a job's scale")
        start_step = as_integer(start_step, "a job's start_step", 0, 2**62)
        self._trained: dict[str, TrainedTable] = {}
        self._modules: WeakSet[TableModule] = WeakSet()
        self._pusher = Pusher(self._trained, self._place, start_step)
        self._uses, self._watch = Uses(self._begin_backward, self._end_backward), PlaceholderWatch()
        self._optimizer: TablesOptimizer | None = None
        self._checkpoints: Checkpoints | None = None  # from the first module on
        self._resuming: tuple[Checkpoint, float] | None = None  # until then
        self._resumed: Checkpoint | None = None
        self._accumulating = self._gave_parameters = False
        if group is None:
            _flushed_at_exit.add(self)

    @property
    def next_step(self) -> int:
        return self._pusher.next_step

    @next_step.setter
    def next_step(self, step: int) -> None:
        self._pusher.next_step = step

    def optimizer(self) -> torch.optim.Optimizer:
        """An optimizer with a group for each table. From now on its `step()` pushes."""
        self._check_has_tables()
        if self._optimizer is None:
            parts = self._trained, self._pusher, self._watch
            self._optimizer = TablesOptimizer(*parts, lambda: self.scale)
            self._watch.forget()
            for module in self._modules:
                module._show_placeholder()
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
        self._pusher.send()
        try:
            if self._optimizer:
                self._optimizer.step()
            else:  # all are checked before any is sent
                steps = {name: each.step(self.scale, None) for name, each in self._trained.items()}
                self._pusher.push({name: step for name, step in steps.items() if step})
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
        self._pusher.flusher()()

    def checkpoint(
        self, name: str, *, keep: int | None = None, timeout_s: float = WAIT_S
    ) -> Checkpoint:
        """Snapshot the job's tables between two steps of all ranks. Save the result for `resume`.

        With `keep`, only that many of the newest checkpoints of this `name` stay on the server.
        """
        self._check_has_tables()
        assert self._checkpoints
        self.flush()
        tables = [trained.table for trained in self._trained.values()]
        return self._checkpoints.save(name, tables, self.next_step, keep, as_timeout(timeout_s))

    def resume(self, checkpoint: Mapping[str, Any], *, timeout_s: float = WAIT_S) -> None:
        """Roll the tables and the step back to a checkpoint. All ranks must call it.

        A job that has no module yet knows no server, and does so when it gets its first.
        """
        self._pusher.check_usable()
        saved, timeout_s = as_checkpoint(checkpoint), as_timeout(timeout_s)
        if self._checkpoints is None:
            self._resuming, self.next_step = (saved, timeout_s), saved["step"]
            return
        # A table that was created anew since the checkpoint is replaced, id and all.
        restored = self._checkpoints.restore(saved, timeout_s)
        self._pusher.abandon(FailedPrecondition("the job was resumed"))
        self._resuming, self._resumed, self.next_step = None, saved, saved["step"]
        if self._optimizer:
            self._optimizer.awaits_step = False
        self.zero_grad()
        for trained in self._trained.values():
            trained.table = restored.get(trained.table.name, trained.table)
        for module in self._modules:
            module.table = restored.get(module.table.name, module.table)
        self._warn_if_not_resumed([trained.table for trained in self._trained.values()])

    def close(self) -> None:
        """Step with what has accumulated, unless there is an `optimizer()`. Flush, and leave."""
        if self._pusher.is_closed or forked_after_connecting():
            return
        if not self._optimizer and any(trained.gradients for trained in self._trained.values()):
            self.step()
        self._pusher.close()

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
            self._pusher.is_closed = True
            self._pusher.abandon(error, traceback)

    def __deepcopy__(self, _: Any) -> Self:
        return self  # the copy of a model stays in its job

    # The rest is for the modules.

    def enrol(self, table: Table, name: str | None = None) -> None:
        """Make the table part of every step from now on. It goes by its present name for good."""
        self._pusher.check_usable()
        name, table = name or table.name, self._attach_to(table)
        if known := self._trained.get(name):
            if known.table.definition.id != table.definition.id:
                raise InvalidArgument(f"this job already trains another table {name!r}")
            return
        self._pusher.reopen()
        trained = TrainedTable(table)
        group = self._optimizer and self._optimizer.group_for(name, trained)
        self._trained[name] = trained
        if self._optimizer and group:
            self._optimizer.add_param_group(group)
        self._warn_if_not_resumed([table])

    def flusher(self, table_name: str, *more_names: str) -> Callable[[], None]:
        """What to call, on any thread, before a read that must see the steps so far."""
        check_not_forked()  # a child would wait for ever for a prefetch
        if self._pusher.is_closed:
            return lambda: None
        return self._pusher.flusher((table_name, *more_names))

    def receiver(self, table_name: str, *more_names: str) -> Callable[..., None]:
        """Call in forward. In backward, the result takes that call's `Gradients` for each table."""
        self._pusher.check_usable()
        return self._uses.receiver((table_name, *more_names))

    def _attach(self, client: Client) -> None:
        """Learn of the server, and finish a `resume` that was waiting for that."""
        self._checkpoints = self._checkpoints or Checkpoints(client, self._place)
        if self._resuming:
            self.resume(self._resuming[0], timeout_s=self._resuming[1])

    def _attach_to(self, table: Table) -> Table:
        """The same, from a table. Returns that table as it is afterwards."""
        if not self._checkpoints or self._resuming:
            self._attach(client_for(table))
        assert self._checkpoints
        return self._checkpoints.current(table)

    def _warn_if_not_resumed(self, tables: list[Table]) -> None:
        """A table that joins after further steps is plainly meant to be new."""
        saved = self._resumed
        if saved is None or saved["step"] != self.next_step:
            return
        if lacking := [table.name for table in tables if table.name not in saved["tables"]]:
            warnings.warn(
                f"table {lacking[0]!r} is not resumed, and keeps its present rows: the checkpoint "
                f"has only {saved['tables']!s:.200}",
                RuntimeWarning,
                stacklevel=1,
            )

    def _begin_backward(self) -> None:
        self._watch.note_backward_begins()
        if self._optimizer:
            self._watch.check()

    def _end_backward(
        self, gradients: Mapping[str, list[Gradients]], placeholders: Mapping[str, Tensor]
    ) -> None:
        if self._gave_parameters and not self._optimizer:
            raise FailedPrecondition(
                "job.parameters() keep their gradients only once job.optimizer() has been called"
            )
        reached = {}
        for name, parts in gradients.items():
            trained = self._trained[name]
            trained.add(parts)
            reached[trained] = placeholders[name]
        self._watch.note_backward(reached, pushed=not self._optimizer)
        if self._optimizer:
            self._optimizer.awaits_step = True
        elif not self._accumulating:
            self.step()

    def _check_has_tables(self) -> None:
        if not self._trained:
            raise FailedPrecondition(
                "the job trains no table yet: build or convert the model first"
            )


# A script that ends straight after backward() would lose that step. Groups must close anyway.
_flushed_at_exit: WeakSet[Job] = WeakSet()


@atexit.register
def _flush_open_jobs() -> None:
    for job in list(_flushed_at_exit):
        with suppress(FailedPrecondition):  # closed, with its client or by itself
            job.flush()
