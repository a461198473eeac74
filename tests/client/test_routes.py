"""A client takes the best route that works, and fences off a push that it gives up."""

import asyncio
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest

from embedserve import AsyncClient, Client, Incomplete
from embedserve.client import connector
from embedserve.client.connector import NetworkConnector
from embedserve.v1.cluster_pb2 import GetShardMapRequest
from loadtests.durability.victim import wait_until
from tests.support.checks import Scrape
from tests.support.raw import RawClient
from tests.support.relay import Relay

KEYS, ONES = np.arange(64), np.ones((64, 1), np.float32)


class Network:
    """Clients are told of relays in the place of shard 0's two ports."""

    def __init__(self, stream_port, port):
        self.stream_port, self.port, self.says_up = stream_port, port, True


@pytest.fixture
def network(server, monkeypatch):
    with RawClient(server.address) as raw, ExitStack() as stack:
        shard = raw.cluster.GetShardMap(GetShardMapRequest()).shards[0]
        network = Network(*(stack.enter_context(Relay(p)) for p in (shard.stream_port, shard.port)))
        fetch = NetworkConnector._fetch_shards

        async def relayed(self, deadline):
            first, *others = await fetch(self, deadline)
            ports = {"stream_port": network.stream_port.port, "port": network.port.port}
            return [replace(first, up=network.says_up, **ports), *others]

        monkeypatch.setattr(NetworkConnector, "_fetch_shards", relayed)
        monkeypatch.setattr(connector, "_FIRST_DETOUR_S", 0.05)
        monkeypatch.setattr(connector, "_LONGEST_DETOUR_S", 0.2)
        yield network


@pytest.fixture
def client(server, network, patient):
    with Client(server.address, timeout_s=60) as client:
        yield client


def route_of(table, client, network):
    relays = {"stream port": network.stream_port, "other port": network.port}
    before = {name: relay.relayed_bytes for name, relay in relays.items()}
    table.get(np.arange(30_000))
    used = [name for name, relay in relays.items() if relay.relayed_bytes > before[name] + 50_000]
    return used[0] if used else "nothing" if client.is_direct else "gateway"


def test_it_falls_back_port_by_port_and_comes_back_with_nothing_lost(network, client, new_table):
    table, pushes = new_table(1), 0

    def comes_to(route):
        def is_there():
            nonlocal pushes
            writer.add(KEYS, ONES)
            pushes += 1
            return route_of(table, client, network) == route

        wait_until(is_there, f"rows go by the {route}")

    with table.writer() as writer:
        comes_to("stream port")
        network.stream_port.cut()
        comes_to("other port")
        network.port.cut()
        comes_to("gateway")
        network.port.is_open = True
        comes_to("other port")
        network.stream_port.is_open = True
        comes_to("stream port")
    assert (table.get(KEYS) == pushes).all()


def test_a_client_that_connects_while_a_shard_is_down_goes_direct_once_it_is_back(
    network, client, new_table
):
    network.says_up, table = False, new_table(1)
    assert route_of(table, client, network) == "gateway"
    network.says_up = True
    wait_until(lambda: route_of(table, client, network) == "stream port", "it goes direct")


def land_late(server, network):
    """Deliver the intercepted push, on the connection that its client has given up."""

    def answered():
        return Scrape(server).total("requests_total", shard="0", method="PushStream")

    before, (far, data) = answered(), network.stream_port.intercepted.pop()
    with far:
        far.sendall(data)
        wait_until(lambda: answered() > before, "the shard has answered it")


@pytest.fixture
def slow_to_notice(monkeypatch):
    """So that a push is given up before it is resent."""
    monkeypatch.setattr("embedserve.core.deadline.Backoff.next_pause_s", lambda *_: 3_600)


def test_a_push_that_timed_out_cannot_land_after_a_later_one(
    server, network, new_table, slow_to_notice
):
    table = new_table(1)
    table.set(KEYS, 0 * ONES)
    network.stream_port.intercepting = True
    with pytest.raises(Incomplete) as caught:
        table.set(KEYS, ONES, timeout_s=1)
    wait_until(lambda: network.stream_port.intercepted, "the push has been intercepted")
    network.stream_port.is_open = True
    table.set(KEYS, 2 * ONES)
    land_late(server, network)
    assert (table.get(KEYS) == 2).all()
    assert caught.value.maybe_applied


def test_a_cancelled_push_is_not_resent_and_cannot_land_after_a_later_one(
    server, network, new_table, slow_to_notice
):
    name = new_table(1).name

    async def main():
        async with AsyncClient(server.address, timeout_s=60) as client:
            table = await client.table(name)
            await table.set(KEYS, 0 * ONES)
            network.stream_port.intercepting = True
            cancelled = asyncio.create_task(table.set(KEYS, ONES))
            await asyncio.to_thread(
                wait_until, lambda: network.stream_port.intercepted, "it is held"
            )
            cancelled.cancel()
            await asyncio.wait([cancelled])
            network.stream_port.is_open = True
            while not client._session.shard_map.endpoints[0].has_failed:  # noqa: ASYNC110
                await asyncio.sleep(0.01)
            await table.set(KEYS, 2 * ONES)
            await asyncio.to_thread(land_late, server, network)
            return await table.get(KEYS)

    assert (asyncio.run(main()) == 2).all()


@pytest.mark.routes("direct")
def test_a_client_goes_direct_although_the_call_that_was_choosing_is_cancelled(
    server, new_table, monkeypatch
):
    name, probe = new_table().name, connector.reachable_ports

    async def scenario():
        probing = asyncio.Event()

        async def hang(*_):
            probing.set()
            await asyncio.Event().wait()

        async with AsyncClient(server.address) as client, asyncio.timeout(100):
            monkeypatch.setattr(connector, "reachable_ports", hang)
            monkeypatch.setattr(connector, "_PROBE_TIMEOUT_S", 100)
            first = asyncio.create_task(client.get_many({name: [1]}))
            await probing.wait()
            await client.get_many({name: [1]})
            first.cancel()
            monkeypatch.setattr(connector, "reachable_ports", probe)
            while not client.is_direct:
                await client.get_many({name: [1]})

    asyncio.run(scenario())
