"""What a row that does not exist reads as: a function of (seed, key, column)."""

import hashlib
from dataclasses import dataclass
from typing import TypeAlias

from embedserve.core.errors import InvalidArgument
from embedserve.core.scalars import as_integer, as_number

# The generator's uniform numbers have 32 bits, which puts its furthest normal one at 6.34.
_MAX_DEVIATIONS = 6.4


@dataclass(frozen=True, kw_only=True)
class Normal:
    """Normally distributed elements. Without a seed, one is derived from the table's name."""

    mean: float = 0.0
    std: float = 1.0
    seed: int | None = None

    def __post_init__(self) -> None:
        _normalize(self, "mean", "std")
        if self.std < 0:
            raise InvalidArgument(f"Normal's std must not be negative; got {self.std}")

    @property
    def largest(self) -> float:
        return abs(self.mean) + _MAX_DEVIATIONS * self.std


@dataclass(frozen=True)
class Uniform:
    """Elements spread evenly from `low` to `high`. Seeded as `Normal` is."""

    low: float = 0.0
    high: float = 1.0
    seed: int | None = None

    def __post_init__(self) -> None:
        _normalize(self, "low", "high")
        if self.low > self.high:
            raise InvalidArgument(f"Uniform's low, {self.low}, is above its high, {self.high}")

    @property
    def largest(self) -> float:
        return max(abs(self.low), abs(self.high))


Initializer: TypeAlias = Normal | Uniform


def seed_from_name(name: str) -> int:
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:8], "little")


def _normalize(initializer: Initializer, *fields: str) -> None:
    kind = type(initializer).__name__
    for field in fields:
        number = as_number(getattr(initializer, field), f"{kind}'s {field}")
        object.__setattr__(initializer, field, number)
    if initializer.seed is not None:
        seed = as_integer(initializer.seed, f"{kind}'s seed", 0, 2**64 - 1)
        object.__setattr__(initializer, "seed", seed)
