"""Whether the rate that `loadtest --p99-under` finds is the edge that it claims to be.

python -m loadtests.capacity

That rate must keep its p99 for a minute on a new server, and half as much again must not. Each of
the three steps can be run alone: `search`, then `holds --rate N` and `fails --rate N`.
"""

import argparse
import json
import subprocess
import sys
from typing import Any

from embedserve.cluster.local import LocalServer
from loadtests.report import Report

_LOAD = "--shape dlrm --max-rows 100000"
_P99_MS, _TRIAL_S, _RUN_S = 10, 5, 60
_TIMES = {"holds": 1, "fails": 1.5}


def load_test(flags: str) -> Any:
    with LocalServer("--shards", "1", "--in-memory") as server:
        words = f"loadtest {_LOAD} {flags} --json --address {server.address}".split()
        return json.loads(subprocess.check_output([sys.executable, "-m", "embedserve", *words]))


def show(report: Report, title: str, outcome: Any) -> None:
    rows = [
        {
            "rate": trial["rate"] or "closed loop",
            "requests/s": trial["total"]["requests_per_s"],
            "p50 ms": trial["total"]["p50_ms"],
            "p99 ms": trial["total"]["p99_ms"],
            "shard busy": trial["server"][0]["busy_share"],
            "generator": trial["generator_cpu_share"],
        }
        for trial in outcome["curve"]
    ]
    report.table(title, rows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", nargs="?", choices=["search", *_TIMES])
    parser.add_argument("--rate", type=float, help="what the search found")
    given = parser.parse_args()
    if (given.step in _TIMES) != bool(given.rate):
        parser.error("--rate goes with holds and fails, which need it")
    report, rate = Report(f"capacity-{given.step or 'all'}", load=_LOAD), given.rate
    if not rate:
        found = load_test(f"--p99-under {_P99_MS}ms --duration {_TRIAL_S}")
        rate = found["max_rate"]
        show(report, f"found {rate:g} requests/s, limited by {found['limited_by']}", found)
        report.at_least("the rate found", rate, 1)
    for step, times in _TIMES.items():
        if rate and given.step in (step, None):
            outcome = load_test(f"--rate {times * rate} --duration {_RUN_S}")
            show(report, f"{times} times that, for {_RUN_S} s", outcome)
            check = report.at_most if step == "holds" else report.at_least
            check(f"p99 in ms at {times} times the rate", outcome["total"]["p99_ms"], _P99_MS)
    return report.finish()


if __name__ == "__main__":
    sys.exit(main())
