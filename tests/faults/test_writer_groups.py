"""Four processes with random delays give one result: on any number of shards, and through kills."""

import subprocess
import sys
from contextlib import ExitStack

import numpy as np
import pytest

from embedserve import Incomplete
from loadtests.durability.victim import wait_until
from tests.support import member
from tests.support.checks import assert_same_bits
from tests.support.member import DIM, FLUSH_PERIOD, KEYS, STEPS, WORLD_SIZE

FLAGS = {}
RANKS = range(WORLD_SIZE)


def summed(ranks):
    rows = np.zeros((KEYS, DIM), np.float32)
    for step in range(STEPS):
        for rank in ranks:
            np.add.at(rows, *member.batch(rank, step))
    return rows


@pytest.fixture
def start_member(victim):
    with ExitStack() as stack:

        def start(table, rank, start_step=0, end_step=STEPS):
            words = [member.__file__, victim.address, table.name, rank, start_step, end_step]
            command = [sys.executable, *map(str, words)]
            process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
            stack.callback(process.kill)
            return process

        yield start


@pytest.fixture(scope="module")
def digests():
    return set()


def test_the_values_tell_the_order():
    assert (summed(RANKS) != summed([0, 1, 3, 2])).mean() > 0.25


@pytest.mark.parametrize("kills", [False, True], ids=["calm", "kills"])
@pytest.mark.parametrize("victim", [{"--shards": n} for n in "321"], ids=list("321"), indirect=True)
def test_one_digest(victim, start_member, digests, name, kills):
    table = victim.client.create_table(name, DIM, deterministic=True)
    members = [start_member(table, rank) for rank in RANKS if rank != 2 or not kills]
    if kills:
        # It cannot reach the end, so both kills fall in the middle of the job.
        doomed = start_member(table, 2, end_step=4 * FLUSH_PERIOD - 1)
        flushed = map(int, doomed.stdout)
        next(flushed)
        victim.kill_shards(len(victim.shards()) - 1)
        next(flushed)
        checkpoint = next(flushed)
        doomed.kill()
        members.append(start_member(table, 2, start_step=checkpoint))
    assert [process.wait() for process in members] == [0] * WORLD_SIZE
    assert_same_bits(table.get(np.arange(KEYS)), summed(RANKS))
    assert table.groups() == []
    digests.add(table.digest())
    assert len(digests) == 1


def test_a_missing_member_is_named_holds_up_nothing_else_and_is_not_skipped(victim, name, patient):
    table = victim.client.create_table(name, 1, deterministic=True)
    first = table.writer(group="job", rank=0, world_size=2)
    first.set([5], [[1]])
    wait_until(lambda: table.groups()[0].missing, "the step waits")
    with pytest.raises(Incomplete, match="step 0 of rank 1") as caught:
        first.flush(timeout_s=0.5)
    victim.client.create_table(f"{name}-other", 1).add([5], [[1]])
    assert not table.contains([5])[0]
    with table.writer(group="job", rank=1, world_size=2) as second:
        second.add([5], [[2]])
    caught.value.retry()
    first.close()
    assert table.get([5])[0, 0] == 3
