"""kill -9 of shards and of `serve`, and what is there afterwards."""

import os
import signal

import numpy as np
import pytest

from embedserve import Normal, OutcomeUnknown
from embedserve.core.hashing import shard_of
from loadtests.durability.victim import wait_until
from loadtests.durability.writers import Writers
from tests.cluster.processes import ray_home
from tests.faults.pushes import half_applied
from tests.support.system import frozen, session_of

FLAGS = {"--shards": "2"}
KEYS = np.arange(300)


def furnish(client, name):
    """A table with a history, and one that is dropped."""
    chance = np.random.default_rng(0)
    table = client.create_table(name, 8, "bfloat16", key_limit=999, initializer=Normal(seed=7))
    table.add(KEYS, chance.standard_normal((len(KEYS), 8)))
    for projection in ("kept", "dropped"):
        table.set_projection(projection, chance.standard_normal((8, 3)))
    table.drop_projection("dropped")
    table.add(KEYS[::2], chance.standard_normal((len(KEYS[::2]), 8)))
    table.delete(KEYS[::7])
    table.alter(deterministic=True)
    client.create_table(f"{name}-dropped", 1).drop()
    return table


def everything(client, table):
    rows, found = table.get(KEYS, return_found=True)
    projected = table.get(KEYS, projection="kept")
    return client.list_tables(), table.digest(), rows.tobytes(), found.tolist(), projected.tobytes()


def test_four_writers_lose_and_double_nothing_through_kills(victim, name):
    table = furnish(victim.client, f"{name}-furnished")
    with Writers(victim.address, name, seed=1) as writers:
        before = everything(victim.client, table)
        writers.await_progress()
        home = ray_home(victim.server.process)
        victim.kill()
        killed = victim.server.process
        wait_until(lambda: not (session_of(killed) or home.exists()), "all is gone", timeout_s=45)
        victim.start("--fsync", "interval")
        for shard in (0, 1):
            writers.await_progress()
            victim.kill_shards(shard)
            victim.shards()
        writers.await_progress()
        assert writers.finish() == 0
    assert everything(victim.client, table) == before


def test_a_shard_that_loses_its_lock_makes_way_for_one_that_has_it(victim, name):
    table, pid = victim.client.create_table(name, 1), victim.shards()[1].pid
    table.add(KEYS, np.ones((len(KEYS), 1)))
    # As a second owner signs it, on shared storage that has freed the lock for a pause.
    (lock,) = victim.flag("--data-dir").glob("generation-*/shard-0001/lock")
    lock.write_text("0" * 32)
    wait_until(lambda: victim.shards()[1].pid != pid, "it has been replaced")
    table.add(KEYS, np.ones((len(KEYS), 1)))
    assert (table.get(KEYS) == 2).all()
    assert "it has another owner" in victim.server.log


def test_another_shard_count_keeps_the_digest_but_cannot_place_a_retry(victim, name):
    client = victim.client
    table, counts = furnish(client, name), client.create_table(f"{name}-counts", 1)
    before, ones = everything(client, table), np.ones((len(KEYS), 1))
    reached = shard_of(KEYS, 2) == 0
    pid, writer = victim.shards()[1].pid, counts.writer()
    with frozen(pid):
        failure = half_applied(writer, KEYS, lambda: counts.contains(KEYS[reached]).all())
        os.kill(pid, signal.SIGKILL)
    assert victim.server.stop() == 0
    victim.start("--shards", "3")
    assert len(victim.shards()) == 3
    with pytest.raises(OutcomeUnknown):
        failure.retry()
    assert everything(client, table) == before
    counts.add(KEYS, ones)
    assert (counts.get(KEYS)[:, 0] == 1 + reached).all()
