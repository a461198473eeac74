"""The system keeps its promises through these seeds, and a seed replays exactly."""

import os
import subprocess
import sys

import pytest

from loadtests.simulation.run import simulate

SEEDS = [0, 2]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_seed_finds_no_violation(apart, seed):
    report = apart(simulate, seed)
    assert report.failure is None, str(report)
    assert report.faults.total() > 20
    assert report.checks["rows read"]


def test_a_seed_gives_the_same_trace_in_another_process(apart):
    """One has run other seeds before, and the two hash their strings differently."""
    seed = SEEDS[0]
    command = [sys.executable, "-m", "loadtests.simulation", "--seed", str(seed), "--trace"]
    environment = os.environ | {"PYTHONHASHSEED": "1"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as fresh:
        report = apart(simulate, seed)
        printed = fresh.stdout.read().splitlines()
    assert printed == [*report.trace, str(report), f"digest {report.digest}"]
    assert len(report.trace) > 100
