"""Time embedserve against its peers, checking every side's results. Exits 1 on a missed target."""

import argparse
import asyncio
import signal
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

import torch
import uvloop

from embedserve import tune_allocator
from loadtests.bench import chart
from loadtests.bench.bench import DIM, FULL, QUICK, Bench
from loadtests.bench.fixtures import Scenario, run_scenarios
from loadtests.bench.scenarios.bulk import lookup, push
from loadtests.bench.scenarios.dlrm import dlrm
from loadtests.bench.scenarios.growth import growth
from loadtests.bench.scenarios.logged import logged
from loadtests.bench.scenarios.many_tables import many_tables
from loadtests.bench.scenarios.mixed import mixed
from loadtests.bench.scenarios.overhead import further_shard, further_table
from loadtests.bench.scenarios.released import callers, deterministic, gateway
from loadtests.bench.scenarios.small import small
from loadtests.keys import ZIPF_EXPONENT
from loadtests.peers.redis_server import describe_version
from loadtests.report import Report

# Those that share a fixture are neighbours, so that it can be stopped soon.
_IN_ORDER: list[Scenario] = [
    *(push, lookup, small, many_tables, logged, dlrm, mixed),
    *(callers, gateway, deterministic, further_table),
    *(further_shard, growth),
]
SCENARIOS = {scenario.__name__: scenario for scenario in _IN_ORDER}


def main() -> int:
    options = _parse_options()
    size = QUICK if options.quick else FULL
    names = [name for name in SCENARIOS if name in (options.scenarios or SCENARIOS)]
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers end too
    tune_allocator()
    torch.set_num_threads(1)  # more would spin on the core that the server needs
    report = Report(
        "bench" if size == FULL and names == list(SCENARIOS) else "bench-partial",
        **asdict(size),
        dim=DIM,
        zipf_exponent=ZIPF_EXPONENT,
        redis=describe_version(),
    )
    with (
        tempfile.TemporaryDirectory(prefix="bench-", dir=options.folder) as folder,
        asyncio.Runner(loop_factory=uvloop.new_event_loop) as loop,
    ):
        run_scenarios(Bench(report, size, Path(folder), loop), [SCENARIOS[name] for name in names])
    status, drawing = report.finish(), report.path.with_suffix(".svg")
    if chart.draw(report.path, drawing):
        print(f"wrote {drawing}")
    return status


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m loadtests.bench", description=__doc__)
    listed = ", ".join(SCENARIOS)
    parser.add_argument("scenarios", nargs="*", metavar="SCENARIO", help=f"{listed}; default: all")
    parser.add_argument("--quick", action="store_true", help="few keys and rounds")
    parser.add_argument("--folder", type=Path, help="on the disk to measure; default: temporary")
    options = parser.parse_args()
    if unknown := set(options.scenarios) - SCENARIOS.keys():
        parser.error(f"there is no scenario {min(unknown)!r}; choose from {listed}")
    if options.folder and not options.folder.is_dir():
        parser.error(f"--folder: {options.folder} is not a folder")
    return options


if __name__ == "__main__":
    sys.exit(main())
