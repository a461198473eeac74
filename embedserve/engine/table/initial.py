"""Initial rows. The generator is part of the format: docs/format.md defines it, with test vectors.

It uses only operations that IEEE 754 rounds exactly, so every machine makes the same bits.
"""

import math

import numpy as np

from embedserve.core.dtypes import Array, Keys
from embedserve.core.hashing import GAMMA
from embedserve.core.initializers import Initializer, Normal
from embedserve.engine.index.hashing import mix
from embedserve_kernels.cpu.jit import inline, kernel

# Peter Acklam's rational approximation of the normal quantile, highest power first.
# fmt: off
_CENTRE_TOP = (-39.69683028665376, 220.9460984245205, -275.9285104469687, 138.357751867269,
               -30.66479806614716, 2.506628277459239)
_CENTRE_BOTTOM = (-54.47609879822406, 161.5858368580409, -155.6989798598866, 66.80131188771972,
                  -13.28068155288572, 1.0)
_TAIL_TOP = (-0.007784894002430293, -0.3223964580411365, -2.400758277161838, -2.549732539343734,
             4.374664141464968, 2.938163982698783)
_TAIL_BOTTOM = (0.0, 0.007784695709041462, 0.3224671290700398, 2.445134137142996,
                3.754408661907416, 1.0)
# fmt: on
_TAIL = 0.02425
_LN_2 = 0.6931471805599453
_ATANH_SERIES = tuple(1 / (2 * power + 1) for power in range(15, -1, -1))


def initial_rows(initializer: Initializer, keys: Keys, dim: int) -> Array:
    """The (keys, dim) float32 values that these keys start from."""
    rows = np.empty((len(keys), dim), np.float32)
    seed, scratch = np.uint64(initializer.seed or 0), np.empty(dim, np.float64)
    if isinstance(initializer, Normal):
        _normal_rows(keys, seed, initializer.mean, initializer.std, scratch, rows)
    else:
        _uniform_rows(keys, seed, initializer.low, initializer.high, scratch, rows)
    return rows


@inline
def _draw(seed: np.uint64, key: int, draws: Array) -> None:
    """One number in (0, 1) for each column."""
    state = mix(mix(seed) ^ np.uint64(key))
    for column in range(len(draws)):
        high = np.int64(mix(state + np.uint64(column) * GAMMA) >> np.uint64(32))
        draws[column] = (high + 0.5) * 2.0**-32


@inline
def _horner(c: tuple[float, ...], x: float) -> float:
    return ((((c[0] * x + c[1]) * x + c[2]) * x + c[3]) * x + c[4]) * x + c[5]


@inline
def _log(x: float) -> float:
    """The natural logarithm by its series, since C libraries differ in the last bit."""
    fraction, exponent = math.frexp(x)
    s = (fraction - 1.0) / (fraction + 1.0)
    total = 0.0
    for coefficient in _ATANH_SERIES:
        total = total * (s * s) + coefficient
    return exponent * _LN_2 + 2.0 * s * total


@kernel
def _uniform_rows(
    keys: Keys, seed: np.uint64, low: float, high: float, draws: Array, rows: Array
) -> None:
    for i in range(len(keys)):
        _draw(seed, keys[i], draws)
        for column in range(len(draws)):
            rows[i, column] = low + (high - low) * draws[column]


@kernel
def _normal_rows(
    keys: Keys, seed: np.uint64, mean: float, std: float, draws: Array, rows: Array
) -> None:
    for i in range(len(keys)):
        _draw(seed, keys[i], draws)
        for column in range(len(draws)):  # without a branch, so that it vectorises
            q = draws[column] - 0.5
            z = q * _horner(_CENTRE_TOP, q * q) / _horner(_CENTRE_BOTTOM, q * q)
            rows[i, column] = mean + std * z
        for column in range(len(draws)):
            p = min(draws[column], 1.0 - draws[column])
            if p < _TAIL:
                r = math.sqrt(-2.0 * _log(p))
                z = _horner(_TAIL_TOP, r) / _horner(_TAIL_BOTTOM, r)
                rows[i, column] = mean + std * (z if draws[column] < 0.5 else -z)
