"""What a load test sends, and how fast."""

from dataclasses import dataclass, replace

from embedserve import InvalidArgument
from embedserve.core.dtypes import dtype_name
from embedserve.core.limits import MAX_DIM, MAX_STEPS_AHEAD
from embedserve.core.scalars import as_integer
from embedserve.loadtest.shape import MAX_BATCH, MAX_ROWS, Shape, TableShape

DISTRIBUTIONS = ("uniform", "zipf")
REPLACED_BY_SHAPE = (
    *("workload", "read_share", "batch", "keys", "distribution", "zipf_exponent"),
    *("dim", "dtype", "projection_dim", "bag_size"),
)
_MAX_BATCH_ELEMENTS = 2**26
_YEAR_S = 365 * 86_400
# Each worker needs a batch of its own, and bfloat16 has exact room for 127 on one key.
_MAX_WORKERS = 127

_INTEGER_RANGES = {
    "keys": (1, MAX_ROWS),
    "dim": (1, MAX_DIM),
    "batch": (1, MAX_BATCH),
    "concurrency": (1, _MAX_WORKERS),
    "processes": (1, _MAX_WORKERS),
    "window": (1, MAX_STEPS_AHEAD),
    "projection_dim": (1, MAX_DIM),
    "bag_size": (1, MAX_DIM),  # as for dim, a sum of that many must stay exact
    "seed": (0, 2**64 - 1),
}
_NUMBER_RANGES = {
    "duration_s": (0.001, _YEAR_S),
    "warmup_s": (0, _YEAR_S),
    "rate": (0.001, 10**7),
    "p99_under_ms": (0.001, 3_600_000),
    "read_share": (0, 1),
    "zipf_exponent": (0, 10),
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """`rate`, in requests per second, opens the loop. A `window` above 1 pipelines pushes.

    A `shape` takes the place of the workload and of its one table, and `replay` is the path of a
    trace of its keys. `concurrency` is for each process. Reads go to the `followers`, if any.
    With `poisson`, an open loop's requests come at random times, and are not evenly spaced.
    """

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
    shape: Shape | None = None
    replay: str | None = None
    p99_under_ms: float | None = None
    poisson: bool = False
    processes: int = 1
    followers: tuple[str, ...] = ()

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
        self._check_combinations()

    @property
    def workers(self) -> int:
        return self.concurrency * self.processes

    def for_table(self, table: TableShape) -> "Settings":
        """Those of a run on that one table of the shape, whose `dim` is known."""
        assert table.dim
        try:
            return replace(
                self,
                keys=table.rows,
                dim=table.dim,
                batch=table.batch,
                dtype=table.dtype or "float32",
                bag_size=table.bag_size or 1,
                distribution="uniform" if table.zipf_exponent is None else "zipf",
                zipf_exponent=table.zipf_exponent or 0,
            )
        except InvalidArgument as error:
            raise InvalidArgument(f"table {table.name!r}: {error}") from None

    def _check_combinations(self) -> None:
        only_pushes = self.workload in ("push", "gradients") and not self.shape
        if self.window > 1 and (self.rate or self.p99_under_ms or not only_pushes):
            raise InvalidArgument(
                "a window above 1 needs the push or gradients workload, without a rate"
            )
        if self.workers > _MAX_WORKERS:
            raise InvalidArgument(f"concurrency times processes must be at most {_MAX_WORKERS}")
        if self.workers < len(self.followers):
            raise InvalidArgument("each follower needs a worker; raise the concurrency")
        if self.rate and self.p99_under_ms:
            raise InvalidArgument("p99-under searches for the rate, so it cannot be given one")
        if self.poisson and not (self.rate or self.p99_under_ms):
            raise InvalidArgument("poisson arrivals need a rate, or p99-under")
        if self.replay and not self.shape:
            raise InvalidArgument("a trace to replay needs a shape, which describes its tables")


def _spoken(name: str) -> str:
    return name.removesuffix("_s").removesuffix("_ms").replace("_", "-")
