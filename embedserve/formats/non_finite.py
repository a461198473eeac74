"""Writes rows that hold infinities or NaN.

A push must be finite, but its result may overflow. So such a row is set with finite stand-ins,
which two multiplications turn into what they stand for. Every other element is multiplied by 1.
"""

import numpy as np

from embedserve import Writer
from embedserve.core.dtypes import Array, Keys

_STAND_IN = 2
_OVERFLOWING = np.finfo(np.float32).max  # times the stand-in, it is infinite in every type


def finite_stand_ins(rows: Array) -> Array:
    with np.errstate(invalid="ignore"):
        bad = ~np.isfinite(rows)
    if not bad.any():
        return rows
    stand_ins = rows.copy()
    stand_ins[bad] = np.where(np.signbit(rows[bad]), -_STAND_IN, _STAND_IN)
    return stand_ins


def set_rows(writer: Writer, keys: Keys, rows: Array) -> None:
    """As `writer.set`, for (n,) keys and (n, dim) rows of any values."""
    stand_ins = finite_stand_ins(rows)
    writer.set(keys, stand_ins)
    if stand_ins is rows:
        return
    # Of equal keys the last was set, and only that one may be multiplied.
    last = len(keys) - 1 - np.unique(keys[::-1], return_index=True)[1]
    wide = rows[last].astype(np.float32)
    for marked, factor in ((~np.isfinite(wide), _OVERFLOWING), (np.isnan(wide), 0)):
        if (some := marked.any(axis=1)).any():
            factors = np.where(marked[some], factor, 1).astype(np.float32)
            writer.reduce(keys[last][some], factors, "mul")
