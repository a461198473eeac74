import asyncio
import pickle
import socket

import numpy as np
import pytest

from embedserve import AsyncClient, Client, InvalidArgument
from tests.support.checks import refused

pytestmark = pytest.mark.routes("direct", "gateway")

KEYS = list(range(1, 9))  # they span all three shards


def rows(bad=1.0):
    values = np.ones((8, 2))
    values[6, 1] = bad
    return values


BAD_CALLS = [
    (lambda t: t.add(KEYS, np.ones((7, 2))), r"shape \(7, 2\); expected \(8, 2\)"),
    (lambda t: t.add(KEYS, np.ones((8, 3))), r"shape \(8, 3\); expected \(8, 2\)"),
    (lambda t: t.add(KEYS, np.ones(16)), r"shape \(16,\)"),
    (lambda t: t.add(KEYS, [[1, 2]] * 7 + [[1]]), "values must be a dense array"),
    (lambda t: t.add(KEYS, [["1", "2"]] * 8), "values must be numbers"),
    (lambda t: t.add(KEYS, None), "values have shape"),
    (lambda t: t.add(np.array(KEYS, float), rows()), "keys must be integers; got float64"),
    (lambda t: t.add([*KEYS[:7], 1.5], rows()), r"keys\[7\] is 1.5"),
    (lambda t: t.add([*KEYS[:7], 2**64], rows()), r"keys\[7\] is 18446744073709551616"),
    (lambda t: t.add(KEYS, rows(np.nan)), r"values\[6, 1\] is nan"),
    (lambda t: t.add(KEYS, rows(-np.inf)), r"values\[6, 1\] is -inf"),
    (lambda t: t.add(KEYS, rows(1e39)), r"values\[6, 1\] is 1e\+39.*finite in float32"),
    (lambda t: t.set(KEYS, rows(65_520)), r"values\[6, 1\] is 65520.*finite in float16"),
    (lambda t: t.add(KEYS, rows(), alpha=np.nan), "alpha must be a number"),
    (lambda t: t.reduce(KEYS, rows(), "sum"), "reduction must be one of"),
    (lambda t: t.add([1, 100], np.ones((2, 2))), r"keys\[1\] is 100; expected a key in \[0, 100\)"),
    (lambda t: t.add([1, -1], np.ones((2, 2))), r"keys\[1\] is -1"),
    (lambda t: t.add([1, 2**63 - 1], np.ones((2, 2))), r"keys\[1\] is 9223372036854775807"),
    (lambda t: t.delete([1, 100]), r"keys\[1\] is 100"),
    (lambda t: t.get([[1], [100]]), r"keys\[1, 0\] is 100"),
    (lambda t: t.get([1], missing="none"), "missing must be one of"),
    (lambda t: t.add_elements([1, 2], [0, 2], [1, 1]), r"columns\[1\] is 2; expected .* 0 to 1"),
    (lambda t: t.set_elements([1, 2], [0], [1, 1]), r"columns have shape \(1,\)"),
    (lambda t: t.transform_in_place(KEYS, np.ones((2, 3))), r"expected \(2, 2\)"),
    (lambda t: t.set_projection("p", np.ones((3, 2))), r"expected \(2, 1 to 16384\)"),
    (lambda t: t.set_projection("p", [[1], [np.nan]]), r"matrix\[1, 0\] is nan"),
    (lambda t: t.writer(group="g", rank=2, world_size=2), "rank must be an integer from 0 to 1"),
    (lambda t: t.writer(rank=0), "needs group, rank and world_size"),
]


def test_bad_calls_name_the_place_and_change_nothing(new_table):
    table = new_table(2, "float16", key_limit=100)
    table.set(KEYS, rows())
    digest = table.digest()
    for call, message in BAD_CALLS:
        with refused("INVALID_ARGUMENT", f"{message}"):
            call(table)
    assert table.digest() == digest
    table.add(KEYS, rows())
    assert (table.get(KEYS) == 2).all()


def test_int32_tables_take_whole_numbers_only(new_table):
    table = new_table(1, "int32")
    for call, message in [
        (lambda: table.add([1], [[1.5]]), "values must be integers"),
        (lambda: table.add([1], [[2**31]]), r"values\[0, 0\] is 2147483648"),
        (lambda: table.add([1], [[1]], alpha=0.5), "alpha must be an integer"),
        (lambda: table.reduce([1], [[1]], "mean"), "has no mean"),
        (lambda: table.set_projection("p", [[1]]), "cannot be multiplied"),
    ]:
        with refused("INVALID_ARGUMENT", f"{table.name}.*{message}"):
            call()
    assert table.count() == 0


def test_one_bad_table_stops_the_whole_call(client, new_table):
    good, bad = new_table(2), new_table(2)
    with refused("INVALID_ARGUMENT", bad.name):
        client.push_many({good.name: (KEYS, rows()), bad.name: (KEYS, rows(np.nan))})
    with refused("NOT_FOUND", "there is no table 'absent'"):
        client.push_many({good.name: (KEYS, rows()), "absent": (KEYS, rows())})
    assert good.count() == bad.count() == 0


def test_a_server_that_is_not_there():
    with socket.socket() as unlistened:
        unlistened.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unlistened.getsockname()[1]}"
        for options in ({"timeout_s": 10}, {"timeout_s": 3600, "wait_for_server": False}):
            with Client(address, **options) as client, refused("UNAVAILABLE", address):
                client.table("items")


@pytest.mark.parametrize("options", [{"address": "nowhere"}, {"timeout_s": 0}, {"timeout_s": "1"}])
def test_bad_client_arguments(options):
    with pytest.raises(InvalidArgument, match=next(iter(options))):
        Client(**options)


def test_a_closed_client_says_so(server, new_table):
    with Client(server.address) as client:
        table = client.table(new_table().name)
    with refused("FAILED_PRECONDITION", "the client is closed") as caught:
        table.get([1])
    assert pickle.loads(pickle.dumps(caught.value)).status == caught.value.status


@pytest.mark.parametrize("row_count", [30, 3000], ids=["one part", "several"])
def test_a_table_that_another_client_dropped_stops_the_whole_call(
    server, client, new_table, row_count
):
    good, gone = new_table(1024), new_table(1)
    good.get([1])
    batches = {
        good.name: (np.arange(row_count), np.ones((row_count, 1024))),
        gone.name: ([1], [[1]]),
    }
    with Client(server.address) as other:
        other.drop_table(gone.name)
        with refused("NOT_FOUND", gone.name) as caught:
            client.push_many(batches)
        assert (good.count(), caught.value.maybe_applied) == (0, False)
        other.create_table(gone.name, 1)
    client.push_many(batches)
    assert (good.get(np.arange(row_count)) == 1).all()


def test_an_async_client_says_that_it_cannot_change_loops(server):
    client = AsyncClient(server.address)

    async def first():
        await client.list_tables()
        with refused("FAILED_PRECONDITION", "event loop"):
            await asyncio.to_thread(asyncio.run, client.list_tables())
        await client.close()

    asyncio.run(first())
