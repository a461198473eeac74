"""Against a dict, with pages, a journal and a record of deletions small enough to run out."""

import numpy as np
import pytest

from embedserve.core.catalog import Catalog
from embedserve.core.definition import TableDefinition, TableRef
from embedserve.core.feed import FeedRequest
from embedserve.core.updates import Operation, Update
from embedserve.engine import compaction
from embedserve.engine.changes import Commit
from embedserve.engine.device.cpu import CpuDevice
from embedserve.engine.index import feed
from embedserve.engine.settings import EngineSettings
from embedserve.engine.shard import ShardEngine
from tests.support.consumer import Consumer


@pytest.mark.parametrize("seed", range(12))
def test_a_consumer_that_has_caught_up_has_nothing_older_than_its_pass(monkeypatch, seed):
    monkeypatch.setattr(feed, "_LEAST_JOURNAL", 32)
    monkeypatch.setattr(feed, "_EXAMINED_PER_PAGE", 16)
    monkeypatch.setattr(feed, "LEAST_KEPT_DELETIONS", 40)
    monkeypatch.setattr(compaction, "_LEAST_GAIN_BYTES", 1)
    rng, engine = np.random.default_rng(seed), ShardEngine.open(EngineSettings(), CpuDevice())
    engine.install(Catalog().create(TableDefinition("t", 1)), {})
    table, consumer = engine.resolve(TableRef("t")), Consumer()
    states = [{}]  # after each change: by key, the number of the change that last wrote it
    began, passes = None, 0
    for _ in range(1_500):
        if rng.random() < 0.3:
            keys, number = rng.integers(0, 60, rng.integers(1, 12)), len(states)
            if rng.random() < (0.8 if number % 200 > 150 else 0.2):
                update = Update(table, Operation.DELETE, keys)
                states.append({k: n for k, n in states[-1].items() if k not in keys})
            else:
                update = Update(table, Operation.SET, keys, np.full((len(keys), 1), number, "f"))
                states.append(states[-1] | dict.fromkeys(keys.tolist(), number))
            engine.commit_and_evict(Commit(0, [update]))
            engine.upkeep.compact(lambda step: step())
            continue
        request, resume = FeedRequest(table.ref, consumer.cursor or ""), began is not None
        began = began if resume else len(states) - 1
        size_bytes = 256 + 12 * int(rng.integers(1, 8))
        ((change, caught_up),) = engine.feeds.pages([request], size_bytes, resume=resume)
        if change:
            consumer.apply(change)
        if caught_up:
            held = {key: np.frombuffer(row, "f")[0] for key, row in consumer.rows.items()}
            for key in range(60):
                assert held.get(key) in {state.get(key) for state in states[began:]}
            began, passes = None, passes + 1
    assert passes > 20
