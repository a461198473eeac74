"""Work whose deadline has passed is not started, wherever it was waiting."""

import asyncio
import threading
import time

import pytest

from embedserve import DeadlineExceeded
from embedserve.core.catalog import Catalog
from embedserve.core.definition import define_table
from embedserve.engine.device.interface import CpuDevice
from embedserve.routing.link import Link
from embedserve.server.shard.control import ShardSettings
from embedserve.server.shard.server import Shard
from embedserve.v1.rows_pb2 import PushRequest, PushResponse
from embedserve.wire.addresses import Address
from tests.support.raw import RawClient


def test_a_push_that_waited_too_long_for_its_turn_is_not_applied():
    async def main():
        settings = ShardSettings(0, 1, Address("127.0.0.1", 0))
        shard = await Shard.start(settings, CpuDevice(), "127.0.0.1")
        catalog = Catalog().create(define_table("t", 1))
        await shard.install(catalog, {})
        release = threading.Event()
        blocking = asyncio.create_task(shard._turns.take(release.wait, heavy=True))
        update = {"table": {"name": "t"}, "operation": "OPERATION_ADD", "values": [1]}
        requests = [
            PushRequest(id=key, timeout_ms=timeout_ms, updates=[update | {"keys": [key]}])
            for key, timeout_ms in [(1, 200), (2, 200), (3, 200), (4, 60_000)]
        ]
        with RawClient(f"127.0.0.1:{(await shard.address()).port}") as raw:
            replies = raw.rows.PushStream(iter(requests))
            while not shard._registry.get_sample_value("embedserve_queue_depth", {"shard": "0"}):  # noqa: ASYNC110
                await asyncio.sleep(0.01)
            await asyncio.sleep(1)
            release.set()
            reasons = [reply.error.reason for reply in await asyncio.to_thread(list, replies)]
        await blocking
        assert (reasons, await shard.count(catalog.tables[0])) == (
            ["DEADLINE_EXCEEDED"] * 3 + [""],
            1,
        )
        await shard.stop()

    asyncio.run(main())


def test_a_request_that_expires_in_the_clients_queue_is_never_sent():
    class Stuck:
        def stream(self, *_):
            return queued.append

    queued, outcomes = [], []
    link = Link(Stuck(), "PushStream", PushResponse)
    link.send(1, b"late", outcomes.append, time.monotonic() - 1)
    link.send(2, b"timely", outcomes.append, time.monotonic() + 3600)
    assert [request() for request in queued] == [None, b"timely"]
    with pytest.raises(DeadlineExceeded):
        raise outcomes.pop()
    assert not outcomes
