"""A change of optimizer, in the middle of everything else that a shard does."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from embedserve import Adagrad, Adam, InvalidArgument, ResourceExhausted, RowwiseAdagrad
from embedserve.core.definition import altered
from embedserve.core.errors import StaleTable
from embedserve.core.limits import MIB, Limits
from embedserve.core.tickets import Membership, Push
from embedserve.engine import compaction
from embedserve.engine.index import slots
from embedserve.engine.settings import EngineSettings
from embedserve.engine.shard import ShardEngine
from tests.engine.helpers import DEVICE, defined, drain, ticket, update
from tests.storage.cluster import Cluster
from tests.storage.training import digests_with_state


@pytest.fixture
def engine():
    """With a table that has room for 10,000 rows with Adagrad's state, but not with Adam's."""
    settings = EngineSettings(limits=Limits(max_shard_memory_bytes=7 * MIB))
    with closing(ShardEngine.open(settings, DEVICE)) as engine:
        table = defined("t", 64, optimizer=Adagrad(1), deterministic=True)
        engine.install(engine.store.catalog.create(table), {})
        yield engine


def table_of(engine):
    return engine.store.catalog.by_name["t"]


def with_optimizer(engine, optimizer):
    return engine.store.catalog.alter(altered(table_of(engine), optimizer=optimizer))


def step(engine, keys):
    engine.push(Push([update(table_of(engine), "gradients", keys, np.ones((len(keys), 64)))]))


def states(engine):
    (table,) = engine.store.tables.values()
    return np.concatenate([chunk.arrays["state"] for chunk in drain(table.cursor())])


def test_more_state_must_fit_and_less_always_does(engine):
    step(engine, np.arange(10_000))
    before = engine.store.size_bytes
    with pytest.raises(ResourceExhausted, match="max_shard_memory_bytes"):
        engine.prepare(with_optimizer(engine, Adam()), {}, None)
    engine.abort()
    assert (states(engine) == 1).all()
    for optimizer in (Adagrad(2), RowwiseAdagrad(1)):
        engine.prepare(later := with_optimizer(engine, optimizer), {}, None)
        engine.install(later, {})
    assert before - engine.store.size_bytes == 10_001 * 63 * 4


def test_a_prepared_state_counts_grows_with_the_table_and_can_be_given_back(engine):
    step(engine, np.arange(100))
    before, later = engine.store.size_bytes, with_optimizer(engine, Adam())
    engine.prepare(later, {}, None)
    assert engine.store.size_bytes - before == 101 * 65 * 4
    engine.abort()
    assert engine.store.size_bytes == before
    engine.prepare(later, {}, None)
    step(engine, np.arange(5_000))
    engine.install(later, {})
    assert states(engine).shape == (5_000, 129)
    assert not states(engine).any()
    engine.store.check_integrity()


@pytest.mark.parametrize("is_full", [False, True])
def test_a_new_state_is_mapped_ahead_only_if_both_states_fit(engine, is_full):
    step(engine, np.arange(10_000))
    if is_full:
        engine.memory.limit_bytes = engine.store.size_bytes
    engine.prepare(later := with_optimizer(engine, Adagrad(2)), {}, None)
    (table,) = engine.store.tables.values()
    assert (table.next_state._touched_bytes >= 10_000 * 64 * 4) != is_full
    engine.install(later, {})
    step(engine, np.arange(10_000))
    assert (states(engine) == 1).all()


def test_a_compaction_does_not_bring_the_earlier_state_back(engine, monkeypatch):
    monkeypatch.setattr(compaction, "CHUNK_BYTES", MIB // 8)
    step(engine, np.arange(4_000))
    engine.push(Push([update(table_of(engine), "delete", np.arange(1_000, 4_000))]))
    changes = iter([None, None, Adagrad(2)])

    def between_steps(work):
        if optimizer := next(changes, None):
            engine.install(with_optimizer(engine, optimizer), {})
        return work()

    engine.upkeep.compact(between_steps)
    engine.sweep()
    assert table_of(engine).optimizer.lr == 2
    assert engine.store.size_bytes < MIB
    assert len(states(engine)) == 1_000
    assert not states(engine).any()


def send_step(engine, rank, operation, values):
    table = table_of(engine)
    member = Membership(table, "job", rank, 2, "step", 0, 0)
    sent = ticket(f"rank {rank}", 1, pipelined=True, membership=member)
    return engine.push(Push([update(table, operation, [1], values)], sent))


def test_gradients_that_wait_for_their_step_meet_the_new_optimizer(engine):
    waiting = send_step(engine, 0, "gradients", np.ones((1, 64)))
    engine.install(with_optimizer(engine, RowwiseAdagrad(1)), {})
    send_step(engine, 1, "gradients", np.ones((1, 64)))
    waiting.result(0)
    assert states(engine).tolist() == [[4]]


def test_state_that_waits_for_its_step_is_not_written_into_another_optimizers(engine):
    earlier = update(table_of(engine), "set_state", [1], np.ones((1, 64)))
    waiting = send_step(engine, 0, "set_state", earlier.values)
    engine.install(with_optimizer(engine, RowwiseAdagrad(1)), {})
    send_step(engine, 1, "gradients", np.ones((1, 64)))
    assert isinstance(waiting.exception(0), StaleTable)
    with pytest.raises(InvalidArgument, match="not that of its present optimizer"):
        engine.push(Push([replace(earlier, table=table_of(engine))]))
    assert engine.count(table_of(engine)) == 0


def test_a_checkpoint_under_way_keeps_the_earlier_state_and_the_log_has_the_rest(monkeypatch, disk):
    monkeypatch.setattr(slots, "CHUNK_BYTES", 500)
    with Cluster(disk) as cluster:
        cluster.create("t", 2, optimizer=Adagrad(1))
        changes = iter([None, None, None, Adam(), None, RowwiseAdagrad(1)])

        def between_steps(work):
            if optimizer := next(changes, None):
                table = altered(cluster.catalog.by_name["t"], optimizer=optimizer)
                cluster.install(cluster.catalog.alter(table))
            cluster.push("t", "gradients", np.arange(0, 200, 7), np.ones((29, 2)))
            return work()

        cluster.push("t", "gradients", np.arange(150), np.ones((150, 2)))
        cluster.shards[0].checkpoint(between_steps)
        assert cluster.catalog.by_name["t"].optimizer == RowwiseAdagrad(1)
        before = digests_with_state(cluster)
    with Cluster(disk) as cluster:
        assert digests_with_state(cluster) == before
