"""The decorators that make a Python function a kernel, and the host's side of a launch."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import TypeVar, cast

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.backends.ascend.compiler import NPUOptions

from .tiles import SIMT_THREADS

Function = TypeVar("Function", bound=Callable[..., object])

_THREADS_PER_WARP = 32
# Triton-Ascend's releases differ in their defaults. The kernels are checked with these.
_TILE_OPTIONS = {
    "compile_mode": "simd",
    "multibuffer": True,
    "num_stages": 2,  # 1 cancels `multibuffer`
    "enable_auto_bind_sub_block": False,
    "enable_dynamic_cv_pipeline": False,
}


class Kernel:
    """A Triton function with its compiler options.

    Triton would compile anew for an argument that happens to be 1 or a multiple of 16. That is
    turned off, and sizes are declared int64, so types and tiles alone decide what is compiled and
    no request can meet a variant that was never checked.
    """

    def __init__(self, function: Callable[..., None], **options: object) -> None:
        parameters = inspect.signature(function).parameters.values()
        variables = [p.name for p in parameters if p.annotation is not tl.constexpr]
        self.function = triton.jit(function, do_not_specialize=variables)
        self.options = options

    def launch(self, cores: int, *arguments: Tensor | float, **constants: int) -> None:
        """Queue one program for each of `cores` on the current stream."""
        self.function[(cores,)](*arguments, **constants, **self.options)


def tile_kernel(function: Callable[..., None]) -> Kernel:
    """A kernel that moves tiles through the UB, with double buffering."""
    known = {field.name for field in dataclasses.fields(NPUOptions)}  # any other is an error
    return Kernel(function, **{name: on for name, on in _TILE_OPTIONS.items() if name in known})


def simt_kernel(function: Callable[..., None]) -> Kernel:
    """A kernel whose threads each address global memory for themselves."""
    return Kernel(function, compile_mode="simt_only", num_warps=SIMT_THREADS // _THREADS_PER_WARP)


def device_function(function: Function) -> Function:
    """A function that kernels call."""
    return cast(Function, triton.jit(function))


def bits(tensor: Tensor) -> Tensor:
    """The same memory as integers: copies are then exact, and types of one size share a kernel."""
    return tensor.view({2: torch.int16, 4: torch.int32}[tensor.element_size()])


def scale_for(target: Tensor, alpha: float) -> float:
    """`alpha` as the Python value that Triton passes as float32, or as a wrapped int32."""
    if target.is_floating_point():
        return float(alpha)
    return as_int32(int(alpha))


def as_int32(number: int) -> int:
    """The signed integer with the same low 32 bits."""
    return (number + 2**31) % 2**32 - 2**31
