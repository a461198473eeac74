"""The system keeps its promises through these seeds, and a seed replays exactly."""

import os
import subprocess
import sys

import pytest

from loadtests.simulation.faults import OF_CALLERS, WEIGHTS
from loadtests.simulation.run import simulate
from loadtests.simulation.workloads import WORKLOADS


@pytest.mark.parametrize("seed", range(6))
def test_a_seed_finds_no_violation(apart, seed):
    report = apart(simulate, seed)
    assert report.failure is None, str(report)
    assert report.faults.total() > 10


@pytest.mark.parametrize("workload", WORKLOADS)
def test_each_workload_gets_work_done_among_all_faults(apart, workload):
    faults = (*WEIGHTS, *OF_CALLERS)
    report = apart(
        simulate, 0, workloads=(workload,), faults=faults, faults_per_s=2, fsync="always"
    )
    assert report.failure is None, str(report)
    assert report.checks["rows read"]


def test_a_seed_gives_the_same_trace_in_another_process(apart):
    """One has run other seeds before, and the two hash their strings differently."""
    seed = 0
    command = [sys.executable, "-m", "loadtests.simulation", "--seed", str(seed), "--trace"]
    environment = os.environ | {"PYTHONHASHSEED": "1"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as fresh:
        report = apart(simulate, seed)
        printed = fresh.stdout.read().splitlines()
    assert printed == [*report.trace, str(report), f"digest {report.digest}"]
    assert len(report.trace) > 100
