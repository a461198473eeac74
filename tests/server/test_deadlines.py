"""Work whose deadline has passed is not started, wherever it was waiting."""

import asyncio
import threading
import time

import pytest

from embedserve import DeadlineExceeded
from embedserve.core.catalog import Catalog
from embedserve.core.definition import define_table
from embedserve.core.limits import MIB
from embedserve.engine.device.cpu import CpuDevice
from embedserve.engine.settings import EngineSettings
from embedserve.routing.link import Link, Request
from embedserve.server.shard.control import ShardSettings
from embedserve.server.shard.server import ShardServer
from embedserve.v1.rows_pb2 import PushRequest, ScanRequest
from embedserve.wire.addresses import Address
from embedserve.wire.runtime.event_loop import LoopRuntime
from tests.support.raw import RawClient


@pytest.mark.parametrize("port", ["port", "stream_port"])
def test_a_push_that_waited_too_long_for_its_turn_is_not_applied(port):
    async def main():
        settings = ShardSettings(EngineSettings(), Address("127.0.0.1", 0))
        shard = await ShardServer.start(settings, CpuDevice(), "127.0.0.1")
        catalog, address = Catalog().create(define_table("t", 1)), await shard.address()
        await shard.install(catalog, {})
        scanning, release, scan = threading.Event(), threading.Event(), shard.engine.scan
        shard.engine.scan = lambda request: (scanning.set(), release.wait(), scan(request))[-1]
        update = {"table": {"name": "t"}, "operation": "OPERATION_ADD", "values": [1]}
        requests = [
            PushRequest(id=key, timeout_ms=timeout_ms, updates=[update | {"keys": [key]}])
            for key, timeout_ms in [(1, 200), (2, 200), (3, 200), (4, 600_000)]
        ]
        with (
            RawClient(f"127.0.0.1:{address.port}") as other,
            RawClient(f"127.0.0.1:{getattr(address, port)}") as raw,
        ):
            blocking = other.rows.Scan.future(ScanRequest(table={"name": "t"}))
            await asyncio.to_thread(scanning.wait)
            replies = raw.rows.PushStream(iter(requests))
            while queue_depth(shard) < 5:  # noqa: ASYNC110
                await asyncio.sleep(0.01)
            await asyncio.sleep(0.3)
            release.set()
            reasons = [reply.error.reason for reply in await asyncio.to_thread(list, replies)]
            await asyncio.to_thread(blocking.result)
        assert reasons == ["DEADLINE_EXCEEDED"] * 3 + [""]
        assert await shard.count(catalog.tables[0]) == 1
        await shard.stop()

    asyncio.run(main())


def queue_depth(shard):
    families = {family.name: family for family in shard.context.families()}
    return families["embedserve_queue_depth"].samples[0].value


def test_a_request_that_expires_in_the_clients_queue_is_dropped_and_never_sent():
    async def main():
        connected, outcomes, runtime = asyncio.Future(), [], LoopRuntime()
        silent = await asyncio.start_server(lambda *ends: connected.set_result(ends), "127.0.0.1")
        link = Link(runtime, Address(*silent.sockets[0].getsockname()), "PushStream", ())
        link.send(Request([bytes(4 * MIB)], None, outcomes.append, None))  # and fills the stream
        _, writer = await connected
        link.send(Request([b"late"], time.monotonic() + 0.01, outcomes.append, None))
        await asyncio.sleep(0.02)
        link.send(Request([b"timely"], time.monotonic() + 3600, outcomes.append, None))
        while not outcomes:
            await asyncio.sleep(0.01)
            link.on_progress()
        runtime.close(), writer.close(), silent.close()
        return [(type(error).__name__, error.maybe_applied) for error in outcomes]

    assert asyncio.run(main()) == [
        (DeadlineExceeded.__name__, False),
        ("Unavailable", True),
        ("Unavailable", False),
    ]
