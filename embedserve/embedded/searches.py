"""top_k on engines in this process, by the gateway's own logic."""

import time
from collections.abc import Sequence

from embedserve.core.limits import Limits
from embedserve.engine.shard import ShardEngine
from embedserve.server.gateway.coordinator import Coordinator
from embedserve.server.gateway.searches import GatewaySearches
from embedserve.server.rpc.method import Deferred, Handler
from embedserve.server.rpc.retrieval_service import retrieval_method
from embedserve.server.shard.searches import ShardSearches
from embedserve.v1.retrieval_pb2 import TopKRequest
from embedserve.wire.messages.payload import Encoded


def search_handlers(coordinator: Coordinator, engines: Sequence[ShardEngine]) -> dict[str, Handler]:
    searches = GatewaySearches(coordinator, [ShardSearches(engine).rank for engine in engines])
    method = retrieval_method(searches, Limits())

    async def top_k(request: TopKRequest, payload: memoryview) -> Encoded:
        deadline = time.monotonic() + request.timeout_ms / 1000 if request.timeout_ms else None
        answer = method.handle(request, payload, deadline)
        while isinstance(answer, Deferred):
            answer = await answer.answer
        return answer[0]

    return {method.name: top_k}
