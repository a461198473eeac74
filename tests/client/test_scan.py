import asyncio

import numpy as np
import pytest

from embedserve import AsyncClient, Client
from embedserve.core.limits import MAX_SCANS
from embedserve.v1.rows_pb2 import ScanRequest
from tests.support.checks import Scrape, refused
from tests.support.model import shard_of

KEYS = np.arange(-1500, 1500)


def joined(pages):
    keys, rows = (np.concatenate(arrays) for arrays in zip(*pages, strict=True))
    return keys[keys.argsort()], rows[keys.argsort()]


def test_a_scan_has_each_shard_as_it_was_whatever_is_written_meanwhile(new_table):
    table = new_table(1024)
    table.set(KEYS, np.repeat(KEYS[:, None], 1024, axis=1))
    first_shard = np.array([key for key in KEYS.tolist() if shard_of(key, 3) == 0])
    pages = table.scan()
    seen = [next(pages)]
    assert len(seen[0][0]) < len(first_shard)
    table.delete(first_shard[::2])
    table.add(first_shard[1::2], np.ones((len(first_shard) // 2, 1024)))
    keys, rows = joined([*seen, *pages])
    assert keys.tolist() == KEYS.tolist()
    assert (rows == KEYS[:, None]).all()


def test_a_projection_is_scanned_with_one_matrix(server, new_table):
    table = new_table(2)
    assert list(table.scan()) == []
    table.set(KEYS, np.stack([KEYS, KEYS], axis=1))
    table.set_projection("sum", [[1], [1]])

    async def scan():
        async with AsyncClient(server.address) as client:
            return [page async for page in (await client.table(table.name)).scan(projection="sum")]

    assert (joined(asyncio.run(scan()))[1] == 2 * KEYS[:, None]).all()
    pages = table.scan(projection="sum")
    next(pages)
    table.set_projection("sum", [[2], [2]])
    with refused("FAILED_PRECONDITION", "replaced during the scan"):
        list(pages)


def test_open_scans_are_bounded_and_leaving_one_ends_it(new_table):
    table = new_table(1)
    table.set(KEYS, KEYS[:, None])
    scans = [table.scan() for _ in range(MAX_SCANS)]
    for scan in scans:
        next(scan)
    with refused("RESOURCE_EXHAUSTED", "scans are open"):
        next(table.scan())
    for scan in scans:
        scan.close()
    assert len(joined(table.scan())[0]) == len(KEYS)


def test_a_replacement_appears_at_once_to_the_old_tables_readers(server, client, new_table):
    live, fresh = new_table(2), new_table(2)
    name, staging_name = live.name, fresh.name
    live.set([1, 2], [[1, 1], [2, 2]])
    live.set_projection("sum", [[1], [1]])
    fresh.set_projection("first", [[1], [0]])
    fresh.set([2, 3], [[20, 20], [30, 30]])
    with refused("ALREADY_EXISTS", name):
        fresh.rename(name)
    with Client(server.address) as other:
        reader = other.table(name)
        writer = reader.writer()
        fresh.rename(name, replace=True)
        assert reader.get([1, 2, 3], projection="sum").ravel().tolist() == [0, 40, 60]
        assert reader.get([3], projection="first").tolist() == [[30]]
        with refused("FAILED_PRECONDITION", "replaced"):
            writer.add([1], [[1, 1]])
    assert (fresh.name, fresh.count()) == (name, 2)
    assert staging_name not in [table.name for table in client.list_tables()]


def test_a_replacement_of_another_shape_is_another_table(client, new_table):
    live, fresh = new_table(2), new_table(3)
    fresh.rename(live.name, replace=True)
    with refused("NOT_FOUND", "was dropped"):
        live.get([1])
    assert client.table(live.name).dim == 3


def test_a_scan_that_is_cancelled_before_its_first_page_ends(server, route, new_table):
    table = new_table(1)
    table.set(KEYS, np.ones((len(KEYS), 1)))

    async def scenario():
        async with AsyncClient(server.address) as client:
            handle, connector = await client.table(table.name), client._session.connector
            call = connector.call

            async def cancel_once_answered(method, request, timeout_s):
                reply = await call(method, request, timeout_s)
                if not ScanRequest.FromString(request).abandon:
                    assert Scrape(server).total("scans_open") == 1
                    raise asyncio.CancelledError
                return reply

            connector.call = cancel_once_answered
            for _ in range(2):
                with pytest.raises(asyncio.CancelledError):
                    await anext(handle.scan())

    asyncio.run(scenario())
    assert Scrape(server).total("scans_open") == 0
