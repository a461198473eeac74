"""With a fix taken out of the product, the simulation finds the fault that it mended."""

import re
from dataclasses import replace
from unittest.mock import patch

import pytest

from embedserve.client.sender import Sender
from embedserve.engine.index.feed import History
from embedserve.engine.ordering.dedup import DedupTable
from embedserve.engine.ordering.fences import Fences
from embedserve.engine.ordering.forgotten import ForgottenWriters
from embedserve.engine.shard import ShardEngine
from loadtests.simulation.run import simulate


def cancelled_pushes_are_resent():
    return patch.object(Sender, "abandon", lambda self: None)


def pushes_given_up_are_not_fenced():
    return patch.object(Fences, "check", lambda self, ticket: None)


def restarts_forget_who_holds_a_rank():
    open_engine = ShardEngine.open

    def forgetful(*arguments):
        engine = open_engine(*arguments)
        for key, group in engine.store.groups.items():
            engine.store.groups[key] = replace(group, holders={})
        return engine

    return patch.object(ShardEngine, "open", forgetful)


def earlier_numbers_pass_for_retries():
    return patch.object(DedupTable, "check_applied", lambda self, ticket: None)


def forgotten_writers_share_one_time():
    def latest_ms(self, writer):
        return self.used_cells()[1].max(initial=self.floor_ms)

    return patch.object(ForgottenWriters, "latest_ms", latest_ms)


def cursors_outlast_lost_power():
    def has(self, cursor, same_epoch):
        return cursor.position <= self.position and cursor.deletion <= self.deletion_count

    return patch.object(History, "has", has)


def shards_ignore_the_pinned_version():
    def resolve(self, ref):
        return self.store.catalog.resolve(ref._replace(version=0))

    return patch.object(ShardEngine, "resolve", resolve)


# Each is looked for with the workload and the faults that it needs, so that a few seeds will do.
CASES = {
    cursors_outlast_lost_power: ("changes", ["power_cut", "duplicate"], "the consumer"),
    shards_ignore_the_pinned_version: ("publishing", ["delay"], "mixes versions"),
    cancelled_pushes_are_resent: ("overwrites", ["cancel", "kill_shard", "cut"], "went back"),
    pushes_given_up_are_not_fenced: ("overwrites", ["cancel", "outlive"], "went back"),
    restarts_forget_who_holds_a_rank: ("groups", ["kill_shard"], "lost its rank|taken this rank"),
    earlier_numbers_pass_for_retries: ("raw_client", ["delay"], "acknowledged .* is missing"),
    forgotten_writers_share_one_time: (
        "tallies",
        ["skew_clock", "repartition", "cut"],
        "no reason to end in OutcomeUnknown",
    ),
}


def first_failure(fault):
    """The first seed that fails with the fault put back, and that seed without it."""
    workload, faults, _ = CASES[fault]
    plan = {"workloads": (workload,), "faults": faults, "faults_per_s": 4, "duration_s": 8}
    for seed in range(40):
        with fault():
            report = simulate(seed, **plan)
        if report.failure:
            return report, simulate(seed, **plan)
    raise AssertionError("no seed found it")


@pytest.mark.parametrize("fault", CASES, ids=lambda fault: fault.__name__)
def test_a_fault_that_is_put_back_is_found(apart, fault):
    broken, mended = apart(first_failure, fault)
    assert re.search(CASES[fault][2], broken.failure), str(broken)
    assert f"seed {broken.seed} failed" in str(broken)
    assert mended.failure is None, str(mended)
