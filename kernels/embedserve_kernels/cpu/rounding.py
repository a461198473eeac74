"""Stochastic rounding, as `embedserve_kernels.rounding` defines it."""

from typing import Any

from llvmlite import ir
from numba.core import types

from embedserve_kernels.cpu.formats import BFloat16, Float16, Format, like, magnitude_bits
from embedserve_kernels.cpu.intrinsics import I32, I64, primitive
from embedserve_kernels.cpu.simd import Vector, broadcast
from embedserve_kernels.rounding import GAMMA, MIX_FACTORS

_LARGEST_BFLOAT16, _LARGEST_FLOAT16 = 0x7F7F_0000, 0x477F_E000  # as float32's bits
_LEAST_NORMAL_FLOAT16 = 2.0**-14


@primitive(types.int64)
def stream_of(builder: Any, mixed_seed: Any, key: Any, count: Any) -> Any:
    stream = builder.trunc(mixed_seed, I32)
    for word in (key, builder.lshr(key, I64(32)), count):
        stream = _mix(builder, builder.xor(stream, builder.trunc(word, I32)))
    return builder.zext(stream, I64)


@primitive(lambda _form, vector, *_: vector)
def round_by_draws(builder: Any, form: Format, vector: Vector, stream: Any, column: Any) -> Vector:
    """The lanes, which start at `column`, each moved to one of its two neighbours in `form`."""
    if not isinstance(form, BFloat16 | Float16):
        return vector
    lanes, integers, floats = vector.type.count, like(vector, I32), vector.type
    first = builder.trunc(builder.add(stream, builder.mul(column, I64(GAMMA))), I32)
    ramp = ir.Constant(integers, [lane * GAMMA % 2**32 for lane in range(lanes)])
    draws = _mix(builder, builder.add(broadcast(builder, first, lanes), ramp))
    size = magnitude_bits(builder, vector)
    if isinstance(form, BFloat16):
        largest, rounded = _LARGEST_BFLOAT16, _add_and_clear(builder, size, draws, 16)
    else:
        magnitude, least = builder.bitcast(size, floats), floats(_LEAST_NORMAL_FLOAT16)
        lift = builder.select(builder.fcmp_ordered("<", magnitude, least), least, floats(0.0))
        lifted = builder.bitcast(builder.fadd(magnitude, lift), integers)
        lifted = builder.bitcast(_add_and_clear(builder, lifted, draws, 13), floats)
        largest, rounded = _LARGEST_FLOAT16, builder.bitcast(builder.fsub(lifted, lift), integers)
    sign = builder.xor(builder.bitcast(vector, integers), size)
    signed = builder.bitcast(builder.or_(rounded, sign), floats)
    return builder.select(builder.icmp_signed("<", size, integers(largest)), signed, vector)


def _add_and_clear(builder: Any, bits: Any, draws: Any, places: int) -> Any:
    total = builder.add(bits, builder.lshr(draws, bits.type(32 - places)))
    return builder.and_(total, bits.type(-1 << places))


def _mix(builder: Any, word: Any) -> Any:
    for shift, factor in zip((16, 13), MIX_FACTORS, strict=True):
        word = builder.xor(word, builder.lshr(word, word.type(shift)))
        word = builder.mul(word, word.type(factor))
    return builder.xor(word, builder.lshr(word, word.type(16)))
