"""python -m loadtests.simulation [--faults N] [--from-seed N], or --seed N [--trace]"""

import argparse
import itertools
import sys
import time
from collections import Counter

from loadtests.simulation.run import simulate


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=10_000, help="go on until so many")
    parser.add_argument("--from-seed", type=int, default=0)
    parser.add_argument("--seed", type=int, help="run this seed alone")
    parser.add_argument("--trace", action="store_true", help="with --seed: print all that happens")
    arguments = parser.parse_args()
    if arguments.seed is None:
        return _sweep(arguments.from_seed, arguments.faults)
    report = simulate(arguments.seed)
    print(*report.trace * arguments.trace, report, f"digest {report.digest}", sep="\n")
    return report.failure is not None


def _sweep(first_seed: int, fault_count: int) -> int:
    faults, checks, failed = Counter[str](), Counter[str](), []
    began_s, virtual_s = time.monotonic(), 0.0
    for seed in itertools.count(first_seed):
        report = simulate(seed)
        faults, checks = faults + report.faults, checks + report.checks
        virtual_s += report.virtual_s
        if report.failure:
            failed.append(seed)
            print(report, flush=True)
        if faults.total() >= fault_count:
            break
    took_s = time.monotonic() - began_s
    print(f"seeds {first_seed} to {seed}: {virtual_s:,.0f} virtual s in {took_s:.0f} s")
    for title, counts in ((f"{faults.total():,} faults", faults), ("checked", checks)):
        print(f"{title}:", ", ".join(f"{n:,} {what}" for what, n in counts.most_common()))
    print(f"failed seeds: {failed}" if failed else "no violation")
    return bool(failed)


sys.exit(main())
