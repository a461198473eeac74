"""The definition of stochastic rounding, which every backend follows bit for bit.

A row's last number of state counts its steps. Each step first advances it, to 1 if it holds
anything outside [0, `COUNT_LIMIT`). Without that count, a row that one step leaves unchanged would
meet the same draw for ever. With `mix` for MurmurHash3's finalizer, and all in 32 bits:

    stream = mix(mix(mix(mix_seed(seed) ^ low half of key) ^ high half of key) ^ count)
    draw   = mix(stream + column * GAMMA)

The draw's top bits, as many as the row's type lacks, are added to the float32 result's bits, and
that many low bits are then cleared. float16's subnormals are evenly spaced, so its least normal
number is added to them before, and subtracted after. Magnitudes from the type's largest upwards,
and NaNs, are left to round to nearest: a draw never causes an overflow.
"""

COUNT_LIMIT = 2**24  # float32 cannot count further
GAMMA = 0x9E37_79B9
MIX_FACTORS = (0x85EB_CA6B, 0xC2B2_AE35)
LOW_HALF = 0xFFFF_FFFF


def mix_seed(seed: int) -> int:
    """A seed of 64 bits as the 32 that kernels start from."""
    return _mix(_mix(seed & LOW_HALF) ^ seed >> 32 & LOW_HALF)


def _mix(word: int) -> int:
    word = (word ^ word >> 16) * MIX_FACTORS[0] & LOW_HALF
    word = (word ^ word >> 13) * MIX_FACTORS[1] & LOW_HALF
    return word ^ word >> 16
