"""Sorts what the modules' calls add to a backward pass by table."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from typing import NamedTuple

from torch import Tensor

from embedserve.torch.training.backward import Collector
from embedserve.torch.training.gradients import Gradients


class _Use(NamedTuple):
    """What one call of a module has added to a backward pass."""

    number: int
    table_names: Sequence[str]
    gradients: Sequence[Gradients]


class Uses:
    """`on_end` gets each table's gradients and placeholder, after a pass that has some."""

    def __init__(
        self,
        on_begin: Callable[[], None],
        on_end: Callable[[dict[str, list[Gradients]], dict[str, Tensor]], None],
    ) -> None:
        self._on_begin, self._on_end = on_begin, on_end
        self._collector, self._numbers = Collector(self._begin, self._end), count()
        # By table, the placeholders that got a gradient in this pass. `autograd.grad` gives none.
        self._reached: dict[str, Tensor] = {}

    def watch(self, table_name: str, placeholder: Tensor) -> None:
        hook = partial(self._reached.__setitem__, table_name)
        placeholder.register_post_accumulate_grad_hook(hook)  # type: ignore[no-untyped-call]

    def receiver(self, table_names: Sequence[str]) -> Callable[..., None]:
        """Call in forward. In backward, the result takes that call's `Gradients` for each table."""
        self._collector.expect()
        number = next(self._numbers)
        return lambda *gradients: self._collector.add(_Use(number, table_names, gradients))

    def _begin(self) -> None:
        self._reached.clear()
        self._on_begin()

    def _end(self, uses: list[_Use]) -> None:
        by_table: dict[str, list[Gradients]] = {}
        # As forward went, since autograd's order may depend on its threads.
        for use in sorted(uses, key=lambda use: use.number):
            for name, gradients in zip(use.table_names, use.gradients, strict=True):
                if name in self._reached:
                    by_table.setdefault(name, []).append(gradients)
        if by_table:
            self._on_end(by_table, self._reached)
