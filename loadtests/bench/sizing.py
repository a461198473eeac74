"""A model of large deployments, from the processor time measured on one machine.

A call sends one message to every shard. So more shards divide a call's rows, but each still pays
the fixed cost of a message for every call, and only larger batches lower that.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

GIB = 2**30
# As loadtests.memory measures them, for rows of 64 float32.
ROW_BYTES, EMPTY_SHARD_BYTES = 297, 458 * 2**20


class Usage(NamedTuple):
    """The processor time that one call took."""

    shards: int
    rows: int
    seconds: float


@dataclass(frozen=True)
class Cost:
    message_s: float
    row_s: float

    @classmethod
    def fit(cls, usages: Sequence[Usage]) -> Self:
        """With the least squared relative error, so that cheap calls count as much as dear ones."""
        shares = [(usage.shards / usage.seconds, usage.rows / usage.seconds) for usage in usages]
        costs = np.linalg.lstsq(np.array(shares), np.ones(len(usages)), rcond=None)[0]
        return cls(*costs.tolist())

    def call_s(self, shards: int, rows: int) -> float:
        return shards * self.message_s + rows * self.row_s

    def worst_error(self, usages: Sequence[Usage]) -> float:
        return max(abs(self.call_s(shards, rows) / seconds - 1) for shards, rows, seconds in usages)


Costs = Mapping[str, Cost]  # by operation


@dataclass(frozen=True)
class Deployment:
    """`rows_per_second` is by operation. A shard is taken to have one core, as its Python has."""

    rows: int
    rows_per_second: Mapping[str, float]
    rows_per_call: int
    shard_bytes: int = 64 * GIB
    most_memory_used: float = 0.75
    most_core_used: float = 0.6

    def cores(self, costs: Costs, shards: int) -> float:
        return sum(
            rate / self.rows_per_call * costs[operation].call_s(shards, self.rows_per_call)
            for operation, rate in self.rows_per_second.items()
        )

    def memory_bytes(self, shards: int) -> int:
        return self.rows * ROW_BYTES + shards * EMPTY_SHARD_BYTES

    def shards_for_memory(self) -> int:
        room_bytes = self.most_memory_used * self.shard_bytes - EMPTY_SHARD_BYTES
        return math.ceil(self.rows * ROW_BYTES / room_bytes)

    def shards_for_traffic(self, costs: Costs) -> int | None:
        """None if the messages alone would take more of each shard's core than is allowed."""
        for_rows = self.cores(costs, 0)
        spare = self.most_core_used - (self.cores(costs, 1) - for_rows)
        return math.ceil(for_rows / spare) if spare > 0 else None


def size(deployment: Deployment, client: Costs, shard: Costs) -> dict[str, object]:
    for_memory, for_traffic = deployment.shards_for_memory(), deployment.shards_for_traffic(shard)
    shards = max(for_memory, for_traffic or 0)
    cores_per_shard = deployment.cores(shard, shards) / shards
    most_rate = (
        sum(deployment.rows_per_second.values()) * deployment.most_core_used / cores_per_shard
    )
    return {
        "shards for memory": for_memory,
        "shards for traffic": for_traffic or "none suffice",
        "shards": shards,
        "GiB used": deployment.memory_bytes(shards) / GIB,
        "cores a shard": cores_per_shard,
        "cores in clients": deployment.cores(client, shards),
        "most M rows/s": most_rate / 1e6,
    }
