"""Tables on the NPU device, with interpreted kernels and simulated memory."""

import dataclasses

import numpy as np
import pytest
import torch

from embedserve.core.definition import Projection, TableDefinition
from embedserve.core.dtypes import BFLOAT16, FLOAT32
from embedserve.core.errors import ResourceExhausted
from embedserve.core.initializers import Normal
from embedserve.core.limits import MIB
from embedserve.core.optimizers import Adagrad
from embedserve.core.reads import Read
from embedserve.core.updates import Operation, Update
from embedserve.engine.device.cpu import CpuDevice
from embedserve.engine.device.host import as_array
from embedserve.engine.device.npu import NpuDevice
from embedserve.engine.table.table import Table
from embedserve_kernels.ascend import AscendBackend

from ..simulated_npu import SimulatedNpu
from .test_against_cpu import SMALL

KEYS = np.array([5, 9, 5, 2**40, -3, 9, 5])
WIDE = 16_384  # 16 rows of float32 are a MiB


@pytest.fixture
def npu(backend):
    return SimulatedNpu(backend, table_bytes=10 * MIB)


def projected_table(device, dtype):
    settings = {"initializer": Normal(seed=1), "optimizer": Adagrad(0.1), "deterministic": True}
    definition = TableDefinition("t", 12, dtype, **settings)
    table, projection = Table(definition, device), Projection("p", 12, 1)
    table.prepare(projection, np.eye(12)[::-1].astype(definition.numpy_dtype))
    table.redefine(dataclasses.replace(definition, projections=(projection,)))
    return table


def updates_of_every_kind(definition):
    random = np.random.default_rng(0)
    for step, operation in enumerate(Operation):
        update = Update(definition, operation, KEYS + step % 3)
        values = random.normal(size=(len(KEYS), 12)).astype(np.float32)
        if operation is Operation.TRANSFORM:
            yield dataclasses.replace(update, matrix=-np.eye(12).astype(definition.numpy_dtype))
        elif operation in (Operation.ADD_ELEMENTS, Operation.SET_ELEMENTS):
            yield dataclasses.replace(update, values=values[:, 0].copy(), columns=KEYS % 12)
        else:
            yield dataclasses.replace(update, values=values, alpha=0.3)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_each_push_is_one_copy_is_waited_for_and_gives_the_cpus_bytes(npu, dtype):
    device = NpuDevice(npu)
    table, on_cpu = (projected_table(each, dtype) for each in (device, CpuDevice()))
    stepped = False
    for update in updates_of_every_kind(table.definition):
        npu.uploads = npu.rereads = 0
        stepped = stepped or update.operation is Operation.GRADIENTS
        with device.batch():
            table.apply(update)
        assert (npu.uploads, npu.busy) == (1 + npu.rereads, False), update.operation
        on_cpu.apply(update)
        for projection in ("", "p"):
            read = Read(table.definition, np.arange(-3, 12), projection=projection)
            rows, expected = table.read(read).rows, on_cpu.read(read).rows
            if stepped:  # an optimizer's bits are promised on one backend only
                np.testing.assert_allclose(rows.astype(float), expected.astype(float), 1e-2, 1e-6)
            else:
                assert rows.tobytes() == expected.tobytes()
            assert not npu.busy
    table.check_integrity()


def test_the_start_up_check_passes():
    NpuDevice(SimulatedNpu(AscendBackend(SMALL, "cpu"))).check()


def test_staged_arrays_keep_their_types_shapes_and_bytes(npu):
    arrays = [np.ones((3, 1), BFLOAT16), np.empty((0, 4), FLOAT32), KEYS, np.empty(0, np.int32)]
    staged = [as_array(tensor) for tensor in NpuDevice(npu).stage(*arrays)]
    for got, given in zip(staged, arrays, strict=True):
        assert (got.dtype, got.shape, got.tobytes()) == (given.dtype, given.shape, given.tobytes())


def test_a_column_fills_the_device_without_ever_needing_twice_its_size(npu):
    column, sizes = NpuDevice(npu).column(WIDE, FLOAT32), set()
    for slots in range(1, 161):
        column.grow(slots)
        assert not column.tensor[slots - 1 :].any()
        column.tensor[slots - 1] = slots
        sizes.add(len(column.tensor))
    with pytest.raises(MemoryError, match="room for 0"):
        column.grow(161)
    assert column.tensor[:, -1].tolist() == list(range(1, 161))
    assert npu.peak_bytes == npu.used_bytes == 10 * MIB
    assert len(sizes) < 16


@pytest.mark.parametrize("slots", [70, 150], ids=["within the device", "by way of the host"])
def test_a_column_survives_an_allocation_that_fails_after_all(npu, monkeypatch, slots):
    def fragmented(*shape_and_type):
        raise torch.OutOfMemoryError("no block is large enough")

    column = NpuDevice(npu).column(WIDE, FLOAT32)
    column.grow(60)
    column.tensor.fill_(7)
    with monkeypatch.context() as patch:
        patch.setattr(npu, "allocate", fragmented)
        with pytest.raises(MemoryError, match="no block"):
            column.grow(slots)
    assert torch.equal(column.tensor, torch.full((60, WIDE), 7.0))
    assert npu.used_bytes == 60 * WIDE * 4


def test_a_full_device_refuses_the_push_and_keeps_the_table(npu):
    table = Table(TableDefinition("t", WIDE), NpuDevice(npu))

    def add(keys):
        ones = np.ones((len(keys), WIDE), np.float32)
        table.apply(Update(table.definition, Operation.ADD, np.array(keys), ones))

    add([1, 2])
    with pytest.raises(ResourceExhausted, match="npu memory is full"):
        add(range(200))
    add([2])
    assert len(table) == 2
    assert table.read(Read(table.definition, np.arange(4))).rows[:, 0].tolist() == [0, 1, 2, 0]
    table.check_integrity()
