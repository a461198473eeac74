"""Single machine operations on raw addresses, for kernels to call.

The body of a primitive runs at compile time: it takes LLVM values and emits instructions. Callers
leave out its first parameter. Memory need not be aligned.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.imputils import lower_builtin
from numba.core.types.misc import VarArg
from numba.core.typing.templates import AbstractTemplate, infer_global

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
LINE_BYTES = 64
# How far ahead a sequence is prefetched. The processor's own prefetcher stops at each page's end.
SEQUENCE_AHEAD_BYTES = 2048

Emitter = Callable[..., Any]


def primitive(returns: Any, name: Any = None) -> Callable[[Emitter], Callable[..., Any]]:
    """Make an emitter callable from kernels, under its own name or as the operator `name`.

    `returns` is a Numba type, or a function from the argument types to one (None: no match).
    Integers arrive as 64 bits, and as `ir.Constant` where the compiler knows them.
    """

    def register(emit: Emitter) -> Callable[..., Any]:
        class Template(AbstractTemplate):  # type: ignore[misc]
            key = staticmethod(name or emit)
            prefer_literal = True

            def generic(self, arguments: Any, _keywords: Any) -> Any:
                result = returns if isinstance(returns, types.Type) else returns(*arguments)
                return None if result is None else result(*arguments)

        def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            pairs = zip(signature.args, values, strict=True)
            result = emit(builder, *(_operand(context, builder, *pair) for pair in pairs))
            return context.get_dummy_value() if result is None else result

        infer_global(name or emit, types.Function(Template))
        lower_builtin(name or emit, VarArg(CompileTimeType if name else types.Any))(lower)
        return emit

    return register


class CompileTimeType(types.Type):
    """The base of this package's own Numba types, which alone get its operators."""

    def operand(self, value: Any) -> Any:
        """What an emitter receives for a value of this type."""
        return value


def _operand(context: Any, builder: Any, kind: Any, value: Any) -> Any:
    if isinstance(kind, types.IntegerLiteral):
        return I64(kind.literal_value)
    if isinstance(kind, types.Integer):
        return context.cast(builder, value, kind, types.int64)
    return kind.operand(value) if isinstance(kind, CompileTimeType) else value


def call_llvm(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def pointer(builder: Any, address: Any, pointee: Any = I8) -> Any:
    # Generating a helper's machine code rewrites some addresses as offsets from null. Numba then
    # optimizes that code again inside its caller, where LLVM would delete it as undefined.
    # llvmlite's own `add` does not know this attribute.
    set.add(builder.function.attributes, "null_pointer_is_valid")
    return builder.inttoptr(address, pointee.as_pointer())


@primitive(types.void)
def prefetch(builder: Any, address: Any) -> None:
    """Start loading a cache line. Any address is harmless."""
    _prefetch(builder, address, locality=3)


@primitive(types.void)
def prefetch_outer(builder: Any, address: Any) -> None:
    """The same into the second-level cache, which leaves the first to what is being worked on."""
    _prefetch(builder, address, locality=2)


def _prefetch(builder: Any, address: Any, locality: int) -> None:
    for_reading, as_data = I32(0), I32(1)
    hints = (for_reading, I32(locality), as_data)
    call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), pointer(builder, address), *hints)


@primitive(types.float32)
def read_float(builder: Any, address: Any) -> Any:
    return builder.load(pointer(builder, address, ir.FloatType()), align=1)


@primitive(types.int64)
def read_integer(builder: Any, address: Any, size_bytes: Any) -> Any:
    """A signed integer of a constant size."""
    kind = ir.IntType(8 * size_bytes.constant)
    return builder.sext(builder.load(pointer(builder, address, kind), align=1), I64)


@primitive(types.int64)
def read_element(builder: Any, address: Any, position: Any, size_bytes: Any) -> Any:
    """The same from an array. Unlike a loop over addresses, one over positions is vectorized."""
    kind = ir.IntType(8 * size_bytes.constant)
    place = builder.gep(pointer(builder, address, kind), [position])
    return builder.sext(builder.load(place, align=1), I64)


@primitive(types.void)
def write_integer(builder: Any, address: Any, number: Any) -> None:
    """As int64."""
    builder.store(number, pointer(builder, address, I64), align=1)


@primitive(types.void)
def write_eight_lines(builder: Any, address: Any, first: Any) -> None:
    """The int64 addresses of the cache line at `first` and of the next seven."""
    kind = ir.VectorType(I64, 8)
    one = builder.insert_element(kind(ir.Undefined), first, I32(0))
    firsts = builder.shuffle_vector(one, one, ir.VectorType(I32, 8)(None))
    lines = builder.add(firsts, kind(list(range(0, 8 * LINE_BYTES, LINE_BYTES))))
    builder.store(lines, pointer(builder, address, kind), align=1)


@primitive(types.void)
def copy_bytes(builder: Any, target: Any, source: Any, size_bytes: Any) -> None:
    """memcpy. A small constant size becomes a load and a store."""
    cgutils.raw_memcpy(builder, pointer(builder, target), pointer(builder, source), size_bytes, 1)


@primitive(types.int64)
def opaque(builder: Any, number: Any) -> Any:
    """`number`, with the optimizer told nothing about it. This emits no instruction."""
    return builder.asm(ir.FunctionType(I64, [I64]), "", "=r,0", [number], side_effect=False)
