"""The host's bound spares rereading rows, and never hides one that overflowed."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from embedserve.core.definition import TableDefinition
from embedserve.core.dtypes import BFLOAT16
from embedserve.core.initializers import Normal
from embedserve.core.optimizers import SGD, Adagrad, Adam, RowwiseAdagrad
from embedserve.core.reads import Read
from embedserve.core.updates import REDUCTIONS, Operation, Update
from embedserve.engine.device.npu import NpuDevice
from embedserve.engine.table.overflow import largest
from embedserve.engine.table.table import Table
from embedserve_kernels.cpu import CpuBackend

from .simulated_npu import SimulatedNpu

DIM = 4
OPTIMIZERS = [SGD(2), SGD(3, weight_decay=1e3), Adagrad(2e4), RowwiseAdagrad(2e4), Adam(2e4)]
COPIES = [Operation.SET, Operation.SET_STATE]
ARITHMETIC = [Operation.ADD, Operation.GRADIENTS, Operation.TRANSFORM, *REDUCTIONS]
SIZES = [0, 1e-30, 1e-3, 1, -1, 300, 2e4, -4e4, 1e15, 1e20, 1e38, -3e38]
pushes = st.tuples(
    st.sampled_from(ARITHMETIC + COPIES),
    st.lists(st.integers(0, 2), min_size=1, max_size=5),
    st.sampled_from(SIZES),
)


def on_npu(definition):
    npu = SimulatedNpu(CpuBackend())
    return npu, Table(definition, NpuDevice(npu))


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=str)
@settings(max_examples=60)
@given(st.lists(pushes, min_size=1, max_size=6), st.sampled_from([None, Normal(std=2e4, seed=1)]))
def test_every_row_that_is_not_finite_is_counted(dtype, optimizer, steps, initializer):
    definition = TableDefinition("t", DIM, dtype, optimizer=optimizer, initializer=initializer)
    check_counts(definition, steps)


@pytest.mark.parametrize(
    ("operation", "size", "optimizer"),
    [
        (Operation.ADD, 100, None),
        (Operation.MUL, 1.01, None),
        (Operation.TRANSFORM, 0.5, None),
        (Operation.GRADIENTS, 50, SGD(2)),
        (Operation.GRADIENTS, 0, SGD(1, weight_decay=3)),
        (Operation.GRADIENTS, 1e-3, Adagrad(9000)),
        (Operation.GRADIENTS, 1e-3, RowwiseAdagrad(9000)),
        (Operation.GRADIENTS, 1e-3, Adam(9000)),
    ],
    ids=str,
)
def test_small_steps_that_add_up_to_an_overflow_are_counted(operation, size, optimizer):
    steps = [(Operation.SET, [0], 1)] + [(operation, [0] * 40, size)] * 40
    assert check_counts(TableDefinition("t", DIM, "float16", optimizer=optimizer), steps) > 0


def check_counts(definition, steps):
    """After each push, the metric equals a count of the rows read back. Gives the last count."""
    (_, table), expected = on_npu(definition), 0
    for operation, keys, size in steps:
        width = definition.state_dim if operation is Operation.SET_STATE else DIM
        if not width:
            continue
        update = Update(definition, operation, np.array(keys))
        if operation is Operation.TRANSFORM:
            update.matrix = np.full((DIM, DIM), size, definition.numpy_dtype)
        else:
            update.values = np.full((len(keys), width), size, np.float32)
        table.apply(update)
        if operation in ARITHMETIC:
            rows = table.read(Read(definition, np.unique(keys))).rows
            expected += np.count_nonzero(~np.isfinite(rows).all(axis=1))
        assert table.meter.rows[definition.id].overflowed == expected
    return expected


@pytest.mark.parametrize(
    ("operation", "size"), [(Operation.GRADIENTS, 1), (Operation.MUL, 1.05)], ids=str
)
def test_adam_and_small_factors_reread_nothing_in_float16(operation, size):
    definition = TableDefinition("t", DIM, "float16", optimizer=Adam())
    npu, table = on_npu(definition)
    for _ in range(100):
        table.apply(Update(definition, operation, np.arange(2), np.full((2, DIM), size, "f4")))
    assert npu.rereads == 0


@pytest.mark.parametrize(
    ("optimizer", "state", "sizes"),
    [
        (Adam(100), [1, 1e-12, 5000], [0]),
        (Adam(10, betas=(0.999, 0.5)), [0, 0, 5000], [1] + [0] * 60),
        (Adam(10, betas=(0.9, 0)), [0, 0, 5000], [1, 0]),
        (Adam(10, eps=1e-30), [0, 0, 5000], [1e-25]),
    ],
    ids=["a loaded state", "a first moment that outlasts", "no second moment", "an underflow"],
)
def test_adams_steps_far_beyond_its_rate_are_counted(optimizer, state, sizes):
    steps = [(Operation.SET_STATE, [0], np.repeat(state, [DIM, DIM, 1]))]
    steps += [(Operation.GRADIENTS, [0], size) for size in sizes]
    assert check_counts(TableDefinition("t", DIM, "float16", optimizer=optimizer), steps) > 0


def test_a_bound_that_has_drifted_is_measured_anew():
    definition = TableDefinition("t", 2**14, "float16")  # so wide that its array has few rows
    (npu, table), waits = on_npu(definition), []
    for sign in [1, -1] * 40:
        before, values = npu.waits, np.full((1, definition.dim), sign * 1000, np.float32)
        table.apply(Update(definition, Operation.ADD, np.array([7]), values))
        waits.append(npu.waits - before)
    first_reread = waits.index(2)
    assert first_reread > 10
    assert 1 in waits[first_reread:]


@pytest.mark.parametrize("dtype", [np.float32, np.float16, BFLOAT16])
@pytest.mark.parametrize(
    ("values", "expected"),
    [([], 0), ([1, 3], 3), ([-1, -3], 3), ([2, -3], 3), ([-2, 3], 3), ([1, -np.nan], np.inf)],
)
def test_largest(dtype, values, expected):
    assert largest(np.array(values, dtype)) == expected
