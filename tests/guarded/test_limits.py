"""Past each limit: a refusal that names it, a metric, and everything stored still readable."""

import os
import time
from contextlib import contextmanager
from queue import SimpleQueue

import grpc
import numpy as np
import pytest
from google.rpc import error_details_pb2, status_pb2

from embedserve import Incomplete
from embedserve.v1.rows_pb2 import LookupRequest, PushRequest
from embedserve.v1.tables_pb2 import ListTablesRequest
from loadtests.durability.victim import wait_until
from tests.support.checks import Scrape, refused
from tests.support.raw import failure

KEYS = list(range(8))


@pytest.fixture
def table(new_table):
    table = new_table(1024)
    table.set(KEYS, np.ones((8, 1024)))
    return table


@pytest.fixture
def reaching(server, table):
    @contextmanager
    def reaching(limit):
        before = Scrape(server).total("limit_refusals_total", limit=limit)
        yield
        assert Scrape(server).total("limit_refusals_total", limit=limit) > before
        assert (table.get(KEYS) == 1).all()

    return reaching


def reading(table, count, **fields):
    keys = np.arange(count)
    read = {"table": {"name": table.name}, "packed_keys": {"length": keys.nbytes}}
    return LookupRequest(payload=keys.tobytes(), reads=[read], **fields)


def first_refusal(call, request, options, tries=10_000):
    """The limit and the retry hint, in milliseconds, of the first call that is refused."""
    with pytest.raises(grpc.RpcError) as caught:
        for _ in range(tries):
            call(request(), **options)
    assert caught.value.code().name == "RESOURCE_EXHAUSTED"
    info, hint = error_details_pb2.ErrorInfo(), error_details_pb2.RetryInfo()
    details = dict(caught.value.trailing_metadata())["grpc-status-details-bin"]
    for detail in status_pb2.Status.FromString(details).details:
        detail.Unpack(info) or detail.Unpack(hint)
    return info.metadata["limit"], hint.retry_delay.ToMilliseconds()


def test_message_size(raw, admin, reaching):
    with reaching("max_message_bytes"):
        requests = [PushRequest(id=1, payload=bytes(9 << 20)), PushRequest(id=2)]
        replies = {r.id: r.error.limit for r in raw.rows.PushStream(iter(requests), **admin)}
    assert replies == {1: "max_message_bytes", 2: ""}
    assert (
        failure(raw.rows.Push, PushRequest(payload=bytes(30 << 20)), **admin)[0]
        == "RESOURCE_EXHAUSTED"
    )


def test_reply_size_which_the_python_client_stays_under(raw, admin, table, reaching):
    with reaching("max_reply_bytes"):
        refusal = first_refusal(raw.rows.Lookup, lambda: reading(table, 9000), admin, tries=1)
    assert refusal == ("max_reply_bytes", 0)
    assert table.get(np.arange(9000)).sum() == 8 * 1024


@pytest.mark.parametrize("port", ["gateway", "shard"])
def test_streams(server, raw, admin, reaching, port):
    ends = [SimpleQueue() for _ in range(24)]
    with raw if port == "gateway" else raw.shard(0, **admin) as target, reaching("max_streams"):
        streams = [target.rows.LookupStream(iter(end.get, None), **admin) for end in ends]
        # A call that came among them would take the place of one.
        process = "gateway" if port == "gateway" else "0"
        wait_until(lambda: Scrape(server).total("open_streams", shard=process) == 24, "24 are open")
        limit, hint_ms = first_refusal(target.rows.Lookup, LookupRequest, admin)
        for end, stream in zip(ends, streams, strict=True):
            end.put(None)
            stream.exception()
    assert (limit, hint_ms > 0) == ("max_streams", True)


def test_bytes_in_flight_are_taken_back_from_a_client_that_does_not_read(
    server, client, raw, admin, table, reaching
):
    with reaching("max_bytes_in_flight"):
        stuck = raw.rows.LookupStream(iter([reading(table, 2000)] * 40), **admin)
        limit, hint_ms = first_refusal(raw.tables.ListTables, ListTablesRequest, admin)
    assert (limit, hint_ms > 0) == ("max_bytes_in_flight", True)
    while Scrape(server).total("in_flight_bytes", shard="gateway") > 1 << 20:
        client.list_tables()
    stuck.cancel()


def test_a_read_larger_than_the_budget_goes_through_in_turns(connect, table):
    with connect(direct=False) as client:
        assert client.table(table.name).get(np.arange(4000)).sum() == 8 * 1024


def test_tables(new_table, reaching):
    with reaching("max_tables"), refused("RESOURCE_EXHAUSTED", "max_tables of 4") as caught:
        for _ in range(4):
            new_table()
    assert (caught.value.limit, caught.value.retry_after_s > 0) == ("max_tables", True)


def test_memory_stops_only_new_rows(table, reaching):
    rows, start = np.ones((500, 1024), np.float32), 0
    with reaching("max_shard_memory_bytes"), refused("RESOURCE_EXHAUSTED", "drop tables") as caught:
        for start in range(1000, 20_000, 500):
            table.add(np.arange(start, start + 500), rows)
    assert 7000 < table.count() < 8200
    table.add(np.arange(1000, 1500), rows)
    with refused("RESOURCE_EXHAUSTED", "max_shard_memory_bytes"):
        table.set_projection("wide", np.ones((1024, 512)))
    table.delete(np.arange(1000, 2000))
    if isinstance(caught.value, Incomplete):
        caught.value.retry()
    else:
        table.add(np.arange(start, start + 500), rows)
    assert (table.get(np.arange(start, start + 500)) == 1).all()


def test_writers(raw, admin, table, reaching):
    """It comes last, since it leaves no room for another writer."""

    def first_push():
        sent_ms = int(time.time() * 1000)
        return PushRequest(
            ticket={"writer": os.urandom(16), "sequence": 1, "first_sent_ms": sent_ms}
        )

    with reaching("max_writers"):
        assert first_refusal(raw.rows.Push, first_push, admin, tries=100) == ("max_writers", 1000)
    table.add(KEYS, np.zeros((8, 1024)))  # a writer that is known goes on
