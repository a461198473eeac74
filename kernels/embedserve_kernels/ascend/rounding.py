"""Stochastic rounding, as `embedserve_kernels.rounding` defines it.

Integers are signed here, so a mask after each shift clears the copies of the sign.
"""

import triton.language as tl

from .. import rounding
from .language import load_row, store_row
from .launch import as_int32, device_function

COUNT_LIMIT = tl.constexpr(float(rounding.COUNT_LIMIT))
GAMMA = tl.constexpr(as_int32(rounding.GAMMA))
FIRST_FACTOR = tl.constexpr(as_int32(rounding.MIX_FACTORS[0]))
SECOND_FACTOR = tl.constexpr(as_int32(rounding.MIX_FACTORS[1]))
LEAST_NORMAL_FLOAT16 = tl.constexpr(2.0**-14)


@device_function
def mix(word: tl.tensor) -> tl.tensor:
    word = (word ^ ((word >> 16) & 0xFFFF)) * FIRST_FACTOR
    word = (word ^ ((word >> 13) & 0x7_FFFF)) * SECOND_FACTOR
    return word ^ ((word >> 16) & 0xFFFF)


@device_function
def next_stream(
    place: tl.tensor, mixed_seed: tl.tensor, key: tl.tensor, LANES: tl.constexpr
) -> tl.tensor:
    """Advance the count of steps at `place`, and give what this step's draws come from."""
    counts = load_row(place, 1, LANES)
    counts = tl.where((counts >= 0) & (counts < COUNT_LIMIT), counts, 0.0) + 1
    store_row(place, 1, counts)
    count = tl.max(counts, 0).to(tl.int32)  # the other lanes hold 1
    return mix(mix(mix(mixed_seed ^ key.to(tl.int32)) ^ (key >> 32).to(tl.int32)) ^ count)


@device_function
def round_by_draws(
    row: tl.tensor, stream: tl.tensor, column: tl.tensor, dtype: tl.constexpr
) -> tl.tensor:
    """The float32 `row`, which starts at `column`, moved to its neighbours in the half `dtype`."""
    draws = mix(stream + (column.to(tl.int32) + tl.arange(0, row.shape[0])) * GAMMA)
    bits = row.to(tl.int32, bitcast=True)
    size = bits & 0x7FFF_FFFF
    if dtype == tl.bfloat16:
        rounded = (size + ((draws >> 16) & 0xFFFF)) & -0x1_0000
        in_range = size < 0x7F7F_0000
    else:
        magnitude = size.to(tl.float32, bitcast=True)
        lift = tl.where(magnitude < LEAST_NORMAL_FLOAT16, LEAST_NORMAL_FLOAT16, 0.0)
        lifted = (magnitude + lift).to(tl.int32, bitcast=True)
        lifted = (lifted + ((draws >> 19) & 0x1FFF)) & -0x2000
        rounded = (lifted.to(tl.float32, bitcast=True) - lift).to(tl.int32, bitcast=True)
        in_range = size < 0x477F_E000
    return tl.where(in_range, rounded | (bits ^ size), bits).to(tl.float32, bitcast=True)
