"""Measure what crashes, growth and storage cost. Exits 1 if a target is missed."""

import argparse
import signal
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from embedserve import tune_allocator
from loadtests.durability.disk import space
from loadtests.durability.kills import kills, recovery
from loadtests.durability.stalls import stalls
from loadtests.report import Report

SCENARIOS: dict[str, Callable[[Report, Path], None]] = {
    scenario.__name__: scenario for scenario in (kills, recovery, stalls, space)
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m loadtests.durability", description=__doc__)
    parser.add_argument("scenario", choices=SCENARIOS)
    parser.add_argument("--folder", type=Path, help="on the disk to measure; default: temporary")
    options = parser.parse_args()
    if options.folder and not options.folder.is_dir():
        parser.error(f"--folder: {options.folder} is not a folder")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers end too
    tune_allocator()
    report = Report(f"durability-{options.scenario}")
    with tempfile.TemporaryDirectory(prefix="durability-", dir=options.folder) as folder:
        SCENARIOS[options.scenario](report, Path(folder))
    return report.finish()


if __name__ == "__main__":
    sys.exit(main())
