"""The tie to autograd: hearing of each gradient, and of the end of a backward pass."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, TypeVar, cast

import torch
from torch import Tensor
from torch.autograd import Function, Variable

from embedserve.core.dtypes import Array

T = TypeVar("T")


def watched(rows: Array, on_gradient: Callable[[Tensor], None]) -> Tensor:
    """`rows` as a tensor that requires a gradient, and hands it to `on_gradient`."""
    # Autograd records a function only if one of its inputs requires a gradient.
    anchor = torch.empty(0, device="cpu", requires_grad=True)
    return cast(Tensor, _Watch.apply(anchor, rows, on_gradient))  # type: ignore[no-untyped-call]


class _Watch(Function):
    @staticmethod
    def forward(ctx: Any, _: Tensor, rows: Array, on_gradient: Callable[[Tensor], None]) -> Tensor:
        ctx.on_gradient = on_gradient
        return torch.from_numpy(rows)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, None]:
        # A copy: a parameter's `grad` may share this memory, and change before the pass ends.
        ctx.on_gradient(gradient.detach().clone())
        return None, None, None


class Collector(Generic[T]):
    """Gathers items during a backward pass, and gives them to `on_end` if the pass succeeds."""

    def __init__(self, on_end: Callable[[list[T]], None]) -> None:
        self._on_end = on_end
        # Only autograd holds a pass, so one that fails is forgotten with all that it gathered.
        self._current: Callable[[], _Pass[T] | None] = lambda: None

    def add(self, item: T) -> None:
        self._join().items.append(item)

    def expect(self) -> None:
        """Call in forward. A checkpoint's inner backward then counts as part of the outer one."""
        if torch._C._current_graph_task_id() != -1:
            self._join()

    def _join(self) -> "_Pass[T]":
        current = self._current()
        if current is None or current.has_ended:
            current = _Pass(self._on_end)
            self._current = weakref.ref(current)
            # Queued twice to run last: an error here must not cut DistributedDataParallel short.
            queue = Variable._execution_engine.queue_callback
            queue(partial(queue, current.end))
        return current


class _Pass(Generic[T]):
    def __init__(self, on_end: Callable[[list[T]], None]) -> None:
        self.items: list[T] = []
        self.has_ended = False
        self._on_end = on_end

    def end(self) -> None:
        self.has_ended = True
        if self.items:
            self._on_end(self.items)
