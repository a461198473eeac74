"""The element types of tensors, and the instructions that convert them to and from 32 bits.

A kernel takes a `Format` as an argument, and is compiled once for each that it is given.
"""

from typing import Any

import torch
from llvmlite import ir
from numba.core.imputils import lower_constant
from numba.extending import NativeValue, models, register_model, typeof_impl, unbox

from embedserve_kernels.cpu.host import CONVERTS_FLOAT16
from embedserve_kernels.cpu.intrinsics import I16, I32, CompileTimeType

F32 = ir.FloatType()
_MAGNITUDE, _INFINITY = 0x7FFF_FFFF, 0x7F80_0000


class Format(CompileTimeType):
    """Both a Numba type and that type's only value. Conversions take and give LLVM vectors."""

    stored: Any = F32
    size_bytes = 4
    is_float = True
    overflow_bits = _INFINITY  # the least float32 that is not finite once narrowed

    def __init__(self) -> None:
        super().__init__(type(self).__name__)

    @property
    def _numba_type_(self) -> "Format":
        return self

    def operand(self, value: Any) -> "Format":
        return self

    def widen(self, builder: Any, stored: Any) -> Any:
        return stored

    def narrow(self, builder: Any, wide: Any) -> Any:
        return wide


class Float32(Format):
    pass


class Int32(Format):
    stored = I32
    is_float = False


class BFloat16(Format):
    stored = I16
    size_bytes = 2
    overflow_bits = 0x7F7F_8000

    def widen(self, builder: Any, stored: Any) -> Any:
        bits = builder.zext(stored, like(stored, I32))
        return builder.bitcast(builder.shl(bits, bits.type(16)), like(stored, F32))

    def narrow(self, builder: Any, wide: Any) -> Any:
        bits = builder.bitcast(wide, like(wide, I32))
        is_nan = builder.fcmp_unordered("uno", wide, wide)
        is_odd = builder.icmp_unsigned("!=", builder.and_(bits, bits.type(1 << 16)), bits.type(0))
        rounded = builder.add(bits, builder.select(is_odd, bits.type(0x8000), bits.type(0x7FFF)))
        rounded = builder.select(is_nan, bits.type(0x7FC0_0000), rounded)
        # One shuffle takes the upper halves, where shifting and truncating would take several.
        count = wide.type.count
        halves = builder.bitcast(rounded, ir.VectorType(I16, 2 * count))
        uppers = ir.VectorType(I32, count)(list(range(1, 2 * count, 2)))
        return builder.shuffle_vector(halves, halves, uppers)


class Float16(Format):
    stored = I16
    size_bytes = 2
    overflow_bits = 0x477F_F000  # 65520

    def widen(self, builder: Any, stored: Any) -> Any:
        halves = builder.bitcast(stored, like(stored, ir.HalfType()))
        return builder.fpext(halves, like(stored, F32))

    def narrow(self, builder: Any, wide: Any) -> Any:
        return builder.bitcast(builder.fptrunc(wide, like(wide, ir.HalfType())), like(wide, I16))


class SoftwareFloat16(Float16):
    """The same conversions without the instructions for them."""

    _REBIAS = (127 - 15) << 23
    _LEAST_NORMAL = 0x3880_0000  # 2 ** -14
    _ONE_HALF = 0x3F00_0000  # its last place is 2 ** -24, the step between float16 subnormals

    def widen(self, builder: Any, stored: Any) -> Any:
        integers, floats = like(stored, I32), like(stored, F32)
        bits = builder.zext(stored, integers)
        size = builder.and_(bits, integers(0x7FFF))
        shifted = builder.shl(size, integers(13))
        subnormal = builder.fmul(builder.sitofp(size, floats), floats(2.0**-24))
        wide = builder.add(shifted, integers(self._REBIAS))
        for test, limit, special in (
            ("<", 0x0400, builder.bitcast(subnormal, integers)),
            (">=", 0x7C00, builder.or_(shifted, integers(_INFINITY))),
        ):
            wide = builder.select(builder.icmp_signed(test, size, integers(limit)), special, wide)
        sign = builder.shl(builder.xor(bits, size), integers(16))
        return builder.bitcast(builder.or_(wide, sign), floats)

    def narrow(self, builder: Any, wide: Any) -> Any:
        integers, size = like(wide, I32), magnitude_bits(builder, wide)
        aligned = builder.fadd(builder.bitcast(size, wide.type), wide.type(0.5))
        subnormal = builder.sub(builder.bitcast(aligned, integers), integers(self._ONE_HALF))
        half = _shift_to_even(builder, builder.sub(size, integers(self._REBIAS)), 13)
        for test, limit, special in (
            ("<", self._LEAST_NORMAL, subnormal),
            (">=", self.overflow_bits, integers(0x7C00)),
            (">", _INFINITY, integers(0x7E00)),
        ):
            half = builder.select(builder.icmp_signed(test, size, integers(limit)), special, half)
        sign = builder.lshr(builder.xor(builder.bitcast(wide, integers), size), integers(16))
        return builder.trunc(builder.or_(half, sign), like(wide, I16))


def like(vector: Any, element: Any) -> Any:
    """The type with as many lanes as `vector`."""
    return ir.VectorType(element, vector.type.count)


def magnitude_bits(builder: Any, floats: Any) -> Any:
    integers = like(floats, I32)
    return builder.and_(builder.bitcast(floats, integers), integers(_MAGNITUDE))


def _shift_to_even(builder: Any, bits: Any, places: int) -> Any:
    """`bits >> places`, rounded to nearest, ties to even."""
    is_odd = builder.and_(builder.lshr(bits, bits.type(places)), bits.type(1))
    almost_half = bits.type((1 << (places - 1)) - 1)
    return builder.lshr(builder.add(builder.add(bits, almost_half), is_odd), bits.type(places))


for _class in (Float32, Int32, BFloat16, Float16, SoftwareFloat16):
    register_model(_class)(models.OpaqueModel)
typeof_impl.register(Format)(lambda form, _context: form)
unbox(Format)(lambda _kind, _object, call: NativeValue(call.context.get_dummy_value()))
lower_constant(Format)(lambda context, *_: context.get_dummy_value())

FLOAT32 = Float32()
FORMATS: dict[torch.dtype, Format] = {
    torch.float32: FLOAT32,
    torch.float16: Float16() if CONVERTS_FLOAT16 else SoftwareFloat16(),
    torch.bfloat16: BFloat16(),
    torch.int32: Int32(),
}
