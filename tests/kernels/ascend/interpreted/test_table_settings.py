"""A padding key, a push's own rate and a change of optimizer, on an NPU against a CPU."""

import numpy as np

from embedserve.core.definition import altered
from embedserve.core.initializers import Normal
from embedserve.core.optimizers import SGD, Adagrad

from .test_requests import ADD, BAGS, GRADIENTS, REPEATED, UNIQUE, VALUES, Shard


def test_the_padding_key_is_not_written_and_does_not_count():
    shard = Shard(projected=True, padding_key=5, initializer=Normal(seed=1))
    shard.push(ADD, REPEATED)
    for keys in (REPEATED, np.concatenate([REPEATED[:11], [999]])):
        shard.read(keys)
        shard.read(keys, bags=BAGS, mean=True)
    assert shard.engine.count(shard.tables[0]) == len(UNIQUE) - 1


def test_steps_take_their_own_rate_and_a_new_optimizer_with_stochastic_rounding():
    shard = Shard(dtype="bfloat16", optimizer=Adagrad(100))
    shard.push(GRADIENTS, REPEATED, lr=0.5)
    later = altered(shard.tables[0], optimizer=SGD(100), rounding="stochastic")
    engines = shard.engine, shard.on_cpu
    for engine in engines:
        engine.install(engine.store.catalog.alter(later), {})
    (table,) = shard.tables = shard.engine.store.catalog.tables
    before = shard.engine.digest(table, False)
    shard.push(GRADIENTS, REPEATED, lr=2**-12)
    shard.push(GRADIENTS, UNIQUE, VALUES[:3], bags=BAGS, lr=2**-12)
    assert shard.engine.digest(table, False) != before
    assert shard.engine.digest(table, True) == shard.on_cpu.digest(table, True)
