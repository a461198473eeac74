"""Whether the ten hottest keys that a server reports are the ten that it was asked for most.

python -m loadtests.hot_keys
"""

import sys

import numpy as np

from embedserve import Client
from embedserve.cluster.local import LocalServer
from embedserve.core.hashing import shard_of
from loadtests.keys import ZIPF_EXPONENT, zipf
from loadtests.report import Report

_SHARDS, _KEY_COUNT, _RUNS = 2, 1_000_000, 5
# Keys per request, and requests.
_LOADS = ((1, 20_000), (128, 5_000), (4_096, 1_000))


def measure(client: Client, batch: int, requests: int, seed: int) -> tuple[int, float, int]:
    """How many of ten are right, the largest error in a shard's share, and the sample's size."""
    table = client.create_table(f"hot-{batch}-{seed}", 1)
    batches = zipf(np.random.default_rng(seed), _KEY_COUNT, (requests, batch))
    for keys in batches:
        table.get(keys)
    hot = table.hot_keys(10)
    table.drop()
    keys, counts = np.unique(batches, return_counts=True)
    right = {each.key for each in hot.keys} & set(keys[np.argsort(-counts)[:10]].tolist())
    shares = np.bincount(shard_of(batches.ravel(), _SHARDS)) / batches.size
    return len(right), float(np.abs(shares - hot.shard_shares).max()), hot.sampled


def main() -> int:
    report, rows = Report("hot_keys", keys=_KEY_COUNT, exponent=ZIPF_EXPONENT, runs=_RUNS), []
    with (
        LocalServer("--shards", str(_SHARDS), "--in-memory") as server,
        Client(server.address) as client,
    ):
        for batch, requests in _LOADS:
            runs = [measure(client, batch, requests, seed) for seed in range(_RUNS)]
            right, errors, sampled = zip(*runs, strict=True)
            rows.append(
                {
                    "keys per request": batch,
                    "keys read": batch * requests,
                    "largest sample": max(sampled),
                    "right of ten, by run": " ".join(map(str, right)),
                    "error of a shard's share": max(errors),
                }
            )
            report.at_least(f"right of ten at worst, in requests of {batch}", min(right), 9)
    report.table("hot keys", rows)
    return report.finish()


if __name__ == "__main__":
    sys.exit(main())
