"""Random keys in `[0, key_count)`."""

import numpy as np

from embedserve.core.dtypes import Keys

ZIPF_EXPONENT = 1.05
_SCATTERING_PRIME = 2_654_435_761

Shape = int | tuple[int, ...]


def uniform(random: np.random.Generator, key_count: int, shape: Shape) -> Keys:
    return random.integers(0, key_count, shape)


def zipf(
    random: np.random.Generator, key_count: int, shape: Shape, exponent: float = ZIPF_EXPONENT
) -> Keys:
    """The hot keys lie far apart, as their rows would in memory."""
    power = 1 - exponent
    ranks = (1 + random.random(shape) * ((key_count + 1) ** power - 1)) ** (1 / power)
    keys: Keys = ranks.astype(np.int64) * _SCATTERING_PRIME % key_count
    return keys
