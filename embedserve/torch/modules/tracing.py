"""What torch's compilers, tracers and exporters get.

`torch.compile` sees a read and its backward as two operators that it cannot look into. The others
would keep one batch's rows as constants, or write a program that cannot reach the table.
"""

from itertools import count
from typing import TYPE_CHECKING, Any, NoReturn
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from embedserve import FailedPrecondition
from embedserve.torch.training.placeholders import gradients_for

if TYPE_CHECKING:
    from embedserve.torch.modules.base import TableModule

# An operator takes only tensors and numbers, so a module goes by its number.
_modules: WeakValueDictionary[int, "TableModule"] = WeakValueDictionary()
_numbers = count()
_is_exporting = getattr(torch.compiler, "is_exporting", lambda: False)  # since torch 2.7


def register(module: "TableModule") -> int:
    number = next(_numbers)
    _modules[number] = module
    return number


def is_compiling(input: object) -> bool:
    """Whether `torch.compile` is tracing. It refuses every other tracer."""
    if _is_exporting():
        refuse("torch.export")
    if torch.compiler.is_compiling():
        return True
    if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        refuse("torch.jit.trace")
    if isinstance(input, torch.fx.Proxy):
        refuse("torch.fx")
    if torch._C._are_functorch_transforms_active():
        refuse("torch.func")
    return False


def refuse(tool: str) -> NoReturn:
    raise FailedPrecondition(
        f"{tool} cannot follow a read from an embedserve table. Use it on the part of the model "
        "that takes the rows as an input, or on a local copy: "
        "torch.nn.Embedding.from_pretrained(torch.from_numpy(table.get(range(n))))"
    )


@torch.library.custom_op("embedserve::read", mutates_args=())
def read(placeholder: Tensor | None, keys: Tensor, number: int, dim: int) -> Tensor:
    """A float32 row for each of the flat keys, with zeros for padding."""
    return _modules[number]._rows_for_operator(keys, learns=placeholder is not None)


@torch.library.custom_op("embedserve::receive", mutates_args=())
def _receive(placeholder: Tensor, keys: Tensor, number: int, gradient: Tensor) -> Tensor:
    """Hands the gradient of a `read` to the job, and returns the placeholder's."""
    _modules[number]._receive_from_operator(keys, gradient)
    return gradients_for([placeholder])[0]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    placeholder, keys, ctx.number, _ = inputs
    ctx.save_for_backward(placeholder, keys)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return _receive(*ctx.saved_tensors, ctx.number, gradient), None, None, None


read.register_autograd(_backward, setup_context=_save)
read.register_fake(lambda _, keys, __, dim: keys.new_empty(keys.shape[0], dim, dtype=torch.float32))
_receive.register_fake(lambda placeholder, *_: torch.empty_like(placeholder))
