"""What a load test found."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from embedserve.client.rates import ProcessRates
from embedserve.loadtest.settings import Settings

Limit: TypeAlias = Literal["server", "generator", "workers", "pauses"]


@dataclass(frozen=True)
class Measurement:
    """`percentiles_ms` is by percentile, as text, such as "99.9"."""

    requests: int
    rows: int
    requests_per_s: float
    rows_per_s: float
    p50_ms: float
    p99_ms: float
    p999_ms: float
    max_ms: float
    percentiles_ms: dict[str, float]


@dataclass(frozen=True)
class Trial:
    """One stretch of load, at a `rate` or in a closed loop.

    `unsent` counts an open loop's requests that were still waiting when it gave up.
    `generator_cpu_share` is of one core, in the generator's busiest process. Of the workers' time,
    they waited for a core in `generator_starved_share`, and had a request out in
    `workers_busy_share`.
    `server` has the processes' own figures, if they give any, and `lags_s` is by follower.
    """

    rate: float | None
    elapsed_s: float
    unsent: int
    total: Measurement
    operations: dict[str, Measurement]
    generator_cpu_share: float
    generator_starved_share: float
    workers_busy_share: float
    server: list[ProcessRates]
    lags_s: dict[str, float | None]

    @property
    def server_busy_share(self) -> float | None:
        """Of its busiest process."""
        return max((process.busy_share for process in self.server), default=None)

    @property
    def missed_share(self) -> float:
        """Of all keys that the servers were asked for meanwhile."""
        missed = sum((each.missed_share or 0) * each.rows_read_per_s for each in self.server)
        return missed / (sum(each.rows_read_per_s for each in self.server) or 1)

    def keeps(self, p99_ms: float) -> bool:
        return not self.unsent and self.total.p99_ms <= p99_ms


@dataclass(frozen=True)
class Report:
    """`curve` has every trial, in the order run. The other figures are those of `curve[shown]`.

    `max_rate` is what a search found: 0 if no rate kept the latency, and None without a search.
    `limited_by` is what ran out, if anything did. `scratch_rows` were verified, if `verified`.
    """

    settings: Settings
    shards: int
    route: str
    mode: str
    elapsed_s: float
    unsent: int
    total: Measurement
    operations: dict[str, Measurement]
    verified: bool
    differences: list[str]
    server_version: str
    scratch_rows: int
    max_rate: float | None
    limited_by: Limit | None
    notes: list[str]
    shown: int
    curve: list[Trial]
