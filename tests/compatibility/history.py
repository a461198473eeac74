"""Fills a data directory with every kind of record, in a checkpoint and in the log after it."""

import copy
import time
from contextlib import suppress

import numpy as np

from embedserve import Normal, Uniform
from embedserve.v1.rows_pb2 import PushRequest
from loadtests.durability.victim import wait_until
from tests.compatibility.calls import ONES, OPTIMIZERS
from tests.compatibility.references import DIM, KEYS, Trained, pushes
from tests.support.model import ModelTable
from tests.support.raw import RawClient

PLACES = ["checkpoint", "log"]
INITIALIZERS = {
    "float32": Normal(seed=1),
    "float16": Uniform(-1, 1, 2),
    "bfloat16": None,
    "int32": None,
}
MATRIX = np.arange(DIM * 3).reshape(DIM, 3)
GROUP = {"group": "job", "world_size": 2}


class History:
    """Each table's name begins with the place that its records are in."""

    def __init__(self, client, address):
        self._client, self._address, self._random = client, address, np.random.default_rng(0)
        self.models, self.trained, self.ticketed_pushes = {}, {}, {}
        self._write("checkpoint")
        client.snapshot("before")
        self.models_in_snapshot = copy.deepcopy(self.models)
        self._checkpoint()
        checkpoint_times = self._checkpoint_times()
        self._write("log")
        self._change_rows("checkpoint-float32")
        assert self._checkpoint_times() == checkpoint_times
        self.definitions = client.list_tables()

    def _write(self, place):
        def create(name, dtype="float32", **options):
            return self._client.create_table(f"{place}-{name}", DIM, dtype, **options)

        for dtype, initializer in INITIALIZERS.items():
            name = create(dtype, dtype, initializer=initializer, deterministic=True).name
            self.models[name] = ModelTable(DIM, dtype, initializer)
            self._change_rows(name)
        for optimizer in OPTIMIZERS:
            table, trained = create(optimizer.kind, optimizer=optimizer), Trained(optimizer)
            weights = self._random.integers(1, 5, len(KEYS)).astype(np.float32)
            table.apply_gradients(KEYS, [np.arange(1.0, DIM + 1)], [0], weights=weights)
            trained.step(np.outer(weights, np.arange(1.0, DIM + 1)))
            self.trained[table.name] = trained
        projected = create("staged")
        projected.set_projection("tower", MATRIX)
        projected.set(KEYS, ONES)
        projected.rename(f"{place}-projected")
        create("dropped").drop()
        create("picky", min_count=2, ttl_s=86_400, max_rows=1_000).add(KEYS, ONES)
        self._leave_a_group_open(create("group", deterministic=True))
        self._push_with_a_ticket(create("retried").name)

    def _change_rows(self, name):
        table = self._client.table(name)
        for method, arguments in pushes(self.models[name], self._random):
            getattr(table, method)(*arguments)

    def _leave_a_group_open(self, table):
        """An exception is no clean close, so both members stay, having sent step 0."""
        with (
            suppress(InterruptedError),
            table.writer(rank=0, **GROUP) as first,
            table.writer(rank=1, **GROUP) as second,
            table.writer(group="dropped", rank=0, world_size=1),
        ):
            first.add(KEYS, ONES)
            second.add(KEYS, ONES)
            first.flush()
            second.flush()
            raise InterruptedError
        table.drop_group("dropped")

    def _push_with_a_ticket(self, name):
        update = {"table": {"name": name}, "operation": "OPERATION_ADD", "keys": KEYS}
        ticket = {"writer": self._random.bytes(16), "sequence": 1, "last_part": True}
        self.ticketed_pushes[name] = PushRequest(
            updates=[update | {"values": ONES.ravel()}],
            ticket=ticket | {"first_sent_ms": int(time.time() * 1000)},
        )
        with RawClient(self._address) as raw:
            raw.rows.Push(self.ticketed_pushes[name])

    def _checkpoint(self):
        """No call asks for a checkpoint, but a restore is followed by one."""
        before = self._checkpoint_times()
        self._client.restore("before", ["checkpoint-int32"])
        wait_until(
            lambda: all(np.greater(self._checkpoint_times(), before)), "each shard has a checkpoint"
        )

    def _checkpoint_times(self):
        return [shard.snapshot_ms for shard in self._client.status().shards]
