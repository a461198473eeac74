"""A shard that neither dies nor answers. A call that hung on it would never let it thaw."""

import asyncio
import os
import signal

import numpy as np
import pytest

from embedserve import (
    AsyncClient,
    Client,
    DeadlineExceeded,
    Incomplete,
    OutcomeUnknown,
    Unavailable,
)
from embedserve.core.hashing import shard_of
from loadtests.durability.victim import wait_until
from tests.faults.pushes import half_applied
from tests.support.checks import Scrape
from tests.support.system import frozen

FLAGS = {"--shards": "2"}
KEYS = np.arange(64)
ONES = np.ones((64, 1), np.float32)
ON_SHARD_0 = KEYS[shard_of(KEYS, 2) == 0]
SHORT = {"timeout_s": 0.2}


@pytest.fixture
def tables(victim, name):
    """One table, by each of the two routes."""
    with Client(victim.address, direct=False, timeout_s=120) as through_gateway:
        both = [victim.client.create_table(name, 1), through_gateway.table(name)]
        for table in both:
            table.get(KEYS)
        yield both


def unfinished_push(table):
    with pytest.raises(Incomplete) as caught:
        table.add(KEYS, ONES, **SHORT)
    return caught.value


def await_only_shard_0_up(victim):
    def is_so():
        in_status = [shard.up for shard in victim.client.status().shards]
        in_metrics = [sample.value for sample in Scrape(victim.server).samples("shard_up")]
        return in_status == in_metrics == [True, False]

    wait_until(is_so, "shard 1 is shown as down, and shard 0 as up", timeout_s=40)


def test_nothing_hangs_on_it_and_retry_finishes_what_it_never_got(victim, tables):
    pid, writers = victim.shards()[1].pid, [table.writer() for table in tables]
    (manifest,) = victim.flag("--data-dir").glob("generation-*/shard-0001/manifest")
    with frozen(pid):
        await_only_shard_0_up(victim)
        for table in tables:
            for call in (table.count, table.digest, lambda t=table, **short: t.get(KEYS, **short)):
                with pytest.raises(DeadlineExceeded):
                    call(**SHORT)
        failures = [
            half_applied(writer, KEYS, lambda n=count: (tables[1].get(ON_SHARD_0) == n).all())
            for count, writer in enumerate(writers, 1)
        ]
        aside = manifest.rename(manifest.with_name("aside"))  # which keeps it from coming back
        os.kill(pid, signal.SIGKILL)
    await_only_shard_0_up(victim)
    with pytest.raises((Unavailable, DeadlineExceeded)):
        tables[0].get(KEYS, **SHORT)
    aside.rename(manifest)
    rows = tables[0].get(KEYS)[:, 0]
    assert (rows == 2 * np.isin(KEYS, ON_SHARD_0)).all()
    for failure in 2 * failures:
        failure.retry()
    assert (tables[0].get(KEYS) == 2).all()


def test_a_retry_of_what_it_applied_on_waking_changes_nothing(victim, tables):
    with frozen(victim.shards()[1].pid):
        failures = [unfinished_push(table) for table in tables]
    for failure in failures:
        failure.retry()
    assert (tables[0].get(KEYS) == 2).all()


def test_writers_from_before_a_restore_are_shut_out(victim, tables, name):
    tables[0].add(KEYS, ONES)
    victim.client.snapshot(name)
    writers = [table.writer() for table in tables]
    tables[0].add(KEYS, ONES)
    victim.client.restore(name, [name])
    for writer in writers:
        with pytest.raises(OutcomeUnknown):
            writer.add(KEYS, ONES)
            writer.flush()
    assert (tables[1].get(KEYS) == 1).all()


def test_a_retry_after_a_restore_is_outcome_unknown(victim, tables, name):
    victim.client.snapshot(name)
    pid = victim.shards()[1].pid
    with frozen(pid):
        failures = [unfinished_push(table) for table in tables]
        os.kill(pid, signal.SIGKILL)  # or its late answers would settle them
    victim.shards()
    victim.client.restore(name, [name])
    for failure in failures:
        with pytest.raises(OutcomeUnknown):
            failure.retry()
    assert tables[0].count() == 0


def test_a_small_read_does_not_wait_for_it_because_another_callers_does(victim, name):
    victim.client.create_table(name, 1).add(KEYS, ONES)

    async def main():
        async with AsyncClient(victim.address, timeout_s=120) as client:
            table = await client.table(name)
            await table.get(KEYS)
            with frozen(victim.shards()[1].pid):
                stuck = [asyncio.create_task(table.get(KEYS)) for _ in range(12)]
                answered = await asyncio.gather(*(table.get(ON_SHARD_0) for _ in range(3)))
                assert not any(task.done() for task in stuck)
            return answered + await asyncio.gather(*stuck)

    assert all((rows == 1).all() for rows in asyncio.run(main()))
