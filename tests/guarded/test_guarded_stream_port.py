"""The stream port asks for all that a shard's other port does, and has the same limits."""

from dataclasses import replace
from queue import SimpleQueue

import numpy as np
import pytest

from embedserve.core.hashing import shard_of
from embedserve.v1.rows_pb2 import LookupRequest, PushRequest
from loadtests.durability.victim import wait_until
from tests.support.authority import Authority
from tests.support.checks import Scrape
from tests.support.raw import RawClient, failure


@pytest.fixture
def port(raw, admin):
    with raw.shard(0, "stream_port", **admin) as port:
        yield port


def status_of(method, token):
    call = method(iter([]), metadata=[("authorization", f"Bearer {token}")] if token else [])
    return call.code().name


def test_tokens_and_roles(port, tokens):
    for token, lookups, pushes in [
        (None, "UNAUTHENTICATED", "UNAUTHENTICATED"),
        (tokens["admin"][:-1], "UNAUTHENTICATED", "UNAUTHENTICATED"),
        (tokens["read"], "OK", "PERMISSION_DENIED"),
        (tokens["write"], "OK", "OK"),
    ]:
        assert status_of(port.rows.LookupStream, token) == lookups
        assert status_of(port.rows.PushStream, token) == pushes


def test_a_handshake_needs_trust_both_ways(port, tls, tokens, tmp_path):
    other = Authority(tmp_path, "other")
    cert, key = other.issue("intruder", for_client=True)
    for wrong in [
        None,
        replace(tls, cert=None, key=None),
        replace(tls, cert=cert, key=key),
        replace(tls, ca=other.cert),
    ]:
        with RawClient(port.address, wrong) as stranger:
            assert status_of(stranger.rows.LookupStream, tokens["admin"]) == "UNAVAILABLE"


@pytest.mark.parametrize("direct", [True, False])
def test_our_client_and_the_gateway_use_it_for_large_messages(connect, new_table, direct):
    rows = np.random.default_rng(0).normal(size=(1_500, 1_024)).astype(np.float32)
    with connect(direct=direct) as client:
        table = client.table(new_table(1_024).name)
        table.set(range(len(rows)), rows)
        assert (table.get(range(len(rows))) == rows).all()
        assert not client._inner._session.connector.is_detoured


def test_message_size(port, admin):
    requests = [PushRequest(id=1, payload=bytes(9 << 20)), PushRequest(id=2)]
    replies = {r.id: r.error.limit for r in port.rows.PushStream(iter(requests), **admin)}
    assert replies == {1: "max_message_bytes", 2: ""}
    too_large = port.rows.PushStream(iter([PushRequest(payload=bytes(30 << 20))]), **admin)
    assert failure(list, too_large)[0] == "RESOURCE_EXHAUSTED"


def test_streams_count_together_on_both_ports(server, raw, admin, port):
    ends = [SimpleQueue() for _ in range(24)]
    with raw.shard(0, **admin) as other:
        streams = [other.rows.LookupStream(iter(end.get, None), **admin) for end in ends]
        wait_until(lambda: Scrape(server).total("open_streams", shard="0") == 24, "all are open")

        def refusal():
            return port.rows.LookupStream(iter([]), **admin).details() or ""

        wait_until(lambda: "max_streams of 24" in refusal(), "a further stream is refused")
        for end, stream in zip(ends, streams, strict=True):
            end.put(None)
            stream.exception()
    assert not refusal()


def test_bytes_in_flight_are_taken_back_from_a_client_that_does_not_read(
    server, port, tls, admin, new_table
):
    table, keys = new_table(1_024), np.arange(1_500)
    keys = keys[shard_of(keys, 2) == 0]
    read = {"table": {"name": table.name}, "packed_keys": {"length": keys.nbytes}}
    requests = [LookupRequest(payload=keys.tobytes(), reads=[read])] * 40

    def in_flight():
        return Scrape(server).total("in_flight_bytes", shard="0")

    # By default grpcio widens its window as it sees fit, and so would take some of the replies.
    with RawClient(port.address, tls, [("grpc.http2.bdp_probe", 0)]) as reader:
        stuck = reader.rows.LookupStream(iter(requests), **admin)
        wait_until(lambda: in_flight() >= 8 << 20, "its replies have filled the budget")
        assert not table.get(keys[:1]).any()
        assert in_flight() < 1 << 20
        stuck.cancel()
