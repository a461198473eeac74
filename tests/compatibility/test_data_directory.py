"""Today's server has opened the directory in which the released one wrote `History`."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from embedserve import Client
from embedserve.formats import import_table
from tests.compatibility.calls import ONES, OPTIMIZERS
from tests.compatibility.history import GROUP, INITIALIZERS, MATRIX, PLACES
from tests.compatibility.references import KEYS
from tests.support.checks import assert_same_bits
from tests.support.raw import RawClient

places = pytest.mark.parametrize("place", PLACES)

EXPORT = """
import sys
from embedserve import Client
from embedserve.formats import export_table
with Client(sys.argv[1], timeout_s=60) as client:
    for path in sys.argv[3:]:
        export_table(client.table(sys.argv[2]), path)
"""


@pytest.fixture
def client(todays_server):
    with Client(todays_server.address, timeout_s=60) as client:
        yield client


def assert_holds(table, model):
    assert_same_bits(table.get(KEYS), model.get(KEYS))
    assert table.digest() == model.digest()


def test_definitions(client, history):
    written = [table for table in client.list_tables() if table.name.startswith(tuple(PLACES))]
    assert written == history.definitions


@places
@pytest.mark.parametrize("dtype", INITIALIZERS)
def test_rows(client, history, place, dtype):
    assert_holds(client.table(f"{place}-{dtype}"), history.models[f"{place}-{dtype}"])


@places
@pytest.mark.parametrize("kind", [optimizer.kind for optimizer in OPTIMIZERS])
def test_training_goes_on_from_its_state(client, history, place, kind):
    table, trained = client.table(f"{place}-{kind}"), history.trained[f"{place}-{kind}"]
    trained.check(table.get(KEYS))
    table.apply_gradients(KEYS, ONES)
    trained.step(ONES)
    trained.check(table.get(KEYS))


@places
def test_a_projection_is_kept_and_follows_pushes(client, place):
    table = client.table(f"{place}-projected")
    assert_array_equal(table.get(KEYS, projection="tower"), ONES @ MATRIX)
    table.add(KEYS, ONES)
    assert_array_equal(table.get(KEYS, projection="tower"), 2 * ONES @ MATRIX)


@places
def test_counts_toward_admission_are_kept(client, place):
    table = client.table(f"{place}-picky")
    assert table.count() == 0
    table.add(KEYS, 3 * ONES)
    assert_array_equal(table.get(KEYS), 3 * ONES)


@places
@pytest.mark.filterwarnings("ignore:.*were applied by an earlier writer")
def test_an_open_group_goes_on_and_repeats_no_step(client, place):
    table = client.table(f"{place}-group")
    assert [(group.name, group.next_steps) for group in table.groups()] == [("job", [1, 1])]
    with table.writer(rank=0, **GROUP) as first, table.writer(rank=1, **GROUP) as second:
        for values in (100 * ONES, 10 * ONES):
            first.add(KEYS, values)
            second.add(KEYS, values)
    assert_array_equal(table.get(KEYS), 22 * ONES)


@places
def test_a_retry_is_known_and_the_next_push_applied(client, todays_server, history, place):
    table, push = client.table(f"{place}-retried"), history.ticketed_pushes[f"{place}-retried"]
    with RawClient(todays_server.address) as raw:
        push.ticket.retry = True
        raw.rows.Push(push)
        assert_array_equal(table.get(KEYS), ONES)
        push.ticket.sequence += 1
        raw.rows.Push(push)
        assert_array_equal(table.get(KEYS), 2 * ONES)


def test_exported_files(client, run_released, released_server, history, tmp_path):
    paths = [tmp_path / f"rows.{kind}" for kind in ("safetensors", "parquet", "npz", "csv")]
    run_released("-c", EXPORT, released_server.address, "log-float32", *paths)
    model = history.models["log-float32"]
    keys = KEYS[model.contains(KEYS)]
    for path in paths:
        import_table(client, f"imported-{path.suffix[1:]}", [path])
        table = client.table(f"imported-{path.suffix[1:]}")
        assert table.count() == len(keys)
        assert_same_bits(table.get(keys), model.get(keys))


def test_a_snapshot(client, history):
    """It comes last, since it rolls a table back."""
    name = "checkpoint-float32"
    then = history.models_in_snapshot[name]
    assert not np.array_equal(client.table(name).get(KEYS), then.get(KEYS))
    client.restore("before", [name])
    assert_holds(client.table(name), then)
