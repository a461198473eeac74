"""Faults at the one moment that matters: a record is in the log, and its sender has no answer.

With `--fsync always` a shard syncs between the two, and strace strikes as that sync begins.
"""

import numpy as np
import pytest

from embedserve import Client, Error, Incomplete, ResourceExhausted, Unavailable
from loadtests.durability.victim import wait_until
from tests.support.system import at_sync

FLAGS = {"--shards": "2", "--fsync": "always"}
KEYS = np.arange(64)
ONES = np.ones((64, 1), np.float32)


def test_a_push_whose_shard_dies_between_logging_and_answering_is_applied_once(victim, name):
    table, shard = victim.client.create_table(name, 1), victim.shards()[1]
    with at_sync(shard.pid, "signal=KILL"):
        table.add(KEYS, ONES)
    assert victim.shards()[1].pid != shard.pid
    assert (table.get(KEYS) == 1).all()


def test_a_table_that_shard_0_stored_as_it_died_reaches_every_shard(victim, name):
    with at_sync(victim.shards()[0].pid, "signal=KILL"), pytest.raises(Unavailable):
        victim.client.create_table(name, 1)
    wait_until(lambda: name in [t.name for t in victim.client.list_tables()], "it is listed")
    table = victim.client.table(name)
    table.add(KEYS, ONES)
    assert table.count() == len(KEYS)


@pytest.mark.parametrize("direct", [True, False])
def test_a_push_whose_sync_fails_is_not_acknowledged_and_can_be_finished(victim, name, direct):
    with Client(victim.address, direct=direct, timeout_s=60) as client:
        table = client.create_table(name, 1)
        with at_sync(victim.shards()[1].pid, "error=EIO"):
            with pytest.raises(Incomplete) as caught:
                table.add(KEYS, ONES)
            assert isinstance(caught.value.cause, ResourceExhausted)
            assert table.contains(KEYS).any()
            assert "Input/output error" in victim.shards()[1].problem
        wait_until(lambda: not victim.shards()[1].problem, "the disk is trusted again")
        caught.value.retry()
        assert (table.get(KEYS) == 1).all()


def test_a_change_whose_sync_fails_on_shard_0_does_not_jam_the_catalog(victim, name):
    table = victim.client.create_table(name, 1)
    with at_sync(victim.shards()[0].pid, "error=EIO"), pytest.raises(Error, match="Input/output"):
        table.alter(deterministic=True)
    wait_until(lambda: not victim.shards()[0].problem, "the disk is trusted again")
    table.add(KEYS, ONES)
    assert table.describe().deterministic
    table.drop()
