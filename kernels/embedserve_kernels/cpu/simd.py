"""Vectors of float32 or int32 as values in kernels.

A vector has any constant number of lanes; LLVM splits it into the host's registers, so one kernel
serves SSE, AVX2, AVX-512 and NEON. `+`, `*` and `/` round every result and are never fused.
"""

import operator
from typing import Any, TypeAlias

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.types.containers import UniTuple
from numba.extending import models, register_model

from embedserve_kernels.cpu.formats import F32, Format, magnitude_bits
from embedserve_kernels.cpu.host import HAS_AVX512
from embedserve_kernels.cpu.intrinsics import (
    I32,
    I64,
    CompileTimeType,
    call_llvm,
    pointer,
    primitive,
)

Vector: TypeAlias = Any

_PEAK_LANES = 16 if HAS_AVX512 else 8


class VectorKind(CompileTimeType):
    def __init__(self, lanes: int, is_float: bool) -> None:
        self.lanes, self.is_float = lanes, is_float
        super().__init__(f"{'float' if is_float else 'int'}32x{lanes}")


@register_model(VectorKind)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: VectorKind) -> None:
        super().__init__(manager, kind, ir.VectorType(F32 if kind.is_float else I32, kind.lanes))


def _new_vector(form: Format, _source: Any, lanes: Any) -> VectorKind | None:
    known = isinstance(lanes, types.IntegerLiteral)
    return VectorKind(lanes.literal_value, form.is_float) if known else None


def _same_vector(first: Any, *others: Any) -> VectorKind | None:
    alike = isinstance(first, VectorKind) and all(other == first for other in others)
    return first if alike else None


def _is_float(vector: Any) -> bool:
    return bool(vector.type.element == F32)


def broadcast(builder: Any, scalar: Any, lanes: int) -> Any:
    first = builder.insert_element(ir.VectorType(scalar.type, lanes)(ir.Undefined), scalar, I32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(I32, lanes)(None))


@primitive(types.int64)
def size_of(builder: Any, form: Format) -> Any:
    return I64(form.size_bytes)


@primitive(_new_vector)
def load(builder: Any, form: Format, address: Any, lanes: Any) -> Vector:
    """Consecutive elements, widened to 32 bits."""
    stored = ir.VectorType(form.stored, lanes.constant)
    return form.widen(builder, builder.load(pointer(builder, address, stored), align=1))


@primitive(_new_vector)
def load_one(builder: Any, form: Format, address: Any, lanes: Any) -> Vector:
    """One element in every lane."""
    stored = builder.load(pointer(builder, address, form.stored), align=1)
    return form.widen(builder, broadcast(builder, stored, lanes.constant))


def _four_vectors(form: Format, _address: Any, stride: Any, lanes: Any) -> Any:
    vector = _new_vector(form, stride, lanes)
    return vector and UniTuple(vector, 4)


@primitive(_four_vectors)
def transpose_four(builder: Any, form: Format, address: Any, stride: Any, lanes: Any) -> Any:
    """Four consecutive columns of rows that lie `stride` bytes apart, each with a row in a lane.

    Rows that are four apart are loaded side by side, so that no shuffle crosses 128 bits.
    """
    count, piece = lanes.constant, ir.VectorType(form.stored, 4)

    def shuffle(left: Any, right: Any, picks: list[int]) -> Any:
        return builder.shuffle_vector(left, right, ir.VectorType(I32, len(picks))(picks))

    def side_by_side(rows: range) -> Any:
        if len(rows) == 1:
            start = builder.add(address, builder.mul(stride, I64(rows[0])))
            return builder.load(pointer(builder, start, piece), align=1)
        halves = rows[: len(rows) // 2], rows[len(rows) // 2 :]
        left, right = map(side_by_side, halves)
        return shuffle(left, right, list(range(4 * len(rows))))

    def in_fours(left: Any, right: Any, picks: tuple[int, ...]) -> Any:
        """`picks` from 4 on are of `right`."""
        offsets = [pick % 4 + count * (pick // 4) for pick in picks]
        return shuffle(left, right, [at + each for at in range(0, count, 4) for each in offsets])

    a, b, c, d = (form.widen(builder, side_by_side(range(row, count, 4))) for row in range(4))
    pairs = [(in_fours(a, b, p), in_fours(c, d, p)) for p in ((0, 4, 1, 5), (2, 6, 3, 7))]
    columns = [in_fours(*pair, p) for pair in pairs for p in ((0, 1, 4, 5), (2, 3, 6, 7))]
    return cgutils.pack_array(builder, columns)


@primitive(_new_vector)
def splat(builder: Any, form: Format, number: Any, lanes: Any) -> Vector:
    """A float64 in every lane, as float32 or int32."""
    scalar = builder.fptrunc(number, F32) if form.is_float else builder.fptosi(number, I32)
    return broadcast(builder, scalar, lanes.constant)


@primitive(types.void)
def store(builder: Any, form: Format, address: Any, vector: Vector) -> None:
    """Consecutive elements, rounded to nearest even."""
    stored = form.narrow(builder, vector)
    builder.store(stored, pointer(builder, address, stored.type), align=1)


@primitive(types.boolean)
def overflows(builder: Any, form: Format, vector: Vector) -> Any:
    """Whether any lane would be stored as a NaN or an infinity."""
    if not form.is_float:
        return cgutils.false_bit
    sizes = magnitude_bits(builder, vector)
    name = f"llvm.vector.reduce.or.v{vector.type.count}i1"
    beyond = builder.icmp_signed(">=", sizes, sizes.type(form.overflow_bits))
    return call_llvm(builder, name, ir.IntType(1), beyond)


@primitive(VectorKind(_PEAK_LANES, True))
def no_peak(builder: Any) -> Vector:
    return ir.VectorType(F32, _PEAK_LANES)(None)


@primitive(lambda peak, _vector: peak)
def raise_peak(builder: Any, peak: Vector, vector: Vector) -> Vector:
    """The greatest magnitudes so far, NaN above all: one `overflows` at the end is then enough."""
    if not _is_float(vector):
        return peak
    lanes = ir.VectorType(I32, _PEAK_LANES)
    greatest, sizes = builder.bitcast(peak, lanes), magnitude_bits(builder, vector)
    for start in range(0, vector.type.count, _PEAK_LANES):
        picks = lanes([(start + lane) % vector.type.count for lane in range(_PEAK_LANES)])
        piece = builder.shuffle_vector(sizes, sizes, picks)
        greatest = builder.select(builder.icmp_signed(">", piece, greatest), piece, greatest)
    return builder.bitcast(greatest, peak.type)


@primitive(_same_vector, operator.add)
def _add(builder: Any, left: Vector, right: Vector) -> Vector:
    return builder.fadd(left, right) if _is_float(left) else builder.add(left, right)


@primitive(_same_vector, operator.sub)
def _subtract(builder: Any, left: Vector, right: Vector) -> Vector:
    return builder.fsub(left, right) if _is_float(left) else builder.sub(left, right)


@primitive(_same_vector, operator.mul)
def _multiply(builder: Any, left: Vector, right: Vector) -> Vector:
    return builder.fmul(left, right) if _is_float(left) else builder.mul(left, right)


@primitive(_same_vector, operator.truediv)
def _divide(builder: Any, left: Vector, right: Vector) -> Vector:
    return builder.fdiv(left, right) if _is_float(left) else builder.sdiv(left, right)


@primitive(_same_vector)
def multiply_add(builder: Any, left: Vector, right: Vector, total: Vector) -> Vector:
    """`left * right + total`, fused where the CPU can."""
    return call_llvm(builder, f"llvm.fmuladd.v{left.type.count}f32", left.type, left, right, total)


@primitive(_same_vector)
def square_root(builder: Any, vector: Vector) -> Vector:
    return call_llvm(builder, f"llvm.sqrt.v{vector.type.count}f32", vector.type, vector)


@primitive(types.float32)
def sum_lanes(builder: Any, vector: Vector) -> Any:
    """The sum of a power of two of float lanes: the upper half is added to the lower, and so on."""
    while half := vector.type.count // 2:
        picks = (ir.VectorType(I32, half)(list(range(at, at + half))) for at in (0, half))
        vector = builder.fadd(*(builder.shuffle_vector(vector, vector, pick) for pick in picks))
    return builder.extract_element(vector, I32(0))


@primitive(types.boolean)
def any_at_least(builder: Any, left: Vector, right: Vector) -> Any:
    """Of floats. A NaN compares false."""
    name = f"llvm.vector.reduce.or.v{left.type.count}i1"
    return call_llvm(builder, name, ir.IntType(1), builder.fcmp_ordered(">=", left, right))


@primitive(_same_vector)
def where_less(builder: Any, left: Vector, right: Vector, yes: Vector, no: Vector) -> Vector:
    """Of floats. A NaN compares false."""
    return builder.select(builder.fcmp_ordered("<", left, right), yes, no)


@primitive(_same_vector)
def minimum(builder: Any, earlier: Vector, later: Vector) -> Vector:
    return _choose(builder, "<", earlier, later)


@primitive(_same_vector)
def maximum(builder: Any, earlier: Vector, later: Vector) -> Vector:
    return _choose(builder, ">", earlier, later)


def _choose(builder: Any, better: str, earlier: Vector, later: Vector) -> Vector:
    """A NaN wins; a tie, such as 0.0 against -0.0, goes to `earlier`."""
    if not _is_float(earlier):
        return builder.select(builder.icmp_signed(better, later, earlier), later, earlier)
    is_nan = builder.fcmp_unordered("uno", later, later)
    wins = builder.or_(builder.fcmp_ordered(better, later, earlier), is_nan)
    return builder.select(wins, later, earlier)
