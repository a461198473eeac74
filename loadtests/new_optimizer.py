"""How long a change of a large table's optimizer holds up its readers and writers.

python -m loadtests.new_optimizer [--rows N]
"""

import argparse
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import embedserve
from embedserve import Adagrad, Adam, RowwiseAdagrad, Table
from embedserve.core.optimizers import Optimizer
from loadtests.report import Report

_DIM, _FILLED_AT_ONCE, _BATCH = 64, 50_000, 1_024
_OPTIMIZERS = (Adam(), Adagrad(0.1), RowwiseAdagrad(0.1))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2_000_000)
    rows = parser.parse_args().rows
    report, results = Report("new_optimizer", rows=rows, dim=_DIM), []
    ones = np.ones((_FILLED_AT_ONCE, _DIM), np.float32)
    with embedserve.open() as client:
        for optimizer in _OPTIMIZERS:  # which loads their kernels
            small = client.create_table(optimizer.kind, _DIM, optimizer=optimizer)
            _longest_wait_ms(small, rows, optimizer)
        table = client.create_table("large", _DIM)
        for optimizer in _OPTIMIZERS:
            earlier = table.definition.optimizer
            for start in range(0, rows, _FILLED_AT_ONCE):  # so that all its state is in memory
                keys = np.arange(start, start + _FILLED_AT_ONCE)
                (table.apply_gradients if earlier else table.add)(keys, ones)
            change = {"from": earlier.kind if earlier else "none", "to": optimizer.kind}
            results.append((change, _longest_wait_ms(table, rows, optimizer)))
    report.table("changes", [change | {"longest wait ms": wait} for change, wait in results])
    report.at_most("the longest wait, in ms", max(wait for _, wait in results), 100)
    return report.finish()


def _longest_wait_ms(table: Table, rows: int, optimizer: Optimizer) -> float:
    """Of lookups and pushes, from before the change until a second after it."""
    random, ones = np.random.default_rng(0), np.ones((_BATCH, _DIM), np.float32)
    longest_s, ends_at = 0.0, time.monotonic() + 1
    with ThreadPoolExecutor(1) as pool:
        change = pool.submit(table.alter, optimizer=optimizer)
        while (began_s := time.monotonic()) < ends_at:
            keys = random.integers(0, rows, _BATCH)
            table.get(keys)
            (table.apply_gradients if change.done() else table.add)(keys, ones)
            longest_s = max(longest_s, time.monotonic() - began_s)
            ends_at = ends_at if change.done() else time.monotonic() + 1
        change.result()
    return 1000 * longest_s


if __name__ == "__main__":
    sys.exit(main())
