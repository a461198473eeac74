import numpy as np
import pytest

from embedserve import SGD, Adagrad, Adam, RowwiseAdagrad
from embedserve.core.gradients import checked_gradients
from embedserve.engine.table.small_steps import is_small_step
from tests.engine.helpers import defined, drain, store_with


@pytest.mark.parametrize("dim", [1, 16, 37])
@pytest.mark.parametrize("kind", [SGD, Adagrad, RowwiseAdagrad, Adam])
def test_a_small_step_gives_the_operators_bytes_and_leaves_its_input(kind, dim):
    optimizer, random = kind(0.1, weight_decay=0.01), np.random.default_rng(0)
    store = store_with(*(defined(name, dim, optimizer=optimizer) for name in "ab"))
    quick, general = store.tables.values()
    for step, lr in enumerate([None, 0.5, 0.0, None] * 4):
        keys, values = random.permutation(40)[:30], random.normal(size=(30, dim)).astype("f4")
        if step % 3 != 2:  # as a trainer sends them
            keys.sort()
        if step == 15:
            keys[1] = keys[0]
        values[0] = -0.0
        before = values.tobytes()
        small = checked_gradients(quick.definition, keys, values, lr=lr)
        in_bags = checked_gradients(general.definition, keys, values, np.arange(31), lr=lr)
        assert is_small_step(quick.definition, small, 30)
        assert not is_small_step(general.definition, in_bags, 30)
        quick.apply(small)
        general.apply(in_bags)
        assert values.tobytes() == before
    ours, theirs = (table.chunk_at(np.arange(1, len(table) + 1)) for table in (quick, general))
    assert [each.tobytes() for each in ours.arrays.values()] == [
        each.tobytes() for each in theirs.arrays.values()
    ]


def test_a_step_on_rows_that_exist_reaches_cursors_feeds_and_the_count_of_overflows():
    store = store_with(defined("t", 1, optimizer=SGD(1)))
    (table,) = store.tables.values()

    def step(size):
        table.apply(checked_gradients(table.definition, [1, 2], np.full((2, 1), size, "f4")))

    step(1)
    cursor = table.cursor()
    step(1)
    assert [chunk.arrays["rows"].tolist() for chunk in drain(cursor)] == [[[-1], [-1]]]
    for size in (1, 3e38, 3e38):
        step(size)
    assert table.meter.rows[table.definition.id].overflowed == 2
    history = table.slots.keep_feed().history
    before = history.position
    step(1)
    assert history.position == before + 2
