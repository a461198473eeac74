"""When a row was last written, as `Recency` and stored files keep it."""

import numpy as np

from embedserve.core.dtypes import Array

# Stamps are finer than the clock, so that the batches of one millisecond keep their order.
STAMPS_PER_MS = 1_024


def shifted_stamps(stamps: Array, shift_ms: int) -> Array:
    """No stamp becomes 0, which stands for a slot that is not in use."""
    return np.asarray(np.maximum(stamps + shift_ms * STAMPS_PER_MS, 1))
