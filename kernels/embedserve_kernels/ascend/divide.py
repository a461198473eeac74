"""Correctly rounded division of float32 by a count.

The chip's own division may be off by one in the last place and flushes subnormals to zero, and
`tl.div_rn` compiles to that same instruction. A mean must have the same bytes on every backend, so
the significand is divided as an integer.
"""

import triton.language as tl

from .launch import device_function

FRACTION_BITS = tl.constexpr(23)
BIAS = tl.constexpr(127)
NOT_FINITE = tl.constexpr(255)


@device_function
def divide(row: tl.tensor, count: tl.tensor) -> tl.tensor:
    """`row / float32(count)` for a positive count, rounded to nearest even."""
    float_count = count.to(tl.float32)
    divisor = float_count.to(tl.int64)
    divisor_length = (float_count.to(tl.int32, bitcast=True) >> FRACTION_BITS) - BIAS + 1

    raw = row.to(tl.int32, bitcast=True)
    magnitude = raw & 0x7FFFFFFF
    exponent = magnitude >> FRACTION_BITS
    # A subnormal has the scale of exponent 1, without the leading bit.
    binades = tl.maximum(exponent, 1) - 1
    significand = magnitude - (binades << FRACTION_BITS)

    # Shift as far as gives a quotient of 24 bits, or as the exponent can pay for.
    divisor_significand = (float_count.to(tl.int32, bitcast=True) & 0x7FFFFF) | 0x800000
    shift = tl.where(significand < divisor_significand, divisor_length, divisor_length - 1)
    shift = tl.minimum(shift, binades)
    dividend = significand.to(tl.int64) << shift.to(tl.int64)
    quotient = dividend // divisor
    round_up = 2 * (dividend - quotient * divisor) + (quotient & 1) > divisor

    # The quotient's leading bit carries into the exponent.
    result = ((binades - shift) << FRACTION_BITS) + quotient.to(tl.int32) + round_up.to(tl.int32)
    signed = result | (raw ^ magnitude)
    return tl.where(exponent == NOT_FINITE, raw, signed).to(tl.float32, bitcast=True)
