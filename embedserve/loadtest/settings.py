"""What a load test sends, and how fast."""

from dataclasses import dataclass

from embedserve import InvalidArgument
from embedserve.core.dtypes import dtype_name
from embedserve.core.limits import MAX_DIM, MAX_STEPS_AHEAD
from embedserve.core.scalars import as_integer

DISTRIBUTIONS = ("uniform", "zipf")
_MAX_BATCH_ELEMENTS = 2**26
_YEAR_S = 365 * 86_400

_INTEGER_RANGES = {
    "keys": (1, 10**9),
    "dim": (1, MAX_DIM),
    "batch": (1, 2**20),
    # Each worker needs a batch of its own, and bfloat16 has exact room for 127 on one key.
    "concurrency": (1, 127),
    "window": (1, MAX_STEPS_AHEAD),
    "projection_dim": (1, MAX_DIM),
    "bag_size": (1, MAX_DIM),  # as for dim, a sum of that many must stay exact
    "seed": (0, 2**64 - 1),
}
_NUMBER_RANGES = {
    "duration_s": (0.001, _YEAR_S),
    "warmup_s": (0, _YEAR_S),
    "rate": (0.001, 10**7),
    "read_share": (0, 1),
    "zipf_exponent": (0, 10),
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """`rate`, in requests a second, opens the loop. A `window` above 1 pipelines pushes."""

    workload: str = "push"
    read_share: float = 0.5
    duration_s: float = 10
    warmup_s: float = 1
    rate: float | None = None
    concurrency: int = 4
    window: int = 1
    batch: int = 4096
    keys: int = 1_000_000
    distribution: str = "uniform"
    zipf_exponent: float = 1.1
    seed: int = 0
    dim: int = 64
    dtype: str = "float32"
    deterministic: bool | None = None
    projection_dim: int = 32
    bag_size: int = 16

    def __post_init__(self) -> None:
        for name, bounds in _INTEGER_RANGES.items():
            as_integer(getattr(self, name), _spoken(name), *bounds)
        for name, (low, high) in _NUMBER_RANGES.items():
            value = getattr(self, name)
            if value is not None and not low <= value <= high:
                raise InvalidArgument(f"{_spoken(name)} must be from {low} to {high}; got {value}")
        dtype_name(self.dtype)
        if self.distribution not in DISTRIBUTIONS:
            choices = ", ".join(DISTRIBUTIONS)
            raise InvalidArgument(
                f"distribution must be one of {choices}; got {self.distribution!r}"
            )
        if self.batch * self.dim > _MAX_BATCH_ELEMENTS:
            raise InvalidArgument(f"batch times dim must be at most {_MAX_BATCH_ELEMENTS}")
        if self.window > 1 and (self.rate or self.workload not in ("push", "gradients")):
            raise InvalidArgument(
                "a window above 1 needs the push or gradients workload, without a rate"
            )


def _spoken(name: str) -> str:
    return name.removesuffix("_s").replace("_", "-")
