"""Single cases with a known answer, most of them faults that similar systems have had."""

import numpy as np
import pytest

from embedserve.core.dtypes import DTYPES
from embedserve.core.errors import DataLoss, MissingKey, ResourceExhausted
from embedserve.core.initializers import Normal
from embedserve.engine.changes import Commit, Install
from embedserve.engine.index import key_index
from embedserve.engine.meter import Meter
from embedserve.engine.table.table import Table
from tests.engine.helpers import DEVICE, by_key, defined, drain, read, rows_of, store_with, update

both_modes = pytest.mark.parametrize("deterministic", [False, True])


def table_of(*arguments, meter=None, **settings):
    return Table(defined("items", *arguments, **settings), DEVICE, meter)


def push(table, *arguments, **options):
    table.apply(update(table.definition, *arguments, **options))


@both_modes
@pytest.mark.parametrize("dtype", DTYPES)
def test_no_update_to_a_repeated_key_is_dropped(dtype, deterministic):
    table = table_of(1, dtype, deterministic=deterministic)
    push(table, "add", [5] * 4096, np.ones((4096, 1), int))
    assert read(table, [5]).tolist() == [[4096]]


@both_modes
def test_a_bfloat16_sum_is_rounded_once(deterministic):
    table = table_of(1, "bfloat16", deterministic=deterministic)
    push(table, "add", [5] * 10_000, np.full((10_000, 1), 0.5))
    assert read(table, [5]).tolist() == [[4992]]


@both_modes
def test_of_equal_keys_the_last_set_wins(deterministic):
    table = table_of(1, deterministic=deterministic)
    push(table, "set", [7, 7, 7], [[1], [2], [3]])
    assert read(table, [7]).tolist() == [[3]]


@pytest.mark.parametrize("how", ["min", "max"])
def test_a_tie_keeps_the_earlier_operand(how):
    table = table_of(2, deterministic=True)
    push(table, how, [1, 1], [[0.0, -0.0], [-0.0, 0.0]])
    assert np.signbit(read(table, [1])).tolist() == [[False, True]]


def test_reading_creates_no_row_and_can_insist_on_one():
    table = table_of(2, initializer=Normal())
    push(table, "set", [1], [[1, 2]])
    assert read(table, [2]).all()
    with pytest.raises(MissingKey, match=r"keys\[1\] is 2"):
        read(table, [1, 2], missing="error")
    assert len(table) == 1


def test_rows_that_overflow_are_kept_and_counted():
    class Counting(Meter):
        def pushed(self, update, distinct_keys, overflowed_rows):
            counts.append((distinct_keys, overflowed_rows))

    counts = []
    table = table_of(1, "float16", meter=Counting())
    push(table, "add", [1, 1, 2], [[60_000], [60_000], [1]])
    assert read(table, [1, 2]).tolist() == [[np.inf], [1]]
    assert counts == [(2, 1)]


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_a_projection_has_the_same_bits_however_its_row_came_about(dtype):
    """Recovery computes projections anew, in other batches than the pushes had."""
    rng, keys = np.random.default_rng(0), np.arange(50)
    matrix = rng.standard_normal((37, 21), np.float32).astype(DTYPES[dtype])
    early, late, untouched = (
        store_with(defined("t", 37, dtype, initializer=Normal())) for _ in "123"
    )
    definition = early.catalog.by_id[1]
    install = Install(early.catalog.set_projection(definition, "p", 21), {(1, "p"): matrix})
    early.apply(install)
    for some in np.array_split(rng.permutation(keys), [1, 3, 10, 27]):
        for store in (early, late):
            push(store.tables[1], "add", some, np.zeros((len(some), 37)))
    late.apply(install)
    untouched.apply(install)
    projected = [read(s.tables[1], keys, projection="p") for s in (early, late, untouched)]
    assert len({rows.tobytes() for rows in projected}) == 1


def test_a_cut_does_not_see_a_slot_given_to_another_key():
    table = table_of(1)
    push(table, "set", [1, 2], [[1], [2]])
    expected, cursor = rows_of(table), table.cursor()
    push(table, "delete", [1])
    push(table, "set", [3, 4], [[3], [4]])
    assert by_key(drain(cursor)) == expected


def test_cuts_of_a_table_that_is_only_read_do_not_pile_up():
    table = table_of(1)
    for _ in range(5):
        rows_of(table)
    assert len(table.slots._cursors) <= 1


def test_a_push_that_cannot_fit_is_refused_before_any_of_it_is_applied(monkeypatch):
    monkeypatch.setattr(key_index, "MAX_ROWS_PER_SHARD", 3)
    store = store_with(defined(dim=1))
    halves = [update(store.catalog.by_id[1], "set", [n, n + 1], [[1], [1]]) for n in (0, 2)]
    with pytest.raises(ResourceExhausted, match="at most 3 rows"):
        store.reserve(Commit(0, halves))
    assert len(store.tables[1]) == 0


def test_a_lost_table_says_so_until_it_is_dropped():
    store = store_with(defined())
    definition = store.catalog.by_id[1]
    store.lost.add(1)
    with pytest.raises(DataLoss, match="items"):
        store.reserve(Commit(0, [update(definition, "delete", [1])]))
    store.apply(Install(store.catalog.drop(definition).create(defined()), {}))
    assert not store.lost
    assert len(store.table(store.catalog.by_name["items"])) == 0


def test_many_updates_of_one_wide_row_reserve_one_row():
    (table,) = store_with(defined(dim=16_384)).tables.values()
    ones = np.ones(100_000, int)
    table.apply(update(table.definition, "add_elements", ones, ones, columns=ones))
    assert (read(table, [1])[0, 1], len(table._rows.tensor)) == (100_000, 2)


def test_many_new_rows_get_their_initial_values_block_by_block(monkeypatch):
    monkeypatch.setattr("embedserve.engine.table.table._SEEDED_ELEMENTS", 64)
    table, keys = store_with(defined(dim=8, initializer=Normal())).tables[1], np.arange(50)
    initial = read(table, keys)
    table.apply(update(table.definition, "add_elements", keys, np.ones(50), columns=keys % 8))
    initial[keys, keys % 8] += 1
    assert (read(table, keys) == initial).all()
