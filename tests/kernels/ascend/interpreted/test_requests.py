"""What a request costs the device, counted from the engine down."""

from typing import NamedTuple

import numpy as np
import pytest

from embedserve.core.bags import Bags
from embedserve.core.catalog import Catalog
from embedserve.core.definition import Projection, TableDefinition
from embedserve.core.optimizers import SGD, Adagrad, Adam, RowwiseAdagrad
from embedserve.core.reads import Read
from embedserve.core.tickets import Push
from embedserve.core.updates import Operation, Update
from embedserve.engine.device.cpu import CpuDevice
from embedserve.engine.device.npu import NpuDevice
from embedserve.engine.settings import EngineSettings
from embedserve.engine.shard import ShardEngine
from embedserve.server.metrics.engine import engine_metrics
from embedserve_kernels.ascend import AscendBackend

from ..simulated_npu import SimulatedNpu
from .counting import counted
from .test_against_cpu import SMALL

DIM = 16
UNIQUE = np.arange(12) * 5
REPEATED = np.concatenate([UNIQUE[:8], UNIQUE[:4]])
VALUES = np.random.default_rng(0).integers(-4, 5, (12, DIM)).astype(np.float32)
BAGS = Bags(np.array([0, 4, 4, 12]))
WEIGHTED = Bags(BAGS.offsets, np.arange(12, dtype=np.float32))
ADD, GRADIENTS = Operation.ADD, Operation.GRADIENTS


class Cost(NamedTuple):
    copies_in: int
    launches: list
    copies_out: int
    waits: int


class Shard:
    """Tables whose rows exist, on an NPU. Every request is also made of a CPU, to compare."""

    def __init__(self, count=1, projected=False, dtype="float32", **settings):
        self.npu = SimulatedNpu(AscendBackend(SMALL, "cpu"))
        devices = (NpuDevice(self.npu), CpuDevice())
        self.engine, self.on_cpu = (ShardEngine.open(EngineSettings(), each) for each in devices)
        settings["projections"] = (Projection("p", 8, 1),) if projected else ()
        self.tables = tuple(
            TableDefinition(f"t{id_}", DIM, dtype, id=id_, **settings)
            for id_ in range(1, count + 1)
        )
        matrices = {(t.id, "p"): np.eye(DIM, 8, dtype=t.numpy_dtype) for t in self.tables}
        for engine in (self.engine, self.on_cpu):
            engine.install(Catalog(version=1, tables=self.tables, last_id=count), matrices)
            engine.push(
                Push([Update(t, Operation.SET, UNIQUE, VALUES * t.id) for t in self.tables])
            )

    def push(self, operation, keys, values=VALUES, **more):
        push = Push([Update(table, operation, keys, values, **more) for table in self.tables])
        cost, _ = self.cost_of(self.engine.push, push)
        kernels = self.kernels
        self.on_cpu.push(push)
        self.read(UNIQUE, projection="p" if self.tables[0].projections else "")
        self.kernels = kernels
        return cost

    def read(self, keys, **options):
        reads = [Read(table, keys, **options) for table in self.tables]
        cost, results = self.cost_of(self.engine.read, reads)
        for got, expected in zip(results, self.on_cpu.read(reads), strict=True):
            np.testing.assert_allclose(
                got.rows.astype(float), expected.rows.astype(float), 1e-3, 1e-5
            )
        return cost

    def cost_of(self, call, request):
        npu = self.npu
        npu.uploads = npu.downloads = npu.waits = 0
        with counted() as work:
            reply = call(request)
        assert not npu.busy
        self.kernels = work.kernels
        return Cost(npu.uploads, work.launches, npu.downloads, npu.waits + work.waits), reply


@pytest.mark.parametrize("operation", [ADD, GRADIENTS])
@pytest.mark.parametrize("projected", [False, True])
def test_a_fast_add_or_sgd_step_is_one_launch_that_loads_none_of_the_table(operation, projected):
    shard = Shard(projected=projected, optimizer=SGD(0.5))
    launches = ["add_rows"] + ["multiply_rows"] * projected
    assert shard.push(operation, REPEATED) == Cost(1, launches, 0, 1)
    assert shard.kernels[0].count("target", "read") == 0
    assert shard.kernels[0].bytes_moved() == REPEATED.nbytes + 2 * VALUES.nbytes


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("options", "kernel"),
    [
        ({}, "gather_row_tiles"),
        ({"projection": "p"}, "gather_row_tiles"),
        ({"bags": BAGS}, "pool_bags"),
        ({"bags": BAGS, "mean": True}, "pool_bags"),
        ({"bags": WEIGHTED}, "pool_bags"),
    ],
)
def test_a_lookup_is_one_of_each(dtype, options, kernel):
    shard = Shard(projected=True, dtype=dtype)
    assert shard.read(REPEATED, **options) == Cost(1, [kernel], 1, 1)
    row_elements = 8 if "projection" in options else DIM
    assert shard.kernels[0].count("source", "read") == len(REPEATED) * row_elements


@pytest.mark.parametrize(
    ("settings", "operation", "unique", "repeated"),
    [
        ({"deterministic": True}, ADD, "add_rows", "add_groups"),
        ({"dtype": "float16"}, ADD, "add_groups", "add_groups"),
        ({"dtype": "bfloat16"}, ADD, "add_groups", "add_groups"),
        ({}, Operation.MAX, "reduce_groups", "reduce_groups"),
        ({}, Operation.SET, "scatter_unique_rows", "scatter_tail_rows"),
        *(
            (settings, GRADIENTS, "step_groups", "step_groups")
            for settings in (
                {"optimizer": SGD(0.5), "deterministic": True},
                {"optimizer": SGD(0.5), "dtype": "float16"},
                {"optimizer": SGD(0.5, weight_decay=0.5)},
                {"optimizer": Adagrad(0.1)},
                {"optimizer": RowwiseAdagrad(0.1)},
                {"optimizer": Adam()},
                {"optimizer": Adam(), "dtype": "float16"},
            )
        ),
    ],
    ids=str,
)
def test_other_pushes_are_one_launch_after_a_sort_if_keys_repeat(
    settings, operation, unique, repeated
):
    shard = Shard(**settings)
    assert shard.push(operation, UNIQUE) == Cost(1, [unique], 0, 1)
    assert shard.push(operation, REPEATED) == Cost(1, ["torch.sort", repeated], 0, 1)


def test_half_precision_values_for_unique_keys_are_added_atomically():
    cost = Shard(dtype="float16").push(ADD, UNIQUE, VALUES.astype(np.float16))
    assert cost == Cost(1, ["add_rows"], 0, 1)


def test_the_gradients_of_bags_are_spread_inside_the_kernel():
    cost = Shard(optimizer=RowwiseAdagrad(0.1)).push(GRADIENTS, REPEATED, VALUES[:3], bags=WEIGHTED)
    assert cost == Cost(1, ["torch.sort", "step_groups"], 0, 1)


def test_a_transform_is_one_launch():
    cost = Shard().push(Operation.TRANSFORM, REPEATED, None, matrix=VALUES.T @ VALUES)
    assert cost == Cost(1, ["multiply_rows"], 0, 1)


def test_values_of_another_type_than_the_kernel_takes_are_converted_first():
    shard = Shard(dtype="float16", optimizer=Adam())
    cast = "torch._to_copy"
    assert shard.push(Operation.SET, UNIQUE) == Cost(1, [cast, "scatter_unique_rows"], 0, 1)
    halves = VALUES.astype(np.float16)
    assert shard.push(GRADIENTS, UNIQUE, halves) == Cost(1, [cast, "step_groups"], 0, 1)


def test_26_like_tables_cost_what_one_does_but_for_steps():
    shard = Shard(26, optimizer=SGD(0.5))
    assert shard.push(ADD, REPEATED) == Cost(1, ["add_rows"], 0, 1)
    assert shard.kernels[0].bytes_moved() == 26 * (REPEATED.nbytes + 2 * VALUES.nbytes)
    assert shard.read(REPEATED) == Cost(1, ["gather_row_tiles"], 1, 1)
    for options in ({"bags": BAGS, "mean": True}, {"bags": WEIGHTED}):
        assert shard.read(REPEATED, **options) == Cost(1, ["pool_bags"], 1, 1)
    assert shard.push(GRADIENTS, REPEATED) == Cost(1, ["add_rows"] * 26, 0, 1)


@pytest.mark.parametrize("settings", [{"deterministic": True}, {"dtype": "bfloat16"}], ids=str)
def test_like_tables_share_their_sort(settings):
    assert Shard(3, **settings).push(ADD, REPEATED) == Cost(1, ["torch.sort", "add_groups"], 0, 1)


def test_long_bags_do_not_share_a_launch_with_short_ones():
    shard = Shard(4)
    bags = [BAGS, Bags(np.arange(13))] * 2
    reads = [Read(table, UNIQUE, bags=each) for table, each in zip(shard.tables, bags, strict=True)]
    assert shard.cost_of(shard.engine.read, reads)[0].launches == ["pool_bags"] * 2


@pytest.mark.parametrize("seed", range(4))
def test_any_mixture_of_tables_and_operations_gives_the_cpus_bytes(seed):
    """Rows of 24 elements lie whole rows apart in some pairs of tables, and not in others."""
    random = np.random.default_rng(seed)
    layouts = [(24, "float32"), (24, "float32"), (24, "int32"), (16, "float16"), (4, "float32")] * 2
    tables = tuple(TableDefinition(f"t{n}", *each, id=n) for n, each in enumerate(layouts, 1))
    updates, reads = [], []
    for table in random.choice(tables, 30):
        keys = random.integers(0, 6, random.integers(1, 5))
        values = random.integers(-4, 5, (len(keys), table.dim)).astype(table.numpy_dtype)
        operation = ADD if random.random() < 0.85 else Operation.SET
        updates.append(Update(table, operation, keys, values, alpha=int(random.choice([1, 1, 2]))))
        bags = Bags(np.array([0, 1, len(keys)]))
        is_pooled = table.dtype != "int32" and random.random() < 0.5
        reads.append(Read(table, keys, bags=bags if is_pooled else None))
    results = []
    for device in (NpuDevice(SimulatedNpu(AscendBackend(SMALL, "cpu"))), CpuDevice()):
        engine = ShardEngine.open(EngineSettings(), device)
        engine.install(Catalog(version=1, tables=tables, last_id=len(tables)), {})
        for _ in range(2):
            engine.push(Push(updates))
        results.append([result.rows.tobytes() for result in engine.read(reads)])
    assert results[0] == results[1]


def test_each_kernel_is_timed_by_events():
    shard = Shard(3, projected=True)
    shard.push(ADD, REPEATED)
    seconds = shard.engine.store.meter.kernel_seconds["fast"]
    for operator, calls in {"index_add": 3, "gather_matmul_scatter": 6, "gather_rows": 1}.items():
        assert sum(seconds[operator].counts) == calls
        assert seconds[operator].total == pytest.approx(calls / 1000)


def test_the_memory_metrics_are_the_devices():
    shard = Shard()
    gauges = {
        m.name: m.samples[0].value for m in engine_metrics(shard.engine) if "memory" in m.name
    }
    assert gauges == {
        "embedserve_memory_limit_bytes": 2**30,
        "embedserve_device_memory_used_bytes": shard.npu.used_bytes,
        "embedserve_device_memory_total_bytes": shard.npu.capacity_bytes,
    }
    assert shard.npu.used_bytes > 0


def test_held_steps_land_before_a_table_moves_or_a_scan_copies_its_rows():
    shard = Shard()
    (definition,), table = shard.tables, shard.engine.store.tables[1]
    with shard.engine.store.device.batch():
        table.apply(Update(definition, ADD, UNIQUE, VALUES))
        table.reserve(20_000)
        table.apply(Update(definition, ADD, UNIQUE, VALUES))
        cursor = table.cursor()
        table.apply(Update(definition, ADD, UNIQUE, VALUES))
    assert np.array_equal(table.read(Read(definition, UNIQUE)).rows, 4 * VALUES)
    ((keys, arrays),) = cursor.advance()
    assert np.array_equal(arrays["rows"][keys.argsort()], 3 * VALUES)
