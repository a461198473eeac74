"""The tie to autograd: hearing of each gradient, and of the end of a backward pass."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Generic, TypeAlias, TypeVar, cast

import torch
from torch import Tensor
from torch.autograd import Function, Variable

from embedserve.core.dtypes import Array
from embedserve.torch.training.placeholders import gradients_for

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])
OnGradient: TypeAlias = Callable[[Array], None]


def never_compiled(function: F) -> F:
    """Unlike `torch.compiler.disable`, it does not import the compiler before the first call."""
    return torch._disable_dynamo(function)  # type: ignore[attr-defined, return-value]


def watched(rows: Array, placeholders: Sequence[Tensor], on_gradient: OnGradient) -> Tensor:
    """`rows` as a tensor that depends on `placeholders`, and hands its gradient to `on_gradient`.

    That must not keep the array: a parameter's `grad` may share it, and change later in the pass.
    """
    return cast(Tensor, _Watch.apply(rows, on_gradient, *placeholders))  # type: ignore[no-untyped-call]


class _Watch(Function):
    @staticmethod
    def forward(ctx: Any, rows: Array, on_gradient: OnGradient, *placeholders: Tensor) -> Tensor:
        ctx.on_gradient, ctx.placeholders = on_gradient, placeholders
        return torch.from_numpy(rows)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        ctx.on_gradient(gradient.contiguous().numpy(force=True))
        return None, None, *gradients_for(ctx.placeholders)


class Collector(Generic[T]):
    """Gathers items during a backward pass, and gives them to `on_end` if the pass succeeds."""

    def __init__(self, on_begin: Callable[[], None], on_end: Callable[[list[T]], None]) -> None:
        self._on_begin, self._on_end = on_begin, on_end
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
            self._on_begin()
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
