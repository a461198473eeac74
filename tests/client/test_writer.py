import asyncio
import inspect
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import embedserve
from embedserve import AsyncClient, Client
from tests.support.checks import assert_same_bits, refused
from tests.support.model import ModelTable

pytestmark = pytest.mark.routes("direct", "gateway")

KEYS = np.arange(16)
ONES = np.ones((16, 1), np.float32)


def test_batches_are_applied_in_order_through_changes_of_the_table(server, new_table):
    """Each change makes the shards refuse what is on its way, which is then sent again."""
    rng = np.random.default_rng(0)
    table, model = new_table(2, deterministic=True), ModelTable(2)
    keys, values = np.empty(3, np.int64), np.empty((3, 2), np.float32)
    with Client(server.address) as other, table.writer() as writer:
        for step in range(60):
            keys[:], values[:] = rng.integers(0, 8, 3), rng.normal(size=(3, 2))  # reused at once
            for target in (writer, model):
                target.add(keys, values) if step % 3 else target.reduce(keys, values, "mul")
            if step % 20 == 5:
                other.table(table.name).set_projection("p", np.eye(2))
    assert_same_bits(table.get(KEYS), model.get(KEYS))


def test_a_writer_outlives_bad_input_but_not_its_close(new_table):
    table = new_table(1)
    with table.writer() as writer:
        writer.add(KEYS, ONES)
        with refused("INVALID_ARGUMENT", "nan"):
            writer.add(KEYS, ONES * np.nan)
        writer.add(KEYS, ONES)
        writer.flush()
        assert (table.get(KEYS) == 2).all()
    with refused("FAILED_PRECONDITION", "is closed"):
        writer.add(KEYS, ONES)


def test_pushes_made_before_an_exception_or_a_clients_close_count(server, new_table):
    table = new_table(1)
    with Client(server.address) as other:
        with pytest.raises(ZeroDivisionError), other.table(table.name).writer() as writer:
            writer.add(KEYS, ONES)
            raise ZeroDivisionError
        table.alter(deterministic=True)  # so that the next push needs a retry
        assert (table.get(KEYS) == 1).all()
        forgotten = other.table(table.name).writer()
        table.alter(deterministic=False)
        forgotten.add(KEYS, ONES)
    assert (table.get(KEYS) == 2).all()


def test_a_writer_reports_that_its_table_was_dropped(server, new_table):
    table = new_table(1)
    with refused("NOT_FOUND", table.name), table.writer() as writer:
        with Client(server.address) as other:
            other.drop_table(table.name)
        writer.add(KEYS, ONES)


def test_threads_share_a_client_and_a_writer_and_never_see_half_a_row(new_table):
    table, rows = new_table(64), np.ones((16, 64), np.float32)

    def work(writer):
        for _ in range(10):
            table.add(KEYS, rows)
            writer.add(KEYS, rows)
            seen = table.get(KEYS)
            assert (seen == seen[:, :1]).all()

    with table.writer() as writer, ThreadPoolExecutor(6) as pool:
        list(pool.map(work, [writer] * 6))
    assert (table.get(KEYS) == 120).all()


def test_the_async_client_does_the_same(server, client, new_table):
    name = new_table(1).name
    client.get_many({name: [1]})

    async def main():
        async with AsyncClient(server.address, direct=client.is_direct) as async_client:
            table = await async_client.table(name)
            await asyncio.gather(*(table.add(KEYS, ONES) for _ in range(20)))
            async with table.writer() as writer:
                client.table(name).alter(deterministic=True)
                for _ in range(20):
                    await writer.add(KEYS, ONES, alpha=2)
            with refused("INVALID_ARGUMENT", "shape"):
                await table.add(KEYS, ONES[1:])
            assert async_client.is_direct == client.is_direct
            return await table.get(KEYS), await table.count()

    rows, count = asyncio.run(main())
    assert (rows.ravel().tolist(), count) == ([60] * 16, 16)


@pytest.mark.parametrize("name", ["Client", "Table", "Writer"])
def test_both_clients_have_one_surface(name):
    def surface(kind):
        members = {key: getattr(kind, key) for key in dir(kind) if not key.startswith("_")}
        return {key: callable(m) and inspect.signature(m).parameters for key, m in members.items()}

    assert surface(getattr(embedserve, name)) == surface(getattr(embedserve, f"Async{name}"))


def test_closing_a_client_reports_a_failure_that_no_call_has(server, new_table):
    table = new_table(1)
    other = Client(server.address)
    forgotten = other.table(table.name).writer()
    table.drop()
    with refused("NOT_FOUND", table.name):
        forgotten.add(KEYS, ONES)
        while forgotten._inner._sender.is_underway:
            pass
        del forgotten
        other.close()


def test_threads_follow_a_recreated_table_together(server, client, new_table):
    name = new_table(1).name
    with Client(server.address) as other, ThreadPoolExecutor(8) as pool:
        for _ in range(4):
            other.drop_table(name)
            other.create_table(name, 1)
            list(pool.map(client.get_many, [{name: KEYS}] * 8))


@pytest.mark.routes("direct")
def test_a_writer_that_is_cancelled_while_its_block_flushes_sends_nothing_again(server, new_table):
    name = new_table(1, deterministic=True).name

    async def scenario():
        async with AsyncClient(server.address) as client:
            writer = (await client.table(name)).writer(group="job", rank=0, world_size=2)
            with pytest.warns(RuntimeWarning, match="1 pushes"), pytest.raises(TimeoutError):
                async with asyncio.timeout(None) as limit, writer:
                    await writer.set([1], [[1]])
                    limit.reschedule(0)
            assert not writer._sender.is_underway

    asyncio.run(scenario())
