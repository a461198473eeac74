"""Runs every kernel once, so that no request waits for a compiler."""

import numpy as np

from embedserve.core.bags import Bags
from embedserve.core.definition import TableDefinition
from embedserve.core.initializers import Normal, Uniform
from embedserve.core.optimizers import SGD
from embedserve.core.reads import Read
from embedserve.core.updates import Operation, Update
from embedserve.engine.device.interface import Device
from embedserve.engine.device.scoring import warm_up_scoring
from embedserve.engine.eviction import evictions
from embedserve.engine.index.hashing import first_foreign
from embedserve.engine.table.digest import digest_rows
from embedserve.engine.table.repeats import without_repeats
from embedserve.engine.table.table import Table


def warm_up(device: Device) -> None:
    device.kernels.warm_up()
    warm_up_scoring(device)
    keys, values = np.arange(100), np.ones((100, 4), np.float32)
    first_foreign(keys, 0, 2)
    digest_rows(keys, values)
    without_repeats(np.arange(1_000), row_bytes=1_000)
    for initializer in (Normal(seed=0), Uniform(seed=0)):
        definition = TableDefinition("warm-up", 4, initializer=initializer, max_rows=1)
        table = Table(definition, device)
        table.apply(Update(definition, Operation.ADD, keys, values))
        table.apply(evictions([table], 0, 1, now_ms=0, at_most=len(keys))[0])
        table.read(Read(definition, keys))
    trained = Table(TableDefinition("warm-up", 4, optimizer=SGD(1)), device)
    for _ in range(2):  # on new rows, and on rows that exist
        trained.apply(Update(trained.definition, Operation.GRADIENTS, keys, values))
    plain = Table(TableDefinition("warm-up", 4), device)
    plain.slots.keep_feed()
    plain.apply(Update(plain.definition, Operation.ADD, keys, values))
    plain.read_into(Read(plain.definition, keys), np.empty(values.nbytes, np.uint8))
    pooled = Read(plain.definition, keys, bags=Bags(np.array([0, len(keys)])))
    plain.read(pooled)
    plain.read_into(pooled, np.empty(pooled.row_bytes, np.uint8))
