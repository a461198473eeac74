"""The decorators that turn Python into machine code, at the first call and never at import."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from numba.core import types
from numba.core.registry import CPUDispatcher
from numba.core.types.containers import BaseTuple
from numba.core.types.misc import unliteral

from embedserve_kernels.cpu.cache import KernelCache

Function = TypeVar("Function", bound=Callable[..., Any])

# NumPy's error model leaves the test for zero out of every division.
_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}


def kernel(function: Function) -> Function:
    """An entry point: it releases the GIL, and its machine code is cached on disk.

    A read-only array runs the code compiled for a writable one, so nothing stops a kernel from
    writing to it.
    """
    dispatcher = _Kernel(function, targetoptions={"nopython": True, **_OPTIONS})
    dispatcher._cache = KernelCache(function)
    return cast(Function, dispatcher)


def inline(function: Function) -> Function:
    """A helper, compiled into each kernel that calls it, and anew for each constant given."""
    return cast(Function, numba.njit(forceinline=True, **_OPTIONS)(function))


def shared(function: Function) -> Function:
    """A large helper, which stays a function of its own."""
    return cast(Function, _Shared(function, targetoptions={"nopython": True, **_OPTIONS}))


class _Shared(CPUDispatcher):  # type: ignore[misc]
    def get_call_template(self, arguments: Any, keywords: Any) -> Any:
        return super().get_call_template([unliteral(kind) for kind in arguments], keywords)


class _Kernel(CPUDispatcher):  # type: ignore[misc]
    def _compile_for_args(self, *arguments: object) -> Any:
        """Numba calls this for argument types that it has no code for."""
        given = tuple(self.typeof_pyval(argument) for argument in arguments)
        shared = tuple(_writable(kind) for kind in given)
        with self._cache.turn(shared, self.targetctx.codegen()):
            entry_point = self.compile(shared)
        if given != shared:
            self._insert([kind._code for kind in given], entry_point, False)
        return entry_point


def _writable(kind: Any) -> Any:
    if isinstance(kind, types.Array):
        return kind.copy(readonly=False)
    if isinstance(kind, BaseTuple):
        members = [_writable(member) for member in kind]
        return BaseTuple.from_types(members, getattr(kind, "instance_class", None))
    return kind
