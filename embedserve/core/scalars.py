"""Checks of single arguments: names, counts and numbers."""

from contextlib import suppress
from numbers import Integral, Real

import numpy as np

from embedserve.core.errors import InvalidArgument
from embedserve.core.limits import MAX_NAME_BYTES

FLOAT32_MAX = float(np.finfo(np.float32).max)


def as_name(value: object, what: str) -> str:
    if not (
        isinstance(value, str) and value.isprintable() and 0 < len(value.encode()) <= MAX_NAME_BYTES
    ):
        raise InvalidArgument(
            f"{what} must be 1 to {MAX_NAME_BYTES} bytes of printable text; got {value!r:.80}"
        )
    return value


def as_integer(value: object, what: str, low: int, high: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise InvalidArgument(f"{what} must be an integer from {low} to {high}; got {value!r:.80}")
    return int(value)


def as_number(value: object, what: str) -> float:
    with suppress(OverflowError):
        if isinstance(value, float | Real) and abs(number := float(value)) <= FLOAT32_MAX:
            return number
    raise InvalidArgument(f"{what} must be a number, finite in float32; got {value!r:.80}")


def as_flag(value: object, what: str) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise InvalidArgument(f"{what} must be True or False; got {value!r:.80}")
    return bool(value)
