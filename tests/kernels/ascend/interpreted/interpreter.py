"""Triton's interpreter, made to run these kernels and to be strict with them.

`install()` must come before anything imports Triton, and a process that has called it cannot
compile. It supplies what the 3.2.0 interpreter lacks, runs the cores of a launch in shuffled order,
and has every access checked by `memory.Traffic`.
"""

import functools
import os
import threading
from collections import deque

import ml_dtypes
import numpy as np

from ..cores import Cores
from .memory import Traffic

os.environ["TRITON_INTERPRET"] = "1"

import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

_OPERATORS = "add radd sub mul rmul floordiv mod lshift and or lt le gt ge eq ne"

recent_launches = deque(maxlen=8)
_one_stream = threading.Lock()


class StrictBuilder(InterpreterBuilder):
    traffic: Traffic
    cores: Cores

    def __init__(self):
        super().__init__()
        self.options = interpreter.InterpreterOptions(sanitize_overflow=False)

    def create_masked_load(self, pointers, mask, *more):
        self._note("read", pointers, mask)
        return super().create_masked_load(pointers, mask, *more)

    def create_masked_store(self, pointers, value, mask, *more):
        self._note("write", pointers, mask)
        return super().create_masked_store(pointers, value, mask, *more)

    def create_atomic_rmw(self, operation, pointers, value, mask, *more):
        self._note("atomic", pointers, mask)
        if value.dtype.primitive_bitwidth > 16:
            return super().create_atomic_rmw(operation, pointers, value, mask, *more)
        # As on the chip, a half-precision atomic rounds after each addition.
        old = super().create_masked_load(pointers, mask, None, None, None, False)
        total = TensorHandle(_floats(old) + _floats(value), tl.float32)
        super().create_masked_store(pointers, self.cast_impl(total, value.dtype), mask, None, None)
        return old

    def cast_impl(self, source, dtype):
        # The stock conversion to bfloat16 truncates.
        if dtype.scalar == tl.bfloat16:
            return TensorHandle(source.data.astype(ml_dtypes.bfloat16).view(np.uint16), tl.bfloat16)
        if source.dtype.scalar == tl.bfloat16:
            source = TensorHandle(_floats(source), tl.float32)
        return super().cast_impl(source, dtype)

    def create_dot(self, a, b, total, *_):
        # In float64, so that a row's sum does not depend on how the host's BLAS cuts the tile.
        product = _floats(a).astype(np.float64) @ _floats(b).astype(np.float64)
        return TensorHandle(product.astype(np.float32) + total.data, tl.float32)

    def _note(self, kind, pointers, mask):
        self.traffic.note(kind, self.grid_idx[0], pointers.data[mask.data])


builder = StrictBuilder()


@functools.cache
def install():
    interpreter.interpreter_builder = builder
    interpreter._patch_lang(_launch)
    interpreter._patch_lang(tl.zeros.fn)
    # For speed alone: patch once and not at each call, remember types, and reduce in NumPy.
    interpreter._patch_lang = lambda function: None
    interpreter._get_np_dtype = _remembered(interpreter._get_np_dtype)
    tl.max = tl.standard.max
    _remember_scalar_results()
    interpreter.GridExecutor.__call__ = _launch
    tl.tensor.__index__ = lambda self: self.handle.data.item()
    tl.extract_slice, tl.insert_slice, tl.gather = _extract_slice, _insert_slice, _gather
    tl.get_element, tl.sync_block_all = _get_element, _barrier


def _launch(executor, *arguments, **keywords):
    constants = {name: value for name, value in keywords.items() if name in executor.arg_names}
    given = dict(zip(executor.arg_names, arguments, strict=False))
    declared = executor.fn.__annotations__
    converted = {name: _argument(value, declared.get(name)) for name, value in given.items()}
    (cores,) = executor.grid

    def run_core(core):
        builder.set_grid_idx(core, 0, 0)
        executor.fn(**converted, **constants)

    with _one_stream, np.errstate(all="ignore"):
        builder.traffic = Traffic(executor.fn.__name__, given)
        builder.set_grid_dim(cores, 1, 1)
        builder.cores = Cores(cores, run_core, builder.traffic.pass_barrier)
        builder.cores.run()
        builder.traffic.check_for_races()
        recent_launches.append(builder.traffic)


def _barrier(mode, flag):
    core = builder.grid_idx
    builder.cores.barrier()
    builder.set_grid_idx(*core)


def _argument(value, declared):
    if isinstance(value, float):
        declared = tl.float32
    if not isinstance(declared, tl.dtype):
        return interpreter._implicit_cvt(value)
    data = np.array([value], interpreter._get_np_dtype(declared))
    return tl.tensor(TensorHandle(data, declared), declared)


def _remembered(numpy_type_of):
    of_scalar = functools.cache(numpy_type_of)
    return lambda dtype: np.dtype(np.uint64) if dtype.scalar.is_ptr() else of_scalar(dtype.scalar)


def _remember_scalar_results():
    """Most of a kernel's steps are sums on a few small integers. Triton does each of them once."""
    for name in _OPERATORS.split():
        setattr(tl.tensor, f"__{name}__", _once_for_scalars(getattr(tl.tensor, f"__{name}__")))
    for owner, name in ((tl.tensor, "to"), (tl, "minimum"), (tl, "maximum"), (tl, "where")):
        setattr(owner, name, _once_for_scalars(getattr(owner, name)))
    tl.arange = _once_for_scalars(tl.arange)


def _once_for_scalars(operation):
    results = {}

    @functools.wraps(operation)
    def remembered(*operands, **options):
        key = tuple(map(_identity, operands))
        if options or None in key:
            return operation(*operands, **options)
        if key not in results:
            results[key] = operation(*operands)
        return results[key]

    return remembered


def _identity(operand):
    """None for all but types and single small integers. Large ones seldom come again."""
    kind = type(operand)
    if kind is tl.tensor:
        if type(operand.type) is not tl.dtype or not operand.type.is_int():
            return None
        value = operand.handle.data.item()
        return (operand.type.name, value) if value <= 512 else None
    if kind is tl.constexpr:
        return _identity(operand.value)
    return operand if kind is int else operand.name if kind is tl.dtype else None


def _floats(handle):
    data = handle.data.view(ml_dtypes.bfloat16) if handle.dtype == tl.bfloat16 else handle.data
    return data.astype(np.float32)


def _tensor(data, dtype):
    return tl.tensor(TensorHandle(data, dtype), tl.block_type(dtype, list(data.shape)))


def _window(tile, offsets, sizes, strides):
    """The compiler accepts a slice that leaves its tile, so it is refused here."""
    assert set(strides) == {1}
    window = tuple(slice(int(at), int(at) + int(n)) for at, n in zip(offsets, sizes, strict=True))
    for part, size in zip(window, tile.handle.data.shape, strict=True):
        if part.start < 0 or part.stop > size:
            raise IndexError(f"{window} is outside a tile of {tile.handle.data.shape}")
    return window


def _extract_slice(tile, *where):
    return _tensor(tile.handle.data[_window(tile, *where)], tile.dtype)


def _get_element(block, position):
    data = block.handle.data[_window(block, position, (1,), (1,))]
    return tl.tensor(TensorHandle(data, block.dtype), block.dtype)


def _insert_slice(tile, part, *where):
    data = tile.handle.data.copy()
    data[_window(tile, *where)] = part.handle.data
    return _tensor(data, tile.dtype)


def _gather(source, positions, axis):
    if positions.handle.data.min() < 0:
        raise IndexError("a gather at a negative position")
    return _tensor(
        np.take_along_axis(source.handle.data, positions.handle.data, axis), source.dtype
    )
