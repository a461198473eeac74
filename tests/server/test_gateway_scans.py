"""The gateway ends a scan whose caller never learned of it."""

import asyncio
from types import SimpleNamespace

import pytest

from embedserve.core.limits import Limits
from embedserve.server.gateway.rows import GatewayRows
from embedserve.v1.rows_pb2 import ScanRequest
from embedserve.wire.runtime.event_loop import LoopRuntime


@pytest.mark.parametrize(
    ("fields", "is_ended"), [({}, True), ({"scan_id": 5}, False), ({"cursor": {"scan": 5}}, False)]
)
def test_a_cancelled_first_page_is_abandoned_unless_its_caller_can_repeat_it(fields, is_ended):
    async def call(path, request, timeout_s):
        sent.append(ScanRequest.FromString(request))
        page.cancel()
        await asyncio.sleep(0)

    async def main():
        nonlocal page
        shard = SimpleNamespace(call=call)
        routes = SimpleNamespace(channel=lambda _: shard, runtime=LoopRuntime())
        rows = GatewayRows(
            SimpleNamespace(shards=[shard]), routes, SimpleNamespace(limits=Limits())
        )
        page = asyncio.create_task(rows.scan(ScanRequest(**fields), None, None).answer)
        await asyncio.wait([page])

    sent, page = [], None
    asyncio.run(main())
    assert [request.abandon for request in sent] == [False, True][: 1 + is_ended]
    assert not is_ended or sent[0].scan_id == sent[1].scan_id != 0
